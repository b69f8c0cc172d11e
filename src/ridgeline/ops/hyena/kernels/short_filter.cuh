// The short causal filter on a block's projection, and its state.
#pragma once
#include "channel_tile.cuh"

// The short filter of a thread's two channels. Values are indexed as they lie in a staged row.
struct ShortFilter {
  static constexpr int VALUES = 2 * STREAMS;
  float weight[VALUES][HALO + 1] = {}, bias[VALUES] = {};

  static DEVICE constexpr int index(int slot, int local_channel) {
    return TRIPLES ? local_channel * STREAMS + slot : slot * 2 + local_channel;
  }

  DEVICE ShortFilter(const Params& p, i64 channel) {
#pragma unroll
    for (int i = 0; i < (SHORT_TAPS ? VALUES : 0); ++i) {
      const int slot = i / 2, local_channel = i % 2;
      const i64 column = column_of(p, slot, clamp(channel + local_channel, 0, p.channels - 1));
      if (SHORT_BIAS) bias[index(slot, local_channel)] = p.short_bias.load(column);
#pragma unroll
      for (int tap = 0; tap <= HALO; ++tap) weight[index(slot, local_channel)][tap] = p.short_weight.load(column, tap);
    }
  }

  DEVICE float apply(const float (*window)[VALUES], int slot, int local_channel) const {
    const int i = index(slot, local_channel);
    float sum = SHORT_BIAS ? bias[i] + weight[i][0] * window[0][i] : weight[i][0] * window[0][i];
#pragma unroll
    for (int tap = 1; tap <= HALO; ++tap) sum += weight[i][tap] * window[tap][i];
    return SHORT_TAPS ? sum : window[0][i];
  }
};

// Calls `visit(column, position, slot of the history)` for every value of the channel tile's short-filter state.
template <class Visit>
DEVICE void for_short_state(const Params& p, i64 first_channel, Visit visit) {
  for (int i = optimization_barrier(int(threadIdx.x)); i < POSITIONS * HALO; i += THREADS) {
    const int position = i % POSITIONS;
    const i64 channel = first_channel + channel_at(position);
    if (channel < p.channels) visit(column_of(p, slot_at(position), channel), position, i / POSITIONS);
  }
}

DEVICE void read_short_state(const Params& p, const WorkRange& work, i64 first_channel, T* staged) {
  for_short_state(p, first_channel, [&](i64 column, int position, int slot) {
    const int offset = Group(p, work, first_channel, position / GROUP).offset(slot);
    staged[row_start(slot) + position + offset] = narrow<T>(p.short_in.load(work.sequence, column, slot));
  });
}

DEVICE void write_short_state(const Params& p, const WorkRange& work, i64 first_channel) {
  for_short_state(p, first_channel, [&](i64 column, int, int slot) {
    const i64 time = work.length - HALO + slot;
    float value = 0.f;
    if (time < 0) value = p.short_in.load_or(0.f, work.sequence, column, time + HALO);
    else if (!MASKS_INPUT || p.is_token(work.batch, work.offset + time))
      value = p.x1.load(work.batch, column, work.offset + time);
    p.short_out.store(value, work.sequence, column, slot);
  });
}
