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
  if (batch < p.batch) p.state.prefetch(batch, channel), p.weight.prefetch(channel), p.bias.prefetch(channel);
  griddepcontrol_wait();
  if (batch >= p.batch) return;
  const int steps = p.state_steps, unused = steps + 1 - p.taps;
  const float token = p.x.load(batch, channel), bias = (p.bias ? p.bias : p.weight).load(channel);
  const Array& state = steps > 0 ? p.state : p.x;  // an absent operand reads one that is there
  float sum = 0.f;
  // A burst's loads have no branches and all come before its stores, or each would wait for the last.
  for (int first = 0; first <= steps; first += BURST) {
    float values[BURST], weights[BURST];
#pragma unroll
    for (int i = 0; i < BURST; ++i) {
      values[i] = state.load(batch, channel, max(min(first + i, steps - 1), 0));
      weights[i] = p.weight.load(channel, max(min(first + i, steps) - unused, 0));
    }
#pragma unroll
    for (int i = 0; i < BURST; ++i) {
      const int step = first + i;
      if (step == steps) values[i] = token;
      if (step >= unused && step <= steps) sum = fmaf(weights[i], values[i], sum);
      if (step > 0 && step <= steps) p.new_state.store(values[i], batch, channel, step - 1);
    }
  }
  sum += p.bias ? bias : 0.f;
  p.y.store(p.silu ? silu(sum) : sum, batch, channel);
}
