// Fused residual add and RMSNorm: h = x + residual, and y = weight * h / sqrt(mean(h^2) + eps), or with eps outside the
// root. The row stays in registers between the reduction and the scaling, so it is read once.
//
// Parameters: those of rows.cuh, RESIDUAL, FP8 (y is stored as codes and scales).
#include "rows.cuh"
#if FP8
#include "fp8_rows.cuh"
#endif

struct Params {
  Array x, residual, weight, y, scales, h;
  Sizes sizes;
};

KERNEL(THREADS, 1, Params) {
  const i64 row = i64(blockIdx.x) * ROWS + own_row();
  const int width = row < p.sizes.rows ? p.sizes.width : 0;  // threads past the last row still join the reduction
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  float h[HELD][FRAGMENT], residual[HELD][FRAGMENT], squares[1] = {};
#pragma unroll
  for (int j = 0; j < HELD; ++j) {
    load_fragment(h[j], p.x.at<ELEMENT>(row), own_column(j), width);
    if (RESIDUAL) load_fragment(residual[j], p.residual.at<STREAM>(row), own_column(j), width);
  }
#pragma unroll
  for (int j = 0; j < HELD; ++j) {
#pragma unroll
    for (int i = 0; i < FRAGMENT; ++i) {
      // The sum is normalised as it is stored, which is what the backward pass sees.
      if (RESIDUAL) h[j][i] = widen(narrow<STREAM>(h[j][i] + residual[j][i]));
      squares[0] += h[j][i] * h[j][i];
    }
    if (RESIDUAL) store_fragment(p.h.at<STREAM>(row), own_column(j), width, h[j]);
  }
  auto& totals = shared_memory<WarpTotals<1>[1 + FP8]>();
  sum_over_row(squares, totals[0]);

  const float scale = Statistics(squares[0], p.sizes).scale;
#pragma unroll
  for (int j = 0; j < HELD; ++j) {
#pragma unroll
    for (int i = 0; i < FRAGMENT; ++i) h[j][i] *= scale;
    apply_weight(h[j], p.weight, own_column(j), width);
    if (!FP8) store_fragment(p.y.at<ELEMENT>(row), own_column(j), width, h[j]);
  }
#if FP8
  store_fp8_row(h, p.y, p.scales, row, width, totals[1]);
#endif
}
