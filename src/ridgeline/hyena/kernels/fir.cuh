// A finite filter as Toeplitz products: chunk n of the result is the sum over d of chunk n-d of the input
// times the 16x16 block of lags 16d-15..16d+15. Earlier chunks come by shuffle from other lanes, or from
// the previous tile, which stays in registers. BLOCKS blocks cover 16*(BLOCKS-1)+1 taps.
#pragma once
#include "span.cuh"

struct Filter {
  static constexpr bool HAS_HISTORY = true;
  static_assert((BLOCKS - 1) * CHUNK <= TILE, "the history must fit one tile");

  struct alignas(VECTOR_BYTES) Scratch {
    float taps[(BLOCKS + 1) * CHUNK];  // from lag -CHUNK
  };

  Matrix<DATA_TERMS> toeplitz[BLOCKS];
  Piece<DATA_TERMS> previous[2];
  float skip, bias;

  DEVICE void prepare(const Params& p, const Span&, i64 channel, Scratch& scratch) {
    const i64 group = channel / p.group_size;
    skip = p.skip.load_or(0.f, channel);
    bias = p.bias.load_or(0.f, channel);
#pragma unroll
    for (int base = 0; base < (BLOCKS + 1) * CHUNK; base += WARP) {
      const int lag = base + lane_id() - CHUNK;
      const float tap = p.weights.load(group, clamp(lag, 0, p.size - 1));
      if (lag < BLOCKS * CHUNK) scratch.taps[lag + CHUNK] = lag >= 0 && lag < p.size ? tap : 0.f;
    }
    __syncwarp();
#pragma unroll
    for (int d = 0; d < BLOCKS; ++d)
      toeplitz[d].fill([&](int in, int out) { return scratch.taps[(d + 1) * CHUNK + out - in]; });
    previous[0] = previous[1] = {};
  }

  // Channels of one group need one set of registers between them.
  DEVICE void share(const Filter& other) {
#pragma unroll
    for (int d = 0; d < BLOCKS; ++d) toeplitz[d] = other.toeplitz[d];
  }

  // u is zero before the sequence and finite after it.
  DEVICE void apply(const Params& p, const Span& span, i64 channel, Scratch&, Place place,
                    float (&u)[HELD], float (&y)[HELD]) {
    if (place.start < 0 && p.state_in) read_state(p, span, opaque(channel), place, u);
    if (place.remaining < 2 * TILE && p.state_out && (!place.warm_up || span.segment == 0))
      write_state(p, span, opaque(channel), place, u);

    Piece<DATA_TERMS> current[2];
    current[0].split(u);
    current[1].split(u + PIECE);
#pragma unroll
    for (int i = 0; i < HELD; ++i) y[i] = skip * u[i] + bias;

    Piece<DATA_TERMS> later = current[1];
#pragma unroll
    for (int d = 0; d < BLOCKS; ++d) {
      const Piece<DATA_TERMS> earlier = d == 0 ? current[0] : from_quads_back((d + 1) / 2, current[d % 2], previous[d % 2]);
      multiply_add(y, earlier, later, toeplitz[d]);
      later = earlier;
    }
    previous[0] = current[0];
    previous[1] = current[1];
  }

  DEVICE void finish(const Params&, const Span&, i64, Scratch&) {}

 private:
  static DEVICE Piece<DATA_TERMS> from_quads_back(int quads, const Piece<DATA_TERMS>& now, const Piece<DATA_TERMS>& before) {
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
