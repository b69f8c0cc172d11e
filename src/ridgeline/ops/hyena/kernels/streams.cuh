// Where the three streams of a CTA's channel tile lie.
#pragma once
#include "tile.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int TILE_CHANNELS = WARPS * WARP_CHANNELS;
constexpr int HALO = SHORT_TAPS ? SHORT_TAPS - 1 : 0;
constexpr int STREAMS = 3;
constexpr int GATE_SLOT = FLIPPED ? 1 : 0, KEY_SLOT = 1 - GATE_SLOT, VALUE_SLOT = 2;

DEVICE constexpr bool has_stream(int slot) { return slot == GATE_SLOT ? GATED : slot != VALUE_SLOT || VALUED; }

// One step of a channel tile holds TRIPLES (x2, x1, v of a channel together), or the channel tile of each stream in
// turn.
DEVICE int slot_at(int position) { return TRIPLES ? position % STREAMS : position / TILE_CHANNELS; }
DEVICE int channel_at(int position) { return TRIPLES ? position / STREAMS : position % TILE_CHANNELS; }
DEVICE int position_of(int slot, int channel) {
  return TRIPLES ? channel * STREAMS + slot : slot * TILE_CHANNELS + channel;
}

DEVICE i64 column_of(const Params& p, int slot, i64 channel) {
  return SHORT_TAPS == 0 ? channel : TRIPLES ? STREAMS * channel + slot : p.column(slot, channel);
}

// Whether the positions of a vector are consecutive columns.
DEVICE bool has_adjacent_columns(const Params& p) {
  return TRIPLES || SHORT_TAPS == 0 || (!p.interleaved && p.head_size % VECTOR == 0);
}
