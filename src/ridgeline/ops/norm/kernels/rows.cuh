// What the family's kernels share. LANES threads hold a row in registers, HELD fragments each, and a CTA has ROWS
// rows at a time. LANES is a power of two up to a warp, and whole warps beyond.
//
// Parameters: ELEMENT (of x and y), STREAM (of the residual and the sum), WEIGHT, LANES, ROWS, HELD, WHOLE.
#pragma once
#include "fragments.cuh"

constexpr int THREADS = LANES * ROWS;
constexpr int ROW_WARPS = (LANES + WARP - 1) / WARP;

struct Sizes {
  i64 rows, width, eps_outside;
  double eps;
};

DEVICE int own_row() { return threadIdx.x / LANES; }
DEVICE int own_column(int fragment) { return (fragment * LANES + threadIdx.x % LANES) * FRAGMENT; }

template <int COUNT>
using WarpTotals = float[ROWS][ROW_WARPS][COUNT];

// All-reduce: every lane gets its row's totals, combined in a fixed order from 0. All threads of the CTA must call it.
template <int COUNT, class Combine>
DEVICE void reduce_over_row(float (&values)[COUNT], WarpTotals<COUNT>& totals, Combine combine) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
#pragma unroll
    for (int step = 1; step < LANES && step < WARP; step *= 2)
      values[i] = combine(values[i], __shfl_xor_sync(ALL_LANES, values[i], step));
    if (ROW_WARPS > 1 && lane_id() == 0) totals[own_row()][threadIdx.x % LANES / WARP][i] = values[i];
  }
  if constexpr (ROW_WARPS > 1) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      values[i] = 0.f;
#pragma unroll
      for (int warp = 0; warp < ROW_WARPS; ++warp) values[i] = combine(values[i], totals[own_row()][warp][i]);
    }
  }
}

template <int COUNT>
DEVICE void sum_over_row(float (&values)[COUNT], WarpTotals<COUNT>& totals) {
  reduce_over_row(values, totals, [](float a, float b) { return a + b; });
}

struct Statistics {
  float root;   // of the mean square, with epsilon if that is inside
  float scale;  // what the row is multiplied by

  DEVICE Statistics(float squares, const Sizes& sizes) {
    const float eps = sizes.eps;
    root = sqrtf(squares / int(sizes.width) + (sizes.eps_outside ? 0.f : eps));
    scale = 1.f / (root + (sizes.eps_outside ? eps : 0.f));
  }
};

DEVICE void apply_weight(float (&values)[FRAGMENT], const Array& weight, int column, int width) {
  if (!weight) return;
  float factors[FRAGMENT];
  load_fragment(factors, weight.at<WEIGHT>(0), column, width);
#pragma unroll
  for (int i = 0; i < FRAGMENT; ++i) values[i] *= factors[i];
}
