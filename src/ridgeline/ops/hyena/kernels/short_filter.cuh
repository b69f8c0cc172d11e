// The short causal filter on a block's projection, and its state.
#pragma once
#include "channel_tile.cuh"

// The short filter of a thread's two channels. Values are indexed as they lie in a staged row.
struct ShortFilter {
  static constexpr int VALUES = 2 * STREAMS;
  float weight[VALUES][HALO + 1] = {}, bias[VALUES] = {};

  static DEVICE constexpr int index(int slot, int member) {
    return TRIPLES ? member * STREAMS + slot : slot * 2 + member;
  }

  DEVICE ShortFilter(const Params& p, i64 channel) {
#pragma unroll
    for (int i = 0; i < (SHORT_TAPS ? VALUES : 0); ++i) {
      const int slot = i / 2, member = i % 2;
      const i64 column = column_of(p, slot, clamp(channel + member, 0, p.channels - 1));
      if (SHORT_BIAS) bias[index(slot, member)] = p.short_bias.load(column);
#pragma unroll
      for (int tap = 0; tap <= HALO; ++tap) weight[index(slot, member)][tap] = p.short_weight.load(column, tap);
    }
  }

  DEVICE float apply(const float (*window)[VALUES], int slot, int member) const {
    const int i = index(slot, member);
    float sum = SHORT_BIAS ? bias[i] + weight[i][0] * window[0][i] : weight[i][0] * window[0][i];
#pragma unroll
    for (int tap = 1; tap <= HALO; ++tap) sum += weight[i][tap] * window[tap][i];
    return SHORT_TAPS ? sum : window[0][i];
  }
};

// Calls `visit(column, position, slot of the history)` for every value of the band's short-filter state.
template <class Visit>
DEVICE void for_short_state(const Params& p, i64 band, Visit visit) {
  for (int i = opaque(int(threadIdx.x)); i < POSITIONS * HALO; i += THREADS) {
    const int position = i % POSITIONS;
    const i64 channel = band + channel_at(position);
    if (channel < p.channels) visit(column_of(p, slot_at(position), channel), position, i / POSITIONS);
  }
}

DEVICE void read_short_state(const Params& p, const Span& span, i64 band, T* staged) {
  for_short_state(p, band, [&](i64 column, int position, int slot) {
    const int offset = Group(p, span, band, position / GROUP).offset(slot);
    staged[row_start(slot) + position + offset] = narrow<T>(p.short_in.load(span.sequence, column, slot));
  });
}

DEVICE void write_short_state(const Params& p, const Span& span, i64 band) {
  for_short_state(p, band, [&](i64 column, int, int slot) {
    const i64 time = span.length - HALO + slot;
    float value = 0.f;
    if (time < 0) value = p.short_in.load_or(0.f, span.sequence, column, time + HALO);
    else if (!MASKS_INPUT || p.is_token(span.batch, span.offset + time))
      value = p.x1.load(span.batch, column, span.offset + time);
    p.short_out.store(value, span.sequence, column, slot);
  });
}
