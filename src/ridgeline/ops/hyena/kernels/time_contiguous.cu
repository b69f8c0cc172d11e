// Gated causal convolution on time-contiguous input: y = x2 * (filter(x1 * v) + skip * x1 * v). A finite filter runs as
// block-Toeplitz MMAs (fir.cuh), and a modal one as a chunked scan (modal.cuh).
//
// A CTA of one warp takes one segment of one channel, a tile at a time, through a multistage cp.async pipeline. Or it
// takes a BATCH of short sequences without initial or final states, which share the work of preparing the filter.
#include "batches.cuh"

// The largest modal filter leaves no register for the output's address.
constexpr bool HOLDS_OUTPUT = !(MODAL && BLOCKS == 4 && DATA_TERMS == 3);

// Most tiles are PLAIN: aligned, unmasked and far from both ends. Their code is compiled without the checks.
struct Mainloop {
  const Params& p;
  const WorkRange& work;
  const i64 channel;
  Shared& shared;
  Filter& filter;
  const Row x1 = row(p.x1), v = row(p.v), x2 = row(p.x2), out = row(p.y);
  const int first_plain = work.first_interior();
  const u32 plain_tiles =
      x1.vectorises && v.vectorises && x2.vectorises && out.vectorises && !p.mask ? work.interior_tiles() : 0;
  NextBoundary boundary{p, work.first, work.first};

  DEVICE Row row(const Array& array, bool afresh = false) const {
    return {array, array.at<T>(work.batch, afresh ? optimization_barrier(channel) : channel), work.offset + work.first};
  }
  DEVICE bool is_plain(int tile) const { return u32(tile - first_plain) < plain_tiles; }

  template <bool PLAIN>
  DEVICE void fetch(int tile) const {
    const TileBounds bounds = PLAIN ? TileBounds::interior() : work.bounds(tile);
    const bool runs_on = !PLAIN && work.offset + optimization_barrier(work.length) + VECTOR <= p.length;
    Staged& staged = shared.ring[u32(tile) % RING];
    x1.fetch<PLAIN>(p.x1, tile, bounds, runs_on, staged.x1);
    if (VALUED) v.fetch<PLAIN>(p.v, tile, bounds, runs_on, staged.v);
    if (GATED && !bounds.warm_up && !STATES_ONLY) x2.fetch<PLAIN>(p.x2, tile, bounds, runs_on, staged.gate);
  }

  DEVICE void fetch_burst(int first) const {
    if (is_plain(first) && is_plain(first + BURST - 1)) {
#pragma unroll
      for (int i = 0; i < BURST; ++i) fetch<true>(first + i);
    } else {
#pragma unroll 1
      for (int tile = first; tile < min(first + BURST, work.tiles); ++tile) fetch<false>(tile);
    }
    cp_async_commit();
  }

  template <bool PLAIN>
  DEVICE void process(int tile) {
    const TileBounds bounds = PLAIN ? TileBounds::interior() : work.bounds(tile);
    Staged& staged = shared.ring[u32(tile) % RING];
    float u[HELD], y[HELD];
    load_input(u, staged);

    u32 dropped = 0;
    if (!PLAIN && (!bounds.is_inside() || p.mask)) {
      dropped = dropped_steps(p, bounds, work.batch, work.offset + work.time(tile), optimization_barrier(held_step(0)));
      drop(u, dropped);
    }

#if SAVES_CHECKPOINTS
    Filter::save_checkpoints(p, work, tile, channel, 1, &shared.scratch);
#endif
    if (VARLEN && !PLAIN) {
      const auto copy = [](float (&to)[HELD], const float (&from)[HELD]) {
#pragma unroll
        for (int i = 0; i < HELD; ++i) to[i] = from[i];
      };
      copy(y, u);
      filter_each_sequence(
          filter, 0, p, work, shared.scratch, boundary.index, work.time(tile), [&](auto& values) { copy(values, y); },
          [&](auto& values) { copy(y, values); });
      boundary.pass(p, work.first, work.time(tile + 1) - 1);
    } else {
      filter.apply(0, p, work, channel, shared.scratch, bounds, u, y);
    }
    if (bounds.warm_up || STATES_ONLY) return;

    store_output(staged, y, dropped);
    if constexpr (HOLDS_OUTPUT) out.write<PLAIN>(p.y, tile, bounds, staged.gate);
    else row(p.y, true).write<PLAIN>(p.y, tile, bounds, staged.gate);
  }
};

DEVICE void filter_segment(const Params& p, i64 sequence, int segment, i64 channel, Filter& filter, bool is_prepared) {
  WorkRange work(p, sequence, segment);
  if (!work.lay_tiles(p, lead_of(p, work.batch, channel, work.offset), Filter::HAS_HISTORY)) return;

  Mainloop mainloop{p, work, channel, shared_memory<Shared>(), filter};
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) mainloop.fetch_burst(stage * BURST);
  if (is_prepared) filter.restart(0, mainloop.shared.scratch);
  else filter.prepare(0, p, work, channel, mainloop.shared.scratch);

#pragma unroll 1
  for (int tile = 0; tile < work.tiles; ++tile) {
    if (u32(tile) % BURST == 0) {
      __syncwarp();
      mainloop.fetch_burst(tile + (STAGES - 1) * BURST);
      cp_async_wait<STAGES - 1>();
    }
    __syncwarp();
    if (mainloop.is_plain(tile) && !mainloop.boundary.cuts(tile)) mainloop.process<true>(tile);
    else mainloop.process<false>(tile);
  }
  filter.finish(0, p, work, channel, mainloop.shared.scratch);
}

KERNEL(WARP, BLOCKS_PER_SM, Params) {
  const u32 row = blockIdx.x / u32(p.segments);
  const i64 channel = row % u32(p.channels);
  const u32 first = row / u32(p.channels) * BATCH;
  Filter filter;
  if (BATCH == 1) return filter_segment(p, first, blockIdx.x % u32(p.segments), channel, filter, false);

  const u32 end = min(first + BATCH, u32(p.sequences));
  Shared& shared = shared_memory<Shared>();
  if (BatchMainloop<true>::takes(p)) return BatchMainloop<true>{p, channel, shared}.run(first, end, filter);
  if (BatchMainloop<false>::takes(p)) return BatchMainloop<false>{p, channel, shared}.run(first, end, filter);
#pragma unroll 1
  for (u32 sequence = first; sequence < end; ++sequence) {
    // A lane for each cache line of the next row of each stream.
    const int slot = lane_id() % 4, step = lane_id() / 4 * (CACHE_LINE_BYTES / sizeof(T));
    if (sequence + 1 < end && slot < 3 && p.stream(slot) && step < p.length)
      prefetch_l2(p.stream(slot).at<T>(sequence + 1, channel, step));
    filter_segment(p, sequence, 0, optimization_barrier(channel), filter, sequence > first);
    __syncwarp();
  }
}
