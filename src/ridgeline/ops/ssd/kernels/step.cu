// One token: h = exp(dt * A) * h + dt * outer(x, B) in place, and y = (h C + D x) * silu(z). A warp takes four
// channels.
//
// Parameters: those of chunks.cuh, WARPS.
#include "chunks.cuh"

constexpr int ROWS = 4;

struct Params {
  StepSizes sizes;
  Array x, z, y;  // (batch, head, channel)
  Array B, C;     // (batch, group, state)
  Array A, D;     // (head) and (head, channel)
  Array state;    // (batch, head, channel) of rows
  i64 state_stride, channels, states, warps;
  Divisor slices, heads, group_heads;
};

KERNEL(WARPS* WARP, 1, Params) {
  u32 batch = blockIdx.x * WARPS + threadIdx.x / WARP;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (batch >= p.warps) return;
  const int first = p.slices.take(batch) * ROWS, head = p.heads.take(batch), rows = min(int(p.channels) - first, ROWS);
  u32 group = head;
  p.group_heads.take(group);
  const float dt = p.sizes.at(batch, 0, head).size, decay = expf(dt * p.A.load(head));
  float x[ROWS], sums[ROWS] = {};
#pragma unroll
  for (int i = 0; i < ROWS; ++i) x[i] = p.x.load(batch, head, first + min(i, rows - 1));
#pragma unroll 2
  for (int n = lane_id(); n < int(p.states); n += WARP) {
    const float input = dt * p.B.load(batch, group, n), output = p.C.load(batch, group, n);
    float* own = p.state.at<float>(batch, head, first) + n * p.state_stride;
    float states[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) states[i] = i < rows ? fmaf(own[i * p.state.stride[2]], decay, input * x[i]) : 0.f;
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      if (i < rows) own[i * p.state.stride[2]] = states[i];
      sums[i] = fmaf(states[i], output, sums[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    const float sum = sum_lanes(sums[i]);
    if (lane_id() != i || i >= rows) continue;
    const float gate = p.z ? silu(p.z.load(batch, head, first + i)) : 1.f;
    p.y.store(fmaf(p.D.load_or(0, head, first + i), x[i], sum) * gate, batch, head, first + i);
  }
}
