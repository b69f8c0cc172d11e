// Gated RMSNorm: y = weight * x * silu(z) * scale, where the scale is that of x * silu(z), or with NORM_FIRST of x.
// A row here is one group of a token, and a CTA's rows are of the same group.
//
// Parameters: those of rows.cuh, NORM_FIRST.
#include "activations.cuh"
#include "rows.cuh"

struct Params {
  Array x, z, y;  // (token, group) of rows
  Array weight;   // (group) of rows
  Sizes sizes;
  Divisor groups;
};

KERNEL(THREADS, 1, Params) {
  u32 cta = blockIdx.x;
  const int group = p.groups.take(cta);
  const i64 token = i64(cta) * ROWS + own_row();
  const int width = token < p.sizes.rows ? p.sizes.width : 0;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  float x[HELD][FRAGMENT], z[HELD][FRAGMENT], squares[1] = {};
#pragma unroll
  for (int j = 0; j < HELD; ++j) {
    load_fragment(x[j], p.x.at<ELEMENT>(token, group), own_column(j), width);
    load_fragment(z[j], p.z.at<ELEMENT>(token, group), own_column(j), width);
  }
#pragma unroll
  for (int j = 0; j < HELD; ++j)
#pragma unroll
    for (int i = 0; i < FRAGMENT; ++i) {
      const float gated = x[j][i] * silu(z[j][i]), normalised = NORM_FIRST ? x[j][i] : gated;
      squares[0] += normalised * normalised, x[j][i] = gated;
    }
  sum_over_row(squares, shared_memory<WarpTotals<1>>());

  const float scale = Statistics(squares[0], p.sizes).scale;
#pragma unroll
  for (int j = 0; j < HELD; ++j) {
    float weight[FRAGMENT];
    load_fragment(weight, p.weight.at<WEIGHT>(group), own_column(j), width);
#pragma unroll
    for (int i = 0; i < FRAGMENT; ++i) x[j][i] = x[j][i] * scale * weight[i];
    store_fragment(p.y.at<ELEMENT>(token, group), own_column(j), width, x[j]);
  }
}
