// Gated causal convolution on channel-last input, y = x2 * (filter(x1 * v) + skip * x1 * v), and the fused Hyena block,
// which first takes x2, x1 and v from a short convolution of its projection. The filter is that of fir.cuh or
// modal.cuh.
//
// A CTA takes TILE_CHANNELS adjacent channels, a tile of time at a time, in three phases:
//
//   1. A thread takes two channels over a few steps: it applies the short filter to their three streams, holds the gate
//      in registers and writes u = x1 * v, transposed, to shared memory.
//   2. A warp takes whole channels and filters them in place. So group sizes do not matter.
//   3. The thread of phase 1 applies its gate and stores.
//
// Later tiles arrive by cp.async meanwhile.
#include "tile_loader.cuh"
#include "short_filter.cuh"

struct Mainloop {
  const Params& p;
  const WorkRange& work;
  const i64 first_channel;
  Shared& shared;
  const int tile_channels = clamp(p.channels - first_channel, 0, TILE_CHANNELS);
  const int pair = threadIdx.x % PAIRS, run = threadIdx.x / PAIRS;
  // The warp's first channel in the channel tile. After a shuffle the compiler knows that it is the same in all lanes.
  const int own = __shfl_sync(ALL_LANES, int(threadIdx.x) / WARP, 0) * WARP_CHANNELS;
  const ShortFilter short_filter{p, first_channel + 2 * pair};
  const Group groups[STREAMS] = {
      {p, work, first_channel, 0}, {p, work, first_channel, 1 % GROUPS}, {p, work, first_channel, 2 % GROUPS}};
  Filter filter;
  NextBoundary boundary{p, work.first, work.first - max(HALO, 1)};  // one just before a tile cuts its halo
  Vector<Exchanged, 2> gates[RUN];
  u32 padding;  // a bit for each of the thread's rows, the halo first

  DEVICE Exchanged* own_run(int local_channel) const {
    return shared.exchange[local_channel][pair] + swizzle<Exchanged>(run * RUN);
  }
  DEVICE bool is_padding(int row) const { return MASKED && padding >> row & 1; }

  DEVICE void prepare() {
#pragma unroll
    for (int i = 0; i < WARP_CHANNELS; ++i)
      filter.prepare(i, p, work, first_channel + min(own + i, tile_channels - 1), shared.scratch[own + i]);
  }

  // Returns a bit for each of the thread's rows at which a sequence starts.
  DEVICE u32 starts(int tile) const {
    const i64 first = work.time(tile) + optimization_barrier(run) * RUN - HALO;
    u32 bits = 0;
    for (Boundary next(p, boundary.index); next.time < first + HALO + RUN; next.advance(p))
      if (next.time > first) bits |= 1u << int(next.time - first);
    return bits;
  }

  template <bool IS_CUT>
  DEVICE void form_input(int tile, TileBounds bounds) {
    const u32 cuts = IS_CUT ? starts(tile) : 0;
    padding = 0;
#pragma unroll
    for (int row = 0; row < HALO + RUN; ++row) {
      const int step = run * RUN + row - HALO;
      if (MASKED && bounds.holds(step))
        padding |= u32(!p.is_token(work.batch, work.offset + work.time(tile) + step)) << row;
    }

    const int first_row =
        SHIFTED ? optimization_barrier(run * RUN % VECTOR) : 0;  // or every shift would hold a register
    float window[HALO + RUN][ShortFilter::VALUES], u[2][RUN];
#pragma unroll
    for (int row = 0; row < HALO + RUN; ++row) {
      const T* source = shared.staged[u32(tile) % STAGES] + run * row_start(RUN) + row_start(row);
#pragma unroll
      for (int i = 0; i < STREAMS; ++i) {
        const T* both = source + (TRIPLES ? (STREAMS * pair + i) * 2 : i * TILE_CHANNELS + 2 * pair);
        if constexpr (SHIFTED) {
          both += groups[i].offset(first_row + row % VECTOR);
          window[row][2 * i] = widen(both[0]), window[row][2 * i + 1] = widen(both[1]);
        } else {
          load_vector<2>(window[row] + 2 * i, both);
        }
      }
#pragma unroll
      for (int i = 0; i < ShortFilter::VALUES; ++i)
        if (MASKS_INPUT && is_padding(row)) window[row][i] = 0.f;
    }
#pragma unroll
    for (int step = 0; step < RUN; ++step) {
#pragma unroll
      for (int i = 0; i < (IS_CUT ? HALO * ShortFilter::VALUES : 0); ++i) {
        const int older = i / ShortFilter::VALUES;
        if (cuts >> (step + older + 1) & ((1u << (HALO - older)) - 1))
          window[step + older][i % ShortFilter::VALUES] = 0.f;
      }
      // Only a bias makes the short filter's output non-zero before the sequence.
      const bool dropped = is_padding(HALO + step) || (SHORT_BIAS && bounds.start < 0);
      float gate[2];
#pragma unroll
      for (int local_channel = 0; local_channel < 2; ++local_channel) {
        const auto stream = [&](int slot) { return short_filter.apply(window + step, slot, local_channel); };
        u[local_channel][step] = dropped ? 0.f : VALUED ? stream(KEY_SLOT) * stream(VALUE_SLOT) : stream(KEY_SLOT);
        gate[local_channel] = GATED ? stream(GATE_SLOT) : 1.f;
      }
      gates[step] = to_vector<Exchanged, 2>(gate);
    }
    store_vector<RUN>(own_run(0), u[0]);
    store_vector<RUN>(own_run(1), u[1]);
  }

  template <bool IS_CUT>
  DEVICE void filter_channel(int i, int tile, TileBounds bounds) {
    Exchanged* row = shared.exchange[u32(own + i) % 2][u32(own + i) / 2];
    Filter::Scratch& scratch = shared.scratch[own + i];
    if (IS_CUT) {
      const auto load = [&](float (&values)[HELD]) { load_held(values, row); };
      const auto store = [&](const float (&values)[HELD]) { store_held(row, values); };
      return filter_each_sequence(filter, i, p, work, scratch, boundary.index, work.time(tile), load, store);
    }
    float u[HELD], y[HELD];
    load_held(u, row);
    filter.apply(i, p, work, first_channel + own + i, scratch, bounds, u, y);
    if (!STATES_ONLY) store_held(row, y);
  }

  DEVICE void filter_channels(int tile, TileBounds bounds, bool is_cut) {
#if SAVES_CHECKPOINTS
    Filter::save_checkpoints(p, work, tile, first_channel + own, min(tile_channels - own, WARP_CHANNELS),
                             shared.scratch + own);
#endif
    if (VARLEN ? !is_cut : bounds.start > 0 && bounds.remaining >= 2 * TILE && !bounds.warm_up) {
#pragma unroll
      for (int i = 0; i < WARP_CHANNELS; ++i)
        filter_channel<false>(i, tile, TileBounds::interior());  // compiled without the checks
    } else {
#pragma unroll
      for (int i = 0; i < WARP_CHANNELS; ++i)
        if (VARLEN || own + i < tile_channels)
          filter_channel<VARLEN>(i, tile, VARLEN ? TileBounds::interior() : bounds);
      if (VARLEN) boundary.pass(p, work.first, work.time(tile + 1) - max(HALO, 1));
    }
  }

  DEVICE Vector<T, 2> gated(const Vector<Exchanged, RUN> (&sums)[2], int step) const {
    if (is_padding(HALO + step)) return {};
    if constexpr (SAME<T, bf16>) {
      const u32 both = __byte_perm(sums[0].word[step / 2], sums[1].word[step / 2], step % 2 ? HIGH_HALVES : LOW_HALVES);
      return {multiply_pairs<bf16>(both, gates[step].word[0])};
    } else {
      const float both[2] = {sums[0][step] * gates[step][0], sums[1][step] * gates[step][1]};
      return to_vector<T, 2>(both);
    }
  }

  DEVICE void write_output(T* tile_start, TileBounds bounds) const {
    if (2 * pair >= tile_channels) return;
    using Run = Vector<Exchanged, RUN>;
    const Run sums[2] = {*reinterpret_cast<const Run*>(own_run(0)), *reinterpret_cast<const Run*>(own_run(1))};
    T* target = tile_start + optimization_barrier(run * RUN) * p.channels + 2 * pair;
    if (p.channels % 2 == 0 && bounds.remaining >= TILE) {
#pragma unroll
      for (int step = 0; step < RUN; ++step, target += p.channels)
        *reinterpret_cast<Vector<T, 2>*>(target) = gated(sums, step);
      return;
    }
    const int steps = optimization_barrier(bounds.remaining - run * RUN);
#pragma unroll
    for (int step = 0; step < RUN; ++step, target += p.channels) {
      const Vector<T, 2> both = gated(sums, step);
      const bool has_both = step < steps && 2 * pair + 1 < tile_channels;
      if (SHIFTED && has_both && is_aligned(target, sizeof(both))) {
        *reinterpret_cast<Vector<T, 2>*>(target) = both;
      } else {
        if (step < steps) target[0] = narrow<T>(both[0]);
        if (has_both) target[1] = narrow<T>(both[1]);
      }
    }
  }

  DEVICE void finish() {
#pragma unroll
    for (int i = 0; i < WARP_CHANNELS; ++i)
      if (own + i < tile_channels) filter.finish(i, p, work, first_channel + own + i, shared.scratch[own + i]);
  }
};

KERNEL(THREADS, BLOCKS_PER_SM, Params) {
  // Channel tiles vary fastest, so that the blocks in flight read whole rows of the input between them.
  const u32 channel_tiles = ceil_div(p.channels, TILE_CHANNELS), partial = blockIdx.x / channel_tiles;
  const i64 first_channel = i64(blockIdx.x % channel_tiles) * TILE_CHANNELS;
  WorkRange work(p, partial / u32(p.segments), partial % u32(p.segments));
  if (!work.lay_tiles(p, 0, Filter::HAS_HISTORY)) return;

  Shared& shared = shared_memory<Shared>();
  const TileLoader loader(p, work, first_channel);
#pragma unroll 1
  for (int tile = 0; tile < STAGES; ++tile) {
    loader.fetch(p, work, first_channel, tile, shared);
    cp_async_commit();
  }
  if (p.short_out && work.segment == 0) write_short_state(p, work, first_channel);
  Mainloop mainloop{p, work, first_channel, shared};
  mainloop.prepare();
  cp_async_wait<STAGES - 1>();
  __syncthreads();

  T* out = p.y.at<T>(work.batch, first_channel, work.offset + work.first);
#pragma unroll 1
  for (int tile = 0; tile < work.tiles; ++tile, out += TILE * p.channels) {
    const TileBounds bounds = work.bounds(tile);
    if (HALO > 0 && bounds.start == 0 && p.short_in) {
      read_short_state(p, work, first_channel, shared.staged[u32(tile) % STAGES]);
      __syncthreads();
    }
    const bool is_cut = mainloop.boundary.cuts(tile);
    if (HALO > 0 && is_cut) mainloop.form_input<true>(tile, bounds);
    else mainloop.form_input<false>(tile, bounds);
    __syncthreads();

    // Half of the warps fetch last, so that the others have work while the copies queue.
    constexpr bool HAS_REGISTERS = WARPS > 8 && BLOCKS <= 2 && !VARLEN && !SHIFTED;
    const bool fetches_last = HAS_REGISTERS && mainloop.own >= TILE_CHANNELS / 2;
    if (!fetches_last) loader.fetch(p, work, first_channel, tile + STAGES, shared);
    if (!HAS_REGISTERS) cp_async_commit();
    mainloop.filter_channels(tile, bounds, is_cut);
    if (fetches_last) loader.fetch(p, work, first_channel, tile + STAGES, shared);
    if (HAS_REGISTERS) cp_async_commit();
    cp_async_wait<STAGES - 1>();
    __syncthreads();

    if (!bounds.warm_up && !STATES_ONLY) mainloop.write_output(out, bounds);
  }
  mainloop.finish();
}
