// Gated filters on time-contiguous input. A block of one warp walks one segment of one channel, a tile at
// a time, through a ring of asynchronous copies. Or it walks a BATCH of short sequences without initial or final
// states, which share the work of preparing the filter.
#include "batches.cuh"

// The largest modal filter leaves no register for the output's address.
constexpr bool HOLDS_OUTPUT = !(MODAL && BLOCKS == 4 && DATA_TERMS == 3);

// Most tiles are PLAIN: aligned, unmasked and far from both ends. Their code is compiled without the checks.
struct Walker {
  const Params& p;
  const Span& span;
  const i64 channel;
  Shared& shared;
  Filter& filter;
  const Row x1 = row(p.x1), v = row(p.v), x2 = row(p.x2), out = row(p.y);
  const int first_plain = span.first_far();
  const u32 plain_tiles =
      x1.vectorises && v.vectorises && x2.vectorises && out.vectorises && !p.mask ? span.far_tiles() : 0;
  NextJoin join{p, span.first, span.first};

  DEVICE Row row(const Array& array, bool afresh = false) const {
    return {array, array.at<T>(span.batch, afresh ? opaque(channel) : channel), span.offset + span.first};
  }
  DEVICE bool is_plain(int tile) const { return u32(tile - first_plain) < plain_tiles; }

  template <bool PLAIN>
  DEVICE void fetch(int tile) const {
    const Place place = PLAIN ? Place::far() : span.place(tile);
    const bool goes_on = !PLAIN && span.offset + opaque(span.length) + VECTOR <= p.length;
    Staged& staged = shared.ring[u32(tile) % RING];
    x1.fetch<PLAIN>(p.x1, tile, place, goes_on, staged.x1);
    if (GATED) v.fetch<PLAIN>(p.v, tile, place, goes_on, staged.v);
    if (GATED && !place.warm_up && !STATES_ONLY) x2.fetch<PLAIN>(p.x2, tile, place, goes_on, staged.gate);
  }

  DEVICE void fetch_burst(int first) const {
    if (is_plain(first) && is_plain(first + BURST - 1)) {
#pragma unroll
      for (int i = 0; i < BURST; ++i) fetch<true>(first + i);
    } else {
#pragma unroll 1
      for (int tile = first; tile < min(first + BURST, span.tiles); ++tile) fetch<false>(tile);
    }
    commit_copies();
  }

  template <bool PLAIN>
  DEVICE void process(int tile) {
    const Place place = PLAIN ? Place::far() : span.place(tile);
    Staged& staged = shared.ring[u32(tile) % RING];
    float u[HELD], y[HELD];
    load_input(u, staged);

    u32 dropped = 0;  // a bit for each held step that is padding or lies outside the sequence
    if (!PLAIN && (!place.is_inside() || p.mask)) {
      const int first = opaque(held_step(0));
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const int step = first + held_offset(i);
        const bool counts = place.holds(step) && p.is_token(span.batch, span.offset + span.time(tile) + step);
        dropped |= u32(!counts) << i;
        u[i] = counts ? u[i] : 0.f;
      }
    }

#if KEEPS
    Filter::keep(p, span, tile, channel, 1, &shared.scratch);
#endif
    if (JOINED && !PLAIN) {
      const auto copy = [](float (&to)[HELD], const float (&from)[HELD]) {
#pragma unroll
        for (int i = 0; i < HELD; ++i) to[i] = from[i];
      };
      copy(y, u);
      filter_parts(
          filter, 0, p, span, shared.scratch, join.index, span.time(tile), [&](auto& values) { copy(values, y); },
          [&](auto& values) { copy(y, values); });
      join.pass(p, span.first, span.time(tile + 1) - 1);
    } else {
      filter.apply(0, p, span, channel, shared.scratch, place, u, y);
    }
    if (place.warm_up || STATES_ONLY) return;

    store_output(staged, y, dropped);
    if constexpr (HOLDS_OUTPUT) out.write<PLAIN>(p.y, tile, place, staged.gate);
    else row(p.y, true).write<PLAIN>(p.y, tile, place, staged.gate);
  }
};

DEVICE void walk(const Params& p, i64 sequence, int segment, i64 channel, Filter& filter, bool is_prepared) {
  Span span(p, sequence, segment);
  if (!span.lay_tiles(p, lead_of(p, span.batch, channel, span.offset), Filter::HAS_HISTORY)) return;

  Walker walker{p, span, channel, shared_memory<Shared>(), filter};
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) walker.fetch_burst(stage * BURST);
  if (is_prepared) filter.restart(0, walker.shared.scratch);
  else filter.prepare(0, p, span, channel, walker.shared.scratch);

#pragma unroll 1
  for (int tile = 0; tile < span.tiles; ++tile) {
    if (u32(tile) % BURST == 0) {
      __syncwarp();
      walker.fetch_burst(tile + (STAGES - 1) * BURST);
      await_copies<STAGES - 1>();
    }
    __syncwarp();
    if (walker.is_plain(tile) && !walker.join.cuts(tile)) walker.process<true>(tile);
    else walker.process<false>(tile);
  }
  filter.finish(0, p, span, channel, walker.shared.scratch);
}

KERNEL(WARP, RESIDENT_BLOCKS, Params) {
  const u32 row = blockIdx.x / u32(p.segments);
  const i64 channel = row % u32(p.channels);
  const u32 first = row / u32(p.channels) * BATCH;
  Filter filter;
  if (BATCH == 1) return walk(p, first, blockIdx.x % u32(p.segments), channel, filter, false);

  const u32 end = min(first + BATCH, u32(p.sequences));
  Shared& shared = shared_memory<Shared>();
  if (BatchWalker<true>::takes(p)) return BatchWalker<true>{p, channel, shared}.walk(first, end, filter);
  if (BatchWalker<false>::takes(p)) return BatchWalker<false>{p, channel, shared}.walk(first, end, filter);
#pragma unroll 1
  for (u32 sequence = first; sequence < end; ++sequence) {
    // A lane for each line of the next row of each stream.
    const int slot = lane_id() % 4, step = lane_id() / 4 * (LINE_BYTES / sizeof(T));
    if (sequence + 1 < end && slot < 3 && p.stream(slot) && step < p.length)
      prefetch_line(p.stream(slot).at<T>(sequence + 1, channel, step));
    walk(p, sequence, 0, opaque(channel), filter, sequence > first);
    __syncwarp();
  }
}
