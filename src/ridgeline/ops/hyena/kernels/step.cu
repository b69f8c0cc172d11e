// Decoding step: one token through a gated filter or a whole Hyena block, as a recurrence, in one launch. LANES lanes
// share a channel: three of them run the short filters, then all split the history or the modes. The new states may be
// the old ones.
//
// The time is a few trips to memory, so loads are issued together and ahead of the stores that may alias them.
#include "params.cuh"

constexpr int TILE_CHANNELS = THREADS / LANES;
constexpr int BLOCKS_PER_SM = MODAL ? 4 : 8;  // so that Evo 2's channels are one wave

// A lane's share of LANES * OWN taps or modes. For taps, slot 0 is the oldest step and the last is the token.
struct Fragment {
  float state[OWN], weight[OWN], log_pole[OWN];

  DEVICE void load(const Params& p, int batch, int channel, int group, int first) {
    const int last = p.size - 1;
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const int slot = min(first + i * LANES, last);
      state[i] = p.state_in ? p.state_in.load(batch, channel, MODAL ? slot : min(slot, last - 1)) : 0.f;
      weight[i] = p.weights.load(group, MODAL ? slot : last - slot);
      if (MODAL) log_pole[i] = p.log_poles.load(group, slot);
    }
  }
};

DEVICE float short_filter(const Params& p, int batch, int column, float token) {
  const int history = p.short_taps - 1;
  float sum = p.short_bias.load_or(0.f, column) + p.short_weight.load(column, history) * token;
  if (!p.short_in) return sum;
#pragma unroll 2
  for (int slot = 0; slot < history; ++slot)
    sum += p.short_weight.load(column, slot) * p.short_in.load(batch, column, slot);
  return sum;
}

DEVICE void shift_short_state(const Params& p, int batch, int column, float token) {
  const int history = p.short_taps - 1;
#pragma unroll 1
  for (int slot = 0; slot < history; ++slot)
    p.short_out.store(slot + 1 < history ? p.short_in.load_or(0.f, batch, column, slot + 1) : token, batch, column,
                      slot);
}

KERNEL(THREADS, BLOCKS_PER_SM, Params) {
  const int lane = threadIdx.x % LANES, leader = lane_id() - lane;
  const u32 channel_tiles = ceil_div(p.channels, TILE_CHANNELS);
  const int batch = blockIdx.x / channel_tiles,
            wanted = blockIdx.x % channel_tiles * TILE_CHANNELS + threadIdx.x / LANES;
  // Spare lanes stay for the shuffles, and repeat the last channel without storing.
  const bool active = wanted < p.channels;
  const int channel = min(wanted, int(p.channels) - 1), group = u32(channel) / u32(p.group_size), size = p.size;

  griddepcontrol_launch_dependents();  // first, so that the GEMV that follows can prefetch its weights
  p.state_in.prefetch(batch, channel), p.weights.prefetch(group), p.log_poles.prefetch(group), p.skip.prefetch(channel);
  griddepcontrol_wait();
  Fragment fragment;
  fragment.load(p, batch, channel, group, lane);
  const float skip = p.skip.load_or(0.f, channel), bias = p.bias.load_or(0.f, channel);
  const bool is_token = p.is_token(batch, 0);
  const int own_stream = min(lane, 2);
  const int column = p.short_taps ? p.column(own_stream, channel) : channel;
  float token = p.stream(own_stream).load_or(1.f, batch, column);
  if (MASKS_INPUT && !is_token) token = 0.f;
  const float stream = p.short_taps ? short_filter(p, batch, column, token) : token;

  const float gate = __shfl_sync(ALL_LANES, stream, leader + p.flipped);
  const float product =
      __shfl_sync(ALL_LANES, stream, leader + 1 - p.flipped) * __shfl_sync(ALL_LANES, stream, leader + 2);
  const float u = is_token ? product : 0.f;

  float sum = 0.f;
#pragma unroll 1
  for (int base = 0; base < size; base += LANES * OWN) {
    if (base > 0) fragment.load(p, batch, channel, group, base + lane);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const int slot = base + i * LANES + lane;
      if (!active || slot >= size) break;
      float value = fragment.state[i];
      if (MODAL) value += expm1f(fragment.log_pole[i]) * value + u;  // a pole next to 1, rounded to fp32, would drift
      else if (slot == size - 1) value = u;
      sum += fragment.weight[i] * value;
      if (p.state_out && (MODAL || slot > 0)) p.state_out.store(value, batch, channel, MODAL ? slot : slot - 1);
    }
  }
#pragma unroll
  for (int lanes = 1; lanes < LANES; lanes *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, lanes);
  if (active && lane == 0) p.y.store(is_token ? gate * (sum + skip * u + bias) : 0.f, batch, channel);
  if (active && lane < 3 && p.short_out) shift_short_state(p, batch, column, token);
}
