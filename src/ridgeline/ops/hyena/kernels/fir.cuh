// A finite filter as Toeplitz products: chunk n of the result is the sum over d of chunk n-d of the input
// times the 16x16 block of lags 16d-15..16d+15. Earlier chunks come by shuffle from other lanes, or from
// the previous tile, which stays in registers. BLOCKS blocks cover 16*(BLOCKS-1)+1 taps.
#pragma once
#include "work_range.cuh"

struct Filter {
  static constexpr bool HAS_HISTORY = true;
  static_assert((BLOCKS - 1) * CHUNK <= TILE, "the history must fit one tile");

  static constexpr int LAGS = (BLOCKS + 1) * CHUNK;  // from -CHUNK

  struct alignas(VECTOR_BYTES) Scratch {
    u32 pairs[DATA_TERMS][LAGS];  // each lag's tap with the one before it, ready for a fragment
    float skip, bias;
  };

  // The warp's channels share one set of blocks, which is reloaded if they are of different groups.
  Matrix<DATA_TERMS> toeplitz[BLOCKS];
  bool reloads = false;
  Piece<DATA_TERMS> previous[WARP_CHANNELS][2];

  DEVICE void prepare(int member, const Params& p, const Span&, i64 channel, Scratch& scratch) {
    const u32 group = u32(channel) / u32(p.group_size);
    const float skip = p.skip.load_or(0.f, channel), bias = p.bias.load_or(0.f, channel);
    previous[member][0] = previous[member][1] = {};
    if (member > 0) reloads |= u32(channel) % u32(p.group_size) == 0;

    const auto tap = [&](int lag) {
      const float value = p.weights.load(group, min(max(lag, 0), int(p.size) - 1));
      return lag >= 0 && lag < p.size ? value : 0.f;
    };
#pragma unroll
    for (int base = 0; base < LAGS; base += WARP) {
      const int slot = base + lane_id();
      const float values[PIECE] = {tap(slot - CHUNK), tap(slot - CHUNK - 1)};
      Piece<DATA_TERMS> piece;
      piece.split(values);
#pragma unroll
      for (int term = 0; term < DATA_TERMS; ++term)
        if (slot < LAGS) scratch.pairs[term][slot] = piece.pair[term][0];
    }
    if (lane_id() == 0) scratch.skip = skip, scratch.bias = bias;
    __syncwarp();
    if (member == 0) load_blocks(scratch);
  }

  // Code that ends with this can use the blocks' registers meanwhile.
  DEVICE void reload(const Scratch& scratch) { load_blocks(scratch); }

  // u is zero before the sequence and finite after it.
  DEVICE void apply(int member, const Params& p, const Span& span, i64 channel, Scratch& scratch, Place place,
                    float (&u)[HELD], float (&y)[HELD]) {
    if (WARP_CHANNELS > 1 && reloads) load_blocks(scratch);
    if (place.start < 0 && p.state_in) read_state(p, span, opaque(channel), place, u);
    if (place.remaining < 2 * TILE && p.state_out && (!place.warm_up || span.segment == 0))
      write_state(p, span, opaque(channel), place, u);

    Piece<DATA_TERMS> current[2];
    current[0].split(u);
    current[1].split(u + PIECE);
#pragma unroll
    for (int i = 0; i < HELD; ++i) y[i] = scratch.skip * u[i] + scratch.bias;

    Piece<DATA_TERMS> later = current[1];
#pragma unroll
    for (int d = 0; d < BLOCKS; ++d) {
      const Piece<DATA_TERMS> earlier =
          d == 0 ? current[0] : from_quads_back((d + 1) / 2, current[d % 2], previous[member][d % 2]);
      multiply_add(y, earlier, later, toeplitz[d]);
      later = earlier;
    }
    previous[member][0] = current[0];
    previous[member][1] = current[1];
  }

  DEVICE void restart(int member, Scratch&) { previous[member][0] = previous[member][1] = {}; }

  DEVICE void finish(int, const Params&, const Span&, i64, Scratch&) {}

 private:
  DEVICE void load_blocks(const Scratch& scratch) {
#pragma unroll
    for (int d = 0; d < BLOCKS; ++d)
#pragma unroll
      for (int term = 0; term < DATA_TERMS; ++term)
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int lag = d * CHUNK + matrix_output(i / 2) - piece_start() - i % 2 * 2;
          toeplitz[d].half[i / 2].pair[term][i % 2] = scratch.pairs[term][CHUNK + lag];
        }
  }

  static DEVICE Piece<DATA_TERMS> from_quads_back(int quads, const Piece<DATA_TERMS>& now,
                                                  const Piece<DATA_TERMS>& before) {
    const bool wraps = quad_id() + quads >= QUADS;  // this lane's reader looks into the previous tile
    const int source = (lane_id() + WARP - quads * QUAD) % WARP;
    Piece<DATA_TERMS> piece;
#pragma unroll
    for (int term = 0; term < DATA_TERMS; ++term)
#pragma unroll
      for (int i = 0; i < 2; ++i)
        piece.pair[term][i] = __shfl_sync(ALL_LANES, wraps ? before.pair[term][i] : now.pair[term][i], source);
    return piece;
  }

  static DEVICE void read_state(const Params& p, const Span& span, i64 channel, Place place, float (&u)[HELD]) {
    const int history = p.size - 1;
#pragma unroll 1
    for (int i = 0; i < HELD; ++i) {
      const int slot = history + place.start + held_step(i);
      if (slot >= 0 && slot < history) set_held(u, i, p.state_in.load(span.sequence, channel, slot));
    }
  }

  static DEVICE void write_state(const Params& p, const Span& span, i64 channel, Place place, const float (&u)[HELD]) {
    const int history = p.size - 1;
#pragma unroll 1
    for (int i = 0; i < HELD; ++i) {
      const int slot = history - place.remaining + held_step(i);
      if (slot >= 0 && slot < history) p.state_out.store(get_held(u, i), span.sequence, channel, slot);
    }
  }
};
