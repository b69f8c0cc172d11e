// Row-wise dynamic FP8 quantisation of x, or of x * factor as a gated MLP needs it. The row stays in registers between
// its amax and its rounding, so it is read once.
//
// Parameters: those of rows.cuh, FACTOR.
#include "fp8_rows.cuh"

struct Params {
  Array x, factor, codes, scales;
  i64 rows, width;
};

KERNEL(THREADS, 1, Params) {
  const i64 row = i64(blockIdx.x) * ROWS + own_row();
  const int width = row < p.rows ? p.width : 0;  // threads past the last row still join the reduction
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  float values[HELD][FRAGMENT], factors[FRAGMENT];
#pragma unroll
  for (int j = 0; j < HELD; ++j) {
    load_fragment(values[j], p.x.at<ELEMENT>(row), own_column(j), width);
    if constexpr (FACTOR) {
      load_fragment(factors, p.factor.at<ELEMENT>(row), own_column(j), width);
#pragma unroll
      for (int i = 0; i < FRAGMENT; ++i) values[j][i] *= factors[i];
    }
  }
  store_fp8_row(values, p.codes, p.scales, row, width, shared_memory<WarpTotals<1>>());
}
