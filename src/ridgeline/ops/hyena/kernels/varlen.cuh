// Variable-length (packed) sequences in one pass, with resets at their boundaries. Without states, the row is filtered
// as if it were one sequence, and only a tile in which another starts is filtered again for each. That costs no further
// prologue, copy or partial tile.
#pragma once
#include "tile.cuh"

// The start of a sequence.
struct Boundary {
  int index;
  i64 time;

  DEVICE Boundary(const Params& p, int index)
      : index(index), time(index < p.sequences ? p.all_sequences().boundary(index) : 1ll << 62) {}

  DEVICE void advance(const Params& p) { *this = Boundary(p, index + 1); }

  DEVICE void pass(const Params& p, i64 until) {
    while (time <= until) advance(p);
  }
};

// The first boundary that a CTA has yet to pass, in few registers.
struct NextBoundary {
  int index = 0, tile = 0;

  DEVICE NextBoundary(const Params& p, i64 origin, i64 after) {
    if (VARLEN) index = p.all_sequences().holding(0, after).index + 1, pass(p, origin, after);
  }

  // `origin` is the time of tile 0.
  DEVICE void pass(const Params& p, i64 origin, i64 until) {
    Boundary boundary(p, index);
    boundary.pass(p, until);
    // After a shuffle the compiler knows that they are the same in all lanes, and has other registers for them.
    index = __shfl_sync(ALL_LANES, boundary.index, 0);
    tile = __shfl_sync(ALL_LANES, int(clamp((boundary.time - origin) / TILE, 0, 1 << 30)), 0);
  }

  DEVICE bool cuts(int current) const { return VARLEN && tile <= current; }
};

// Filters each sequence's part of the tile at `time` on its own, in place. `load` and `store` move the tile.
template <class Filter, class WorkRange, class Load, class Store>
DEVICE void filter_each_sequence(Filter& filter, int local_channel, const Params& p, const WorkRange& work,
                                 typename Filter::Scratch& scratch, int index, i64 time, Load load, Store store) {
#pragma unroll 1
  for (int from = 0;; ++index) {
    const i64 next = Boundary(p, index).time - time;
    if (next < 0) continue;
    const int to = clamp(next, from, TILE);
    if (to > from) {
      int first = optimization_barrier(held_step(0) - from);
      const auto is_own = [&](int i) { return u32(first + held_offset(i)) < u32(to - from); };
      float u[HELD], y[HELD];
      load(u);
#pragma unroll
      for (int i = 0; i < HELD; ++i) u[i] = is_own(i) ? u[i] : 0.f;
      filter.reload(scratch);
      filter.apply(local_channel, p, work, 0, scratch, TileBounds::interior(), u, y);
      first = optimization_barrier(first);
      load(u);
#pragma unroll
      for (int i = 0; i < HELD; ++i) y[i] = is_own(i) ? y[i] : u[i];
      store(y);
    }
    if (to == TILE) return filter.reload(scratch);
    filter.restart(local_channel, scratch);
    from = to;
  }
}
