// Packed sequences without states are JOINED: the row is walked as if it were one sequence, and only a tile in which
// another starts is filtered again for each. That costs no further start, copy or partial tile.
#pragma once
#include "tile.cuh"

// The start of a sequence.
struct Join {
  int index;
  i64 time;

  DEVICE Join(const Params& p, int index)
      : index(index), time(index < p.sequences ? p.all_sequences().boundary(index) : 1ll << 62) {}

  DEVICE void advance(const Params& p) { *this = Join(p, index + 1); }

  DEVICE void pass(const Params& p, i64 until) {
    while (time <= until) advance(p);
  }
};

// The first start that a span has yet to pass, in few registers.
struct NextJoin {
  int index = 0, tile = 0;

  DEVICE NextJoin(const Params& p, i64 origin, i64 after) {
    if (JOINED) index = p.all_sequences().holding(0, after).index + 1, pass(p, origin, after);
  }

  // `origin` is the time of tile 0.
  DEVICE void pass(const Params& p, i64 origin, i64 until) {
    Join join(p, index);
    join.pass(p, until);
    // After a shuffle the compiler knows that they are the same in all lanes, and has other registers for them.
    index = __shfl_sync(ALL_LANES, join.index, 0);
    tile = __shfl_sync(ALL_LANES, int(clamp((join.time - origin) / TILE, 0, 1 << 30)), 0);
  }

  DEVICE bool cuts(int current) const { return JOINED && tile <= current; }
};

// Filters each sequence's part of the tile at `time` on its own, in place. `load` and `store` move the tile.
template <class Filter, class Span, class Load, class Store>
DEVICE void filter_parts(Filter& filter, int member, const Params& p, const Span& span,
                         typename Filter::Scratch& scratch, int index, i64 time, Load load, Store store) {
#pragma unroll 1
  for (int from = 0;; ++index) {
    const i64 next = Join(p, index).time - time;
    if (next < 0) continue;
    const int to = clamp(next, from, TILE);
    if (to > from) {
      int first = opaque(held_step(0) - from);
      const auto is_own = [&](int i) { return u32(first + held_offset(i)) < u32(to - from); };
      float u[HELD], y[HELD];
      load(u);
#pragma unroll
      for (int i = 0; i < HELD; ++i) u[i] = is_own(i) ? u[i] : 0.f;
      filter.reload(scratch);
      filter.apply(member, p, span, 0, scratch, Place::far(), u, y);
      first = opaque(first);
      load(u);
#pragma unroll
      for (int i = 0; i < HELD; ++i) y[i] = is_own(i) ? y[i] : u[i];
      store(y);
    }
    if (to == TILE) return filter.reload(scratch);
    filter.restart(member, scratch);
    from = to;
  }
}
