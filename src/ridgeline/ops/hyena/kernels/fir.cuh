// A finite filter as block-Toeplitz MMAs: chunk n of the result is the sum over d of chunk n-d of the input times the
// 16x16 block of lags 16d-15..16d+15. Earlier chunks come by shuffle from other lanes, or from the previous tile, which
// stays in registers. BLOCKS blocks cover 16*(BLOCKS-1)+1 taps.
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
  Fragment<DATA_TERMS> previous[WARP_CHANNELS][2];

  DEVICE void prepare(int local_channel, const Params& p, const WorkRange&, i64 channel, Scratch& scratch) {
    const u32 group = u32(channel) / u32(p.group_size);
    const float skip = p.skip.load_or(0.f, channel), bias = p.bias.load_or(0.f, channel);
    previous[local_channel][0] = previous[local_channel][1] = {};
    if (local_channel > 0) reloads |= u32(channel) % u32(p.group_size) == 0;

    const auto tap = [&](int lag) {
      const float value = p.weights.load(group, min(max(lag, 0), int(p.size) - 1));
      return lag >= 0 && lag < p.size ? value : 0.f;
    };
#pragma unroll
    for (int base = 0; base < LAGS; base += WARP) {
      const int slot = base + lane_id();
      const float values[FRAGMENT] = {tap(slot - CHUNK), tap(slot - CHUNK - 1)};
      Fragment<DATA_TERMS> fragment;
      fragment.split(values);
#pragma unroll
      for (int term = 0; term < DATA_TERMS; ++term)
        if (slot < LAGS) scratch.pairs[term][slot] = fragment.pair[term][0];
    }
    if (lane_id() == 0) scratch.skip = skip, scratch.bias = bias;
    __syncwarp();
    if (local_channel == 0) load_blocks(scratch);
  }

  // Code that ends with this can use the blocks' registers meanwhile.
  DEVICE void reload(const Scratch& scratch) { load_blocks(scratch); }

  // u is zero before the sequence and finite after it.
  DEVICE void apply(int local_channel, const Params& p, const WorkRange& work, i64 channel, Scratch& scratch,
                    TileBounds bounds, float (&u)[HELD], float (&y)[HELD]) {
    if (WARP_CHANNELS > 1 && reloads) load_blocks(scratch);
    if (bounds.start < 0 && p.state_in) read_state(p, work, optimization_barrier(channel), bounds, u);
    if (bounds.remaining < 2 * TILE && p.state_out && (!bounds.warm_up || work.segment == 0))
      write_state(p, work, optimization_barrier(channel), bounds, u);

    Fragment<DATA_TERMS> current[2];
    current[0].split(u);
    current[1].split(u + FRAGMENT);
#pragma unroll
    for (int i = 0; i < HELD; ++i) y[i] = scratch.skip * u[i] + scratch.bias;

    Fragment<DATA_TERMS> later = current[1];
#pragma unroll
    for (int d = 0; d < BLOCKS; ++d) {
      const Fragment<DATA_TERMS> earlier =
          d == 0 ? current[0] : from_quads_back((d + 1) / 2, current[d % 2], previous[local_channel][d % 2]);
      multiply_add(y, earlier, later, toeplitz[d]);
      later = earlier;
    }
    previous[local_channel][0] = current[0];
    previous[local_channel][1] = current[1];
  }

  DEVICE void restart(int local_channel, Scratch&) { previous[local_channel][0] = previous[local_channel][1] = {}; }

  DEVICE void finish(int, const Params&, const WorkRange&, i64, Scratch&) {}

 private:
  DEVICE void load_blocks(const Scratch& scratch) {
#pragma unroll
    for (int d = 0; d < BLOCKS; ++d)
#pragma unroll
      for (int term = 0; term < DATA_TERMS; ++term)
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int lag = d * CHUNK + matrix_output(i / 2) - fragment_start() - i % 2 * 2;
          // Two of the four are equal. Left to itself, the compiler holds one, and copies it before each MMA.
          u32& pair = toeplitz[d].half[i / 2].pair[term][i % 2];
          pair = scratch.pairs[term][CHUNK + lag];
          if constexpr (DATA_TERMS == 1 && BLOCKS <= 9 && !VARLEN)
            if (i == 3) pair = static_cast<const volatile u32*>(scratch.pairs[term])[CHUNK + lag];
        }
  }

  static DEVICE Fragment<DATA_TERMS> from_quads_back(int quads, const Fragment<DATA_TERMS>& now,
                                                     const Fragment<DATA_TERMS>& before) {
    const bool wraps = quad_id() + quads >= QUADS;  // this lane's reader looks into the previous tile
    const int source = (lane_id() + WARP - quads * QUAD) % WARP;
    Fragment<DATA_TERMS> fragment;
#pragma unroll
    for (int term = 0; term < DATA_TERMS; ++term)
#pragma unroll
      for (int i = 0; i < 2; ++i)
        fragment.pair[term][i] = __shfl_sync(ALL_LANES, wraps ? before.pair[term][i] : now.pair[term][i], source);
    return fragment;
  }

  static DEVICE void read_state(const Params& p, const WorkRange& work, i64 channel, TileBounds bounds,
                                float (&u)[HELD]) {
    const int history = p.size - 1;
#pragma unroll 1
    for (int i = 0; i < HELD; ++i) {
      const int slot = history + bounds.start + held_step(i);
      if (slot >= 0 && slot < history) set_held(u, i, p.state_in.load(work.sequence, channel, slot));
    }
  }

  static DEVICE void write_state(const Params& p, const WorkRange& work, i64 channel, TileBounds bounds,
                                 const float (&u)[HELD]) {
    const int history = p.size - 1;
#pragma unroll 1
    for (int i = 0; i < HELD; ++i) {
      const int slot = history - bounds.remaining + held_step(i);
      if (slot >= 0 && slot < history) p.state_out.store(get_held(u, i), work.sequence, channel, slot);
    }
  }
};
