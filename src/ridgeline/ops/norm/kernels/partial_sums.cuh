// The backward kernels' shared memory, through which a CTA adds up its rows' parts of dweight.
#pragma once
#include "rows.cuh"

constexpr int COLUMNS = HELD * FRAGMENT;  // of a thread

struct Shared {
  WarpTotals<2> totals[2];  // double-buffered, so that a row needs one barrier
  float dweight[COLUMNS][THREADS];
};

DEVICE void store_partial_sums(float* target, int width, const Shared& shared) {
  __syncthreads();
  for (int column = threadIdx.x; column < width; column += THREADS) {
    const int fragment = column / FRAGMENT;
    const float* first_row = &shared.dweight[fragment / LANES * FRAGMENT + column % FRAGMENT][fragment % LANES];
    float total = 0.f;
    for (int row = 0; row < ROWS; ++row) total += first_row[row * LANES];
    target[column] = total;
  }
}
