// One token through a gated filter or a whole block, in one launch. LANES lanes share a channel: three of
// them run the short filters, then all split the history or the modes. The new states may be the old ones.
//
// The time is a few trips to memory, so loads are issued together and ahead of the stores that may alias them.
#include "params.cuh"

// A lane's share of LANES * OWN taps or modes. For taps, slot 0 is the oldest step and the last is the token.
struct Slots {
  float state[OWN], weight[OWN], log_pole[OWN];

  DEVICE void load(const Params& p, i64 batch, i64 channel, i64 group, i64 first) {
    const i64 stored = MODAL ? p.size : p.size - 1;
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const i64 slot = clamp(first + i * LANES, 0, p.size - 1);
      state[i] = p.state_in ? p.state_in.load(batch, channel, clamp(slot, 0, stored - 1)) : 0.f;
      weight[i] = p.weights.load(group, MODAL ? slot : p.size - 1 - slot);
      if (MODAL) log_pole[i] = p.log_poles.load(group, slot);
    }
  }
};

DEVICE float short_filter(const Params& p, i64 batch, i64 column, float token) {
  const int history = p.short_taps - 1;
  float sum = p.short_bias.load_or(0.f, column) + p.short_weight.load(column, history) * token;
  if (!p.short_in) return sum;
#pragma unroll 2
  for (int slot = 0; slot < history; ++slot) sum += p.short_weight.load(column, slot) * p.short_in.load(batch, column, slot);
  return sum;
}

DEVICE void shift_short_state(const Params& p, i64 batch, i64 column, float token) {
  const int history = p.short_taps - 1;
#pragma unroll 1
  for (int slot = 0; slot < history; ++slot)
    p.short_out.store(slot + 1 < history ? p.short_in.load_or(0.f, batch, column, slot + 1) : token, batch, column, slot);
}

KERNEL(THREADS, 1, Params) {
  const int lane = threadIdx.x % LANES, leader = lane_id() - lane;
  const i64 worker = (i64(blockIdx.x) * THREADS + threadIdx.x) / LANES;
  // Spare lanes stay for the shuffles, and repeat the last channel without storing.
  const bool active = worker < p.sequences * p.channels;
  const i64 row = active ? worker : p.sequences * p.channels - 1, batch = row / p.channels, channel = row % p.channels;
  const i64 group = channel / p.group_size;

  Slots slots;
  slots.load(p, batch, channel, group, lane);
  const float skip = p.skip.load_or(0.f, channel), bias = p.bias.load_or(0.f, channel);
  const bool is_token = p.is_token(batch, 0);
  const int own_stream = min(lane, 2);
  const i64 column = p.short_taps ? p.column(own_stream, channel) : channel;
  float token = p.stream(own_stream).load_or(1.f, batch, column);
  if (MASKS_INPUT && !is_token) token = 0.f;
  const float stream = p.short_taps ? short_filter(p, batch, column, token) : token;

  const float gate = __shfl_sync(ALL_LANES, stream, leader + p.flipped);
  const float product = __shfl_sync(ALL_LANES, stream, leader + 1 - p.flipped) * __shfl_sync(ALL_LANES, stream, leader + 2);
  const float u = is_token ? product : 0.f;

  float sum = 0.f;
  for (i64 base = 0; base < p.size; base += LANES * OWN) {
    if (base > 0) slots.load(p, batch, channel, group, base + lane);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const i64 slot = base + i * LANES + lane;
      if (!active || slot >= p.size) break;
      float value = slots.state[i];
      if (MODAL) value += expm1f(slots.log_pole[i]) * value + u;  // a pole next to 1, rounded to fp32, would drift
      else if (slot == p.size - 1) value = u;
      sum += slots.weight[i] * value;
      if (p.state_out && (MODAL || slot > 0)) p.state_out.store(value, batch, channel, MODAL ? slot : slot - 1);
    }
  }
#pragma unroll
  for (int lanes = 1; lanes < LANES; lanes *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, lanes);
  if (active && lane == 0) p.y.store(is_token ? gate * (sum + skip * u + bias) : 0.f, batch, channel);
  if (active && lane < 3 && p.short_out) shift_short_state(p, batch, column, token);
}
