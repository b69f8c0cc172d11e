// One token through a gated filter or a whole block, in one launch. LANES lanes share a channel: three of
// them run the short filters, then all split the history or the modes. The new states may be the old ones.
#include "params.cuh"

// Returns the short filter's output for one column and moves the token into its history.
DEVICE float short_step(const Params& p, i64 batch, i64 column, float token) {
  const int history = p.short_taps - 1;
  float sum = p.short_bias.load_or(0.f, column) + p.short_weight.load(column, history) * token;
  for (int slot = 0; slot < history; ++slot) {
    const float value = p.short_in.load_or(0.f, batch, column, slot);
    sum += p.short_weight.load(column, slot) * value;
    if (p.short_out && slot > 0) p.short_out.store(value, batch, column, slot - 1);
  }
  if (p.short_out) p.short_out.store(token, batch, column, history - 1);
  return sum;
}

KERNEL(THREADS, 1, Params) {
  const int lane = threadIdx.x % LANES, leader = lane_id() - lane;
  const i64 worker = (i64(blockIdx.x) * THREADS + threadIdx.x) / LANES;
  // Spare lanes stay for the shuffles and touch no state.
  const bool active = worker < p.sequences * p.channels;
  const i64 row = active ? worker : 0, batch = row / p.channels, channel = row % p.channels;
  const i64 group = channel / p.group_size;
  const bool is_token = p.is_token(batch, 0);

  float stream = 0.f;
  if (active && lane < 3) {
    const i64 column = p.short_taps ? p.column(lane, channel) : channel;
    stream = p.stream(lane).load_or(1.f, batch, column);
    if (p.short_taps) stream = short_step(p, batch, column, MASKS_INPUT && !is_token ? 0.f : stream);
  }
  const float gate = __shfl_sync(ALL_LANES, stream, leader + p.flipped);
  float u = __shfl_sync(ALL_LANES, stream, leader + 1 - p.flipped) * __shfl_sync(ALL_LANES, stream, leader + 2);
  if (!is_token) u = 0.f;

  float sum = 0.f;
  for (i64 base = 0; base < p.size; base += LANES) {
    const i64 slot = base + lane;
    const bool exists = active && slot < p.size;
    if (MODAL) {
      if (!exists) continue;
      float state = p.state_in.load_or(0.f, batch, channel, slot);
      // A pole next to 1, rounded to fp32, would drift.
      state += expm1f(p.log_poles.load(group, slot)) * state + u;
      sum += p.weights.load(group, slot) * state;
      if (p.state_out) p.state_out.store(state, batch, channel, slot);
    } else {
      const float value = exists && slot < p.size - 1 ? p.state_in.load_or(0.f, batch, channel, slot) : u;
      if (exists) sum += p.weights.load(group, p.size - 1 - slot) * value;
      __syncwarp();
      if (exists && slot > 0 && p.state_out) p.state_out.store(value, batch, channel, slot - 1);
    }
  }
#pragma unroll
  for (int lanes = 1; lanes < LANES; lanes *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, lanes);
  sum += p.skip.load_or(0.f, channel) * u + p.bias.load_or(0.f, channel);
  if (active && lane == 0) p.y.store(is_token ? gate * sum : 0.f, batch, channel);
}
