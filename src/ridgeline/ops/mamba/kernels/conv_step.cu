// Decoding step of the causal conv1d (causal_conv1d_update): one token, a channel a thread. The state, which may be
// longer than the taps need, shifts in place.
#include "activations.cuh"

struct Params {
  Array x, y, weight, bias, state, new_state;
  i64 batch, channels, taps, state_steps, silu;
};

KERNEL(THREADS, 1, Params) {
  const i64 row = i64(blockIdx.x) * THREADS + threadIdx.x, batch = row / p.channels, channel = row - batch * p.channels;
  griddepcontrol_launch_dependents();  // first, so that the GEMV that follows can prefetch its weights
  griddepcontrol_wait();
  if (batch >= p.batch) return;
  const int steps = p.state_steps, unused = steps + 1 - p.taps;
  float sum = p.bias.load_or(0.f, channel);
  // A burst's loads all come before its stores, or each would wait for the last.
  for (int first = 0; first <= steps; first += BURST) {
    float values[BURST];
#pragma unroll
    for (int i = 0; i < BURST; ++i) {
      const int step = first + i;
      if (step > steps) break;
      values[i] = step < steps ? p.state.load(batch, channel, step) : p.x.load(batch, channel);
      if (step >= unused) sum = fmaf(p.weight.load(channel, step - unused), values[i], sum);
    }
#pragma unroll
    for (int i = 0; i < BURST; ++i)
      if (first + i > 0 && first + i <= steps) p.new_state.store(values[i], batch, channel, first + i - 1);
  }
  p.y.store(p.silu ? silu(sum) : sum, batch, channel);
}
