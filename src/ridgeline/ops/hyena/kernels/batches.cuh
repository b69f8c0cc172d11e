// One channel's short sequences pass through the ring as one stream of tiles, with no start for each.
//
// A tile begins with its row, where time_contiguous.cu would begin before it and often need one more. So unless all
// rows are ALIGNED vectors, each keeps its misalignment in shared memory, and is read there an element at a time.
#pragma once
#include "ring.cuh"

template <bool ALIGNED>
struct BatchMainloop {
  const Params& p;
  const i64 channel;
  Shared& shared;

  static DEVICE bool takes(const Params& p) {
    // Checkpoints are for the backward kernel, whose tiles begin with a cache line.
    constexpr int BYTES = SAVES_CHECKPOINTS ? CACHE_LINE_BYTES : VECTOR_BYTES;
    const auto fits = [](const Array& array) {
      const i64 rows = reinterpret_cast<i64>(array.data) | (array.stride[0] | array.stride[1]) * sizeof(T);
      const bool runs_on = array.can_run_on(0, VECTOR) && array.can_run_on(1, VECTOR);
      return !array || (array.stride[2] == 1 && (ALIGNED ? rows % BYTES == 0 : runs_on));
    };
    const bool is_whole = !ALIGNED || (!p.mask && p.length % VECTOR == 0);
    constexpr bool HAS_REGISTERS = MODAL || BLOCKS * DATA_TERMS < 32;
    return (ALIGNED || (!SAVES_CHECKPOINTS && HAS_REGISTERS)) && is_whole && fits(p.x1) && fits(p.v) && fits(p.x2) &&
           fits(p.y);
  }

  DEVICE void run(u32 first, u32 end, Filter& filter) const {
    if (steps() <= 0) return;
    Cursor ahead{first};
#pragma unroll 1
    for (int slot = 0; slot < RING - 1; ++slot) fetch(ahead, end, shared.ring[slot]);
    WorkRange work(p, first, 0);
    work.lay_tiles(p, 0, false);
    filter.prepare(0, p, work, channel, shared.scratch);

    int slot = 0, freed = RING - 1;
#pragma unroll 1
    for (Cursor at{first}; at.sequence < end; advance(at), freed = slot, slot = slot + 1 < RING ? slot + 1 : 0) {
      Staged& staged = shared.ring[slot];
      fetch(ahead, end, shared.ring[freed]);
      cp_async_wait<RING - 1>();
      __syncwarp();
      if (at.time == 0) filter.restart(0, shared.scratch);
      float u[HELD], y[HELD];
      const u32 dropped = ALIGNED ? 0 : dropped_steps(p, {0, count(at)}, at.sequence, at.time, held_step(0));
      if (ALIGNED) load_input(u, staged);
      else load_shifted_input(u, staged, at, dropped);
      filter.apply(0, p, work, channel, shared.scratch, TileBounds::interior(), u, y);
#if SAVES_CHECKPOINTS
      __syncwarp();
      work.batch = at.sequence;
      Filter::save_checkpoints(p, work, at.time / TILE + 1, channel, 1, &shared.scratch);
#else
      if (ALIGNED) store_output(staged, y, 0);
      else store_shifted_output(staged, y, at, dropped);
      write(staged.gate, at);
#endif
    }
  }

 private:
  struct Cursor {
    u32 sequence;
    int time = 0;
  };

  DEVICE int steps() const {
    return int(p.length) - (SAVES_CHECKPOINTS ? TILE : 0);
  }  // no checkpoint follows the last tile
  DEVICE int count(Cursor at) const { return min(int(p.length) - at.time, TILE); }
  DEVICE T* origin(const Array& array, Cursor at) const { return array.at<T>(at.sequence, channel) + at.time; }
  static DEVICE int cell(int step) { return ALIGNED ? swizzle<T>(step) : step; }

  DEVICE int shift(const Array& array, Cursor at) const {
    return ALIGNED ? 0 : u32(reinterpret_cast<i64>(origin(array, at))) / u32(sizeof(T)) % VECTOR;
  }

  DEVICE void advance(Cursor& at) const {
    at.time += TILE;
    if (at.time >= steps()) at.time = 0, ++at.sequence;
  }

  DEVICE void fetch(const Array& array, Cursor at, T* staged) const {
    const T* source = origin(array, at) - shift(array, at);
    const int end = shift(array, at) + count(at);
    // The last row has none to run on into.
    const bool is_last = !ALIGNED && at.sequence + 1 == u32(p.sequences) && u32(channel) + 1 == u32(p.channels);
    if (is_last) {
#pragma unroll 1
      for (int step = shift(array, at) + lane_id(); step < end; step += WARP) staged[step] = source[step];
      return;
    }
#pragma unroll
    for (int base = 0; base < (ALIGNED ? TILE : STAGED); base += WARP * VECTOR) {
      const int step = base + lane_id() * VECTOR;
      if (ALIGNED || step < end) cp_async(staged + cell(step), source + step, step < end);
    }
  }

  DEVICE void fetch(Cursor& at, u32 end, Staged& staged) const {
    if (at.sequence < end) {
      fetch(p.x1, at, staged.x1);
      if (VALUED) fetch(p.v, at, staged.v);
      if (GATED && !SAVES_CHECKPOINTS) fetch(p.x2, at, staged.gate);
    }
    cp_async_commit();
    advance(at);
  }

  DEVICE float held(const Array& array, Cursor at, const T* staged, int i) const {
    return widen((staged + shift(array, at) + held_step(0))[held_offset(i)]);
  }

  DEVICE void load_shifted_input(float (&u)[HELD], const Staged& staged, Cursor at, u32 dropped) const {
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const float product = held(p.x1, at, staged.x1, i) * (VALUED ? held(p.v, at, staged.v, i) : 1.f);
      u[i] = dropped >> i & 1 ? 0.f : product;
    }
  }

  DEVICE void store_shifted_output(Staged& staged, float (&y)[HELD], Cursor at, u32 dropped) const {
#pragma unroll
    for (int i = 0; i < HELD; ++i) y[i] *= GATED ? held(p.x2, at, staged.gate, i) : 1.f;
    __syncwarp();
    T* first = staged.gate + shift(p.y, at) + held_step(0);
#pragma unroll
    for (int i = 0; i < HELD; ++i) first[held_offset(i)] = narrow<T>(dropped >> i & 1 ? 0.f : y[i]);
    __syncwarp();
  }

  DEVICE void write(const T* staged, Cursor at) const {
    using Bytes = Vector<T, VECTOR>;
    const int begin = shift(p.y, at), end = begin + count(at);
    T* target = origin(p.y, at) - begin;
#pragma unroll
    for (int base = 0; base < TILE; base += WARP * VECTOR) {
      const int step = base + lane_id() * VECTOR;
      const Bytes values = *reinterpret_cast<const Bytes*>(staged + cell(step));
      if (step >= begin && step + VECTOR <= end) store_words<4>(target + step, values.word);
    }
    if (ALIGNED) return;
    // The vectors that the two ends cut, a lane for each element.
    const int step = (lane_id() < VECTOR ? 0 : end & -VECTOR) + lane_id() % VECTOR;
    if (lane_id() < 2 * VECTOR && step >= begin && step < end) target[step] = staged[step];
    __syncwarp();
  }
};
