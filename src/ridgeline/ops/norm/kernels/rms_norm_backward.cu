// Backward pass of rms_norm.cu, from the sum h, whose statistics it recomputes. With g = dy * weight,
// dx = dh + scale * (g - h * scale * mean(g * h) / root), and dweight is the sum over the rows of dy * h * scale.
//
// CTAs are persistent. A thread accumulates its columns of dweight over all of its rows, and each CTA leaves one
// row of partial sums for reduction.cu.
//
// Parameters: those of rows.cuh, BLOCKS_PER_SM.
#include "partial_sums.cuh"

struct Params {
  Array h, weight, dy, dh, dx;
  Array rounded;  // dx again as ELEMENT, or absent
  Array partials;
  Sizes sizes;
  i64 ctas;
};

constexpr bool HAS_REGISTERS = HELD <= 2;  // for dweight. The widest rows keep it in shared memory.

KERNEL(THREADS, BLOCKS_PER_SM, Params) {
  Shared& shared = shared_memory<Shared>();
  float held_dweight[COLUMNS];
  const auto dweight = [&](int i) -> float& {
    return HAS_REGISTERS ? held_dweight[i] : shared.dweight[i][threadIdx.x];
  };
#pragma unroll
  for (int i = 0; i < COLUMNS; ++i) dweight(i) = 0.f;
  griddepcontrol_wait();

  int buffer = 0;
#pragma unroll 1
  for (i64 first = i64(blockIdx.x) * ROWS; first < p.sizes.rows; first += p.ctas * ROWS, buffer ^= 1) {
    const i64 row = first + own_row();
    const int width = row < p.sizes.rows ? p.sizes.width : 0;
    float h[HELD][FRAGMENT], dy[HELD][FRAGMENT], sums[2] = {};
#pragma unroll
    for (int j = 0; j < HELD; ++j) {
      load_fragment(h[j], p.h.at<STREAM>(row), own_column(j), width);
      load_fragment(dy[j], p.dy.at<ELEMENT>(row), own_column(j), width);
    }
#pragma unroll
    for (int j = 0; j < HELD; ++j) {
      float terms[FRAGMENT];
#pragma unroll
      for (int i = 0; i < FRAGMENT; ++i) terms[i] = dy[j][i] * h[j][i], sums[0] += h[j][i] * h[j][i];
      apply_weight(terms, p.weight, own_column(j), width);
#pragma unroll
      for (int i = 0; i < FRAGMENT; ++i) sums[1] += terms[i];
    }
    sum_over_row(sums, shared.totals[buffer]);
    if (width == 0) continue;  // with eps = 0, its scale is infinite

    // In this order nothing leaves fp32's range. The root of a row of zeros has no slope, and counts as flat.
    const Statistics statistics(sums[0], p.sizes);
    const float scale = statistics.scale, mean = sums[1] * scale / width;
    const float slope = statistics.root > 0.f ? mean / statistics.root : 0.f;
#pragma unroll
    for (int j = 0; j < HELD; ++j) {
      float dx[FRAGMENT];
      load_fragment(dx, p.dh.at<STREAM>(row), own_column(j), p.dh ? width : 0);
#pragma unroll
      for (int i = 0; i < FRAGMENT; ++i) dweight(j * FRAGMENT + i) += dy[j][i] * (h[j][i] * scale);
      apply_weight(dy[j], p.weight, own_column(j), width);
#pragma unroll
      for (int i = 0; i < FRAGMENT; ++i) dx[i] += scale * (dy[j][i] - h[j][i] * slope);
      store_fragment(p.dx.at<STREAM>(row), own_column(j), width, dx);
      if (!SAME<ELEMENT, STREAM> && p.rounded) store_fragment(p.rounded.at<ELEMENT>(row), own_column(j), width, dx);
    }
  }
  griddepcontrol_launch_dependents();
  if (!p.partials) return;
#pragma unroll
  for (int i = 0; i < COLUMNS; ++i) shared.dweight[i][threadIdx.x] = dweight(i);
  store_partial_sums(p.partials.at<float>(blockIdx.x), p.sizes.width, shared);
}
