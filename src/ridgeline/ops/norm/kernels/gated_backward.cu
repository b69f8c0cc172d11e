// Backward pass of gated.cu, which also gives y again if it is wanted. With g = dy * weight and h what was normalised,
// x * silu(z) gets scale * g, and h gets -h * scale^2 * mean(g * x * silu(z) * scale).
//
// CTAs are persistent, as in rms_norm_backward.cu, and each keeps to one group.
//
// Parameters: those of gated.cu, BLOCKS_PER_SM.
#include "activations.cuh"
#include "partial_sums.cuh"

struct Params {
  Array x, z, dy, dx, dz, y;  // (token, group) of rows
  Array weight;               // (group) of rows
  Array partials;             // (CTA, group) of rows
  Sizes sizes;
  i64 ctas;  // of a group
  Divisor groups;
};

KERNEL(THREADS, BLOCKS_PER_SM, Params) {
  Shared& shared = shared_memory<Shared>();
  u32 cta = blockIdx.x;
  const int group = p.groups.take(cta);
  float dweight[COLUMNS] = {};
  griddepcontrol_wait();

  int buffer = 0;
#pragma unroll 1
  for (i64 first = i64(cta) * ROWS; first < p.sizes.rows; first += p.ctas * ROWS, buffer ^= 1) {
    const i64 token = first + own_row();
    const int width = token < p.sizes.rows ? p.sizes.width : 0;
    const auto row_of = [&](const Array& array) { return array.at<ELEMENT>(token, group); };
    float x[HELD][FRAGMENT], z[HELD][FRAGMENT], dy[HELD][FRAGMENT], weight[FRAGMENT], sums[2] = {};
#pragma unroll
    for (int j = 0; j < HELD; ++j) {
      load_fragment(x[j], row_of(p.x), own_column(j), width);
      load_fragment(z[j], row_of(p.z), own_column(j), width);
      load_fragment(dy[j], row_of(p.dy), own_column(j), width);
    }
    // Each warp waits for its loads before it computes, so the next row's are started here.
    // The widest rows have no registers for that.
    if (const i64 next = token + p.ctas * ROWS;
        WHOLE && BLOCKS_PER_SM > 1 && next < p.sizes.rows && threadIdx.x % 2 == 0) {
#pragma unroll
      for (int j = 0; j < HELD; ++j)
        if (const int column = own_column(j); column < width) {
          const auto prefetch = [&](const Array& array) { prefetch_l2(array.at<ELEMENT>(next, group) + column); };
          prefetch(p.x), prefetch(p.z), prefetch(p.dy);
        }
    }
#pragma unroll
    for (int j = 0; j < HELD; ++j) {
      load_fragment(weight, p.weight.at<WEIGHT>(group), own_column(j), width);
#pragma unroll
      for (int i = 0; i < FRAGMENT; ++i) {
        const float gated = x[j][i] * silu(z[j][i]), h = NORM_FIRST ? x[j][i] : gated;
        sums[0] += h * h, sums[1] += dy[j][i] * weight[i] * gated;
      }
    }
    sum_over_row(sums, shared.totals[buffer]);
    if (width == 0) continue;  // with eps = 0, its scale is infinite

    const float scale = Statistics(sums[0], p.sizes).scale, slope = sums[1] * scale / width * scale;
#pragma unroll
    for (int j = 0; j < HELD; ++j) {
      float y[FRAGMENT];
      load_fragment(weight, p.weight.at<WEIGHT>(group), own_column(j), width);
#pragma unroll
      for (int i = 0; i < FRAGMENT; ++i) {
        const float open = sigmoid(z[j][i]), gate = z[j][i] * open, given = x[j][i], gated = given * gate;
        const float dgated = scale * (dy[j][i] * weight[i] - (NORM_FIRST ? 0.f : gated * slope));
        dweight[j * FRAGMENT + i] += dy[j][i] * (gated * scale), y[i] = gated * scale * weight[i];
        x[j][i] = dgated * gate - (NORM_FIRST ? scale * (given * slope) : 0.f);
        z[j][i] = dgated * given * silu_slope(z[j][i], open);
      }
      store_fragment(row_of(p.dx), own_column(j), width, x[j]);
      store_fragment(row_of(p.dz), own_column(j), width, z[j]);
      if (p.y) store_fragment(row_of(p.y), own_column(j), width, y);
    }
  }
  griddepcontrol_launch_dependents();
#pragma unroll
  for (int i = 0; i < COLUMNS; ++i) shared.dweight[i][threadIdx.x] = dweight[i];
  store_partial_sums(p.partials.at<float>(cta, group), p.sizes.width, shared);
}
