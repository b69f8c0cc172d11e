// A channel's three streams in the backward pass: the short filter over a staged tile, and its transpose.
#pragma once
#include "streams.cuh"
#include "tile_scheduler.cuh"

constexpr bool IS_CROWDED = WARPS > 8 && (MODAL || BLOCKS > 5);  // the inner filter leaves few registers

struct ShortFilterBackward {
  static constexpr int TAPS = HALO + 1;
  static constexpr int REACH = HALO <= 2 ? 2 : 4;  // the halo as a whole vector

  static constexpr int SUMS = SHORT_TAPS == 0 ? 0
                              : SHORT_BIAS    ? TAPS + 1
                                              : TAPS;  // of a stream: the weights' gradients, then the bias's
  // Those for which no registers are left.
  static constexpr int STORED = SHORT_TAPS && IS_CROWDED ? STREAMS * SUMS - 1 : 0;

  struct alignas(VECTOR_BYTES) Scratch {
    float weight[STREAMS][FRAGMENT];  // the current token last
    float later[STREAMS][FRAGMENT];   // each stream's gradient in the first steps of the tile after
    float bias[STREAMS];
    float sums[STORED * WARP + 1];
  };

  const BackwardParams& p;
  const int channel;
  Scratch* scratch;
  float held_sums[STREAMS * SUMS + 1];

  DEVICE float& sum(int slot, int i) {
    return slot * SUMS + i < STORED ? scratch->sums[(slot * SUMS + i) * WARP + lane_id()] : held_sums[slot * SUMS + i];
  }

  DEVICE void prepare() {
#pragma unroll
    for (int i = 0; i < STREAMS * SUMS; ++i) sum(0, i) = 0.f;
    const int slot = lane_id() / FRAGMENT, tap = lane_id() % FRAGMENT;
    if (SHORT_TAPS == 0 || slot >= STREAMS) return;
    const i64 column = column_of(p, slot, channel);
    scratch->weight[slot][tap] = tap < TAPS ? p.short_weight.load(column, tap) : 0.f;
    scratch->later[slot][tap] = 0.f;
    if (tap == 0) scratch->bias[slot] = p.short_bias.load_or(0.f, column);
  }

  // Makes a staged tile what the short filter should see: zero at padding, and its state before the sequence.
  DEVICE void mend(const TileInfo& info, int slot, T* tile) const {
    if (MASKS_INPUT) {
#pragma unroll 1
      for (int step = lane_id(); step < TILE; step += WARP)
        if (info.bounds().holds(step) && !p.is_token(info.batch, info.time + step)) tile[swizzle<T>(step)] = T{};
    }
    if (HALO > 0 && info.start < 0 && lane_id() < HALO) {
      const float value =
          p.short_in.load_or(0.f, info.sequence, column_of(p, slot, optimization_barrier(channel)), lane_id());
      tile[swizzle<T>(TILE - HALO + lane_id())] = narrow<T>(value);
    }
  }

  // `before` is the tile before `tile`, and counts as zero unless the sequence `continues` from it.
  DEVICE void apply(float (&stream)[HELD], int slot, const T* tile, const T* before, bool continues) const {
    if (SHORT_TAPS == 0) return load_held(stream, tile);
    float weight[FRAGMENT];
    load_vector<FRAGMENT>(weight, scratch->weight[slot]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int step = held_step(half * FRAGMENT);
      const bool is_first = half == 0 && lane_id() == 0;
      const T* source = is_first ? before + swizzle<T>(TILE - REACH) : tile + swizzle<T>(step - REACH);
      Vector<T, REACH> halo = *reinterpret_cast<const Vector<T, REACH>*>(source);
      const u32 kept =
          half == 0 ? optimization_barrier(is_first && !continues ? 0 : -1) : ~0u;  // or the compiler would branch
#pragma unroll
      for (u32& word : halo.word) word &= kept;
      float window[REACH + FRAGMENT];
#pragma unroll
      for (int i = 0; i < REACH; ++i) window[i] = halo[i];
      load_vector<FRAGMENT>(window + REACH, tile + (swizzle<T>(held_step(0)) ^ half * CHUNK));
#pragma unroll
      for (int i = 0; i < FRAGMENT; ++i) {
        const float* taken = window + REACH - HALO + i;
        float value = SHORT_BIAS ? scratch->bias[slot] + weight[0] * taken[0] : weight[0] * taken[0];
#pragma unroll
        for (int tap = 1; tap < TAPS; ++tap) value += weight[tap] * taken[tap];
        stream[half * FRAGMENT + i] = value;
      }
    }
  }

  // Turns a stream's gradient into that of its column, which replaces the column in `tile`.
  DEVICE void backward(const TileInfo& info, u32 dropped, float (&gradient)[HELD], int slot, T* tile) {
    if (SHORT_TAPS == 0) return store_held(tile, gradient);
    float window[2][FRAGMENT + REACH], weight[FRAGMENT];
    gather(info, gradient, slot, window);
    if (info.role != OWN) return;

    float column[HELD], sums[SUMS + 1];
#pragma unroll
    for (int i = 0; i < SUMS; ++i) sums[i] = sum(slot, i);
    load_held(column, tile);
    load_vector<FRAGMENT>(weight, scratch->weight[slot]);
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const float* given = window[i / FRAGMENT] + i % FRAGMENT;
      if (SHORT_BIAS) sums[TAPS] += given[0];
      gradient[i] = weight[HALO] * given[0];
#pragma unroll
      for (int lag = 0; lag < TAPS; ++lag) {
        if (lag > 0) gradient[i] += weight[HALO - lag] * given[lag];
        sums[HALO - lag] += given[lag] * column[i];
      }
    }
#pragma unroll
    for (int i = 0; i < SUMS; ++i) sum(slot, i) = sums[i];
    if (HALO > 0 && (p.short_in || p.short_out) && (info.start < 0 || info.remaining < 2 * TILE))
      pass_states(info, slot, gradient);
#pragma unroll
    for (int i = 0; i < (MASKS_INPUT ? HELD : 0); ++i) gradient[i] = dropped >> i & 1 ? 0.f : gradient[i];
    store_held(tile, gradient);
  }

  DEVICE void finish(const TileScheduler& scheduler) {
#pragma unroll
    for (int slot = 0; slot < (SHORT_TAPS && !STATES_ONLY ? STREAMS : 0); ++slot) {
      const i64 partial = column_of(p, slot, channel) * p.segments + scheduler.cta;
#pragma unroll
      for (int tap = 0; tap < SUMS; ++tap) {
        const float total = sum_over_warp(sum(slot, tap));
        float* target =
            tap < TAPS ? p.short_weight_partials.at<f32>(partial, 0, tap) : p.short_bias_partials.at<f32>(partial);
        if (lane_id() == 0) *target = total;
      }
    }
  }

 private:
  // Gives each fragment the first steps of the one after it. Lane 0 stands in for the tile after.
  DEVICE void gather(const TileInfo& info, const float (&gradient)[HELD], int slot,
                     float (&window)[2][FRAGMENT + REACH]) {
    float later[REACH] = {};
    if (lane_id() == 0 && !info.closes) load_vector<REACH>(later, scratch->later[slot]);
    if (lane_id() == 0) store_vector<REACH>(scratch->later[slot], gradient);
#pragma unroll
    for (int i = 0; i < HELD; ++i) window[i / FRAGMENT][i % FRAGMENT] = gradient[i];
    const bool starts_chunks = fragment_start() == 0;
    const int next_in_quad = quad_id() * QUAD + (lane_id() + 1) % QUAD;
#pragma unroll
    for (int i = 0; i < HALO; ++i) {
      const float for_even = starts_chunks ? gradient[FRAGMENT + i] : gradient[i];
      const float for_odd = lane_id() == 0 ? later[i] : starts_chunks ? gradient[i] : gradient[FRAGMENT + i];
      window[0][FRAGMENT + i] = __shfl_sync(ALL_LANES, for_even, next_in_quad);
      window[1][FRAGMENT + i] = __shfl_sync(ALL_LANES, for_odd, lane_id() + 1);
    }
  }

  DEVICE void pass_states(const TileInfo& info, int slot, float (&gradient)[HELD]) const {
    const i64 column = column_of(p, slot, optimization_barrier(channel));
#pragma unroll 1
    for (int i = 0; i < HELD; ++i) {
      const int in_final = HALO - info.remaining + held_step(i), in_initial = HALO + info.start + held_step(i);
      float value = get_held(gradient, i);
      if (p.short_out && in_final >= 0 && in_final < HALO) value += p.short_out.load(info.sequence, column, in_final);
      if (p.dshort_state && in_initial >= 0 && in_initial < HALO)
        p.dshort_state.store(value, info.sequence, column, in_initial);
      set_held(gradient, i, value);
    }
  }
};
