// Gated filters on channel-last input, and the whole Hyena block. A thread block walks a band of adjacent
// channels, a tile at a time, in three phases:
//
//   1. A thread takes two channels over a few steps: it applies the short filter to their three streams,
//      keeps the gate in registers and writes u, transposed, to shared memory.
//   2. A warp takes whole channels and filters them in place. So group sizes do not matter.
//   3. The thread of phase 1 applies its gate and stores.
//
// Later tiles arrive by asynchronous copy meanwhile.
#include "tile_loader.cuh"
#include "short_filter.cuh"

struct Walker {
  const Params& p;
  const Span& span;
  const i64 band;
  Shared& shared;
  const int band_channels = clamp(p.channels - band, 0, BAND);
  const int pair = threadIdx.x % PAIRS, run = threadIdx.x / PAIRS;
  // The warp's first channel in the band. After a shuffle the compiler knows that it is the same in all lanes.
  const int own = __shfl_sync(ALL_LANES, int(threadIdx.x) / WARP, 0) * WARP_CHANNELS;
  const ShortFilter short_filter{p, band + 2 * pair};
  const Group groups[STREAMS] = {{p, span, band, 0}, {p, span, band, 1 % GROUPS}, {p, span, band, 2 % GROUPS}};
  Filter filter;
  NextJoin join{p, span.first, span.first - max(HALO, 1)};  // one just before a tile cuts its halo
  Vector<Exchanged, 2> gates[RUN];
  u32 padding;  // a bit for each of the thread's rows, the halo first

  DEVICE Exchanged* own_run(int member) const { return shared.exchange[member][pair] + swizzle<Exchanged>(run * RUN); }
  DEVICE bool is_padding(int row) const { return MASKED && padding >> row & 1; }

  DEVICE void prepare() {
#pragma unroll
    for (int i = 0; i < WARP_CHANNELS; ++i)
      filter.prepare(i, p, span, band + min(own + i, band_channels - 1), shared.scratch[own + i]);
  }

  // Returns a bit for each of the thread's rows at which a sequence starts.
  DEVICE u32 starts(int tile) const {
    const i64 first = span.time(tile) + opaque(run) * RUN - HALO;
    u32 bits = 0;
    for (Join next(p, join.index); next.time < first + HALO + RUN; next.advance(p))
      if (next.time > first) bits |= 1u << int(next.time - first);
    return bits;
  }

  template <bool IS_CUT>
  DEVICE void form_input(int tile, Place place) {
    const u32 cuts = IS_CUT ? starts(tile) : 0;
    padding = 0;
#pragma unroll
    for (int row = 0; row < HALO + RUN; ++row) {
      const int step = run * RUN + row - HALO;
      if (MASKED && place.holds(step))
        padding |= u32(!p.is_token(span.batch, span.offset + span.time(tile) + step)) << row;
    }

    const int first_row = SHIFTED ? opaque(run * RUN % VECTOR) : 0;  // or every shift would hold a register
    float window[HALO + RUN][ShortFilter::VALUES], u[2][RUN];
#pragma unroll
    for (int row = 0; row < HALO + RUN; ++row) {
      const T* source = shared.staged[u32(tile) % STAGES] + run * row_start(RUN) + row_start(row);
#pragma unroll
      for (int i = 0; i < STREAMS; ++i) {
        const T* both = source + (TRIPLES ? (STREAMS * pair + i) * 2 : i * BAND + 2 * pair);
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
      const bool dropped = is_padding(HALO + step) || (SHORT_BIAS && place.start < 0);
      float gate[2];
#pragma unroll
      for (int member = 0; member < 2; ++member) {
        const auto stream = [&](int slot) { return short_filter.apply(window + step, slot, member); };
        u[member][step] = dropped ? 0.f : GATED ? stream(KEY_SLOT) * stream(VALUE_SLOT) : stream(KEY_SLOT);
        gate[member] = GATED ? stream(GATE_SLOT) : 1.f;
      }
      gates[step] = to_vector<Exchanged, 2>(gate);
    }
    store_vector<RUN>(own_run(0), u[0]);
    store_vector<RUN>(own_run(1), u[1]);
  }

  template <bool IS_CUT>
  DEVICE void filter_channel(int i, int tile, Place place) {
    Exchanged* row = shared.exchange[u32(own + i) % 2][u32(own + i) / 2];
    Filter::Scratch& scratch = shared.scratch[own + i];
    if (IS_CUT) {
      const auto load = [&](float (&values)[HELD]) { load_held(values, row); };
      const auto store = [&](const float (&values)[HELD]) { store_held(row, values); };
      return filter_parts(filter, i, p, span, scratch, join.index, span.time(tile), load, store);
    }
    float u[HELD], y[HELD];
    load_held(u, row);
    filter.apply(i, p, span, band + own + i, scratch, place, u, y);
    if (!STATES_ONLY) store_held(row, y);
  }

  DEVICE void filter_channels(int tile, Place place, bool is_cut) {
#if KEEPS
    Filter::keep(p, span, tile, band + own, min(band_channels - own, WARP_CHANNELS), shared.scratch + own);
#endif
    if (JOINED ? !is_cut : place.start > 0 && place.remaining >= 2 * TILE && !place.warm_up) {
#pragma unroll
      for (int i = 0; i < WARP_CHANNELS; ++i)
        filter_channel<false>(i, tile, Place::far());  // compiled without the checks
    } else {
#pragma unroll
      for (int i = 0; i < WARP_CHANNELS; ++i)
        if (JOINED || own + i < band_channels) filter_channel<JOINED>(i, tile, JOINED ? Place::far() : place);
      if (JOINED) join.pass(p, span.first, span.time(tile + 1) - max(HALO, 1));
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

  DEVICE void write_output(T* tile_start, Place place) const {
    if (2 * pair >= band_channels) return;
    using Run = Vector<Exchanged, RUN>;
    const Run sums[2] = {*reinterpret_cast<const Run*>(own_run(0)), *reinterpret_cast<const Run*>(own_run(1))};
    T* target = tile_start + opaque(run * RUN) * p.channels + 2 * pair;
    if (p.channels % 2 == 0 && place.remaining >= TILE) {
#pragma unroll
      for (int step = 0; step < RUN; ++step, target += p.channels)
        *reinterpret_cast<Vector<T, 2>*>(target) = gated(sums, step);
      return;
    }
    const int steps = opaque(place.remaining - run * RUN);
#pragma unroll
    for (int step = 0; step < RUN; ++step, target += p.channels) {
      const Vector<T, 2> both = gated(sums, step);
      const bool has_both = step < steps && 2 * pair + 1 < band_channels;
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
      if (own + i < band_channels) filter.finish(i, p, span, band + own + i, shared.scratch[own + i]);
  }
};

KERNEL(THREADS, RESIDENT_BLOCKS, Params) {
  // Bands vary fastest, so that the blocks in flight read whole rows of the input between them.
  const u32 bands = ceil_div(p.channels, BAND), part = blockIdx.x / bands;
  const i64 band = i64(blockIdx.x % bands) * BAND;
  Span span(p, part / u32(p.segments), part % u32(p.segments));
  if (!span.lay_tiles(p, 0, Filter::HAS_HISTORY)) return;

  Shared& shared = shared_memory<Shared>();
  const Copier copier(p, span, band);
#pragma unroll 1
  for (int tile = 0; tile < STAGES; ++tile) {
    copier.fetch(p, span, band, tile, shared);
    commit_copies();
  }
  if (p.short_out && span.segment == 0) write_short_state(p, span, band);
  Walker walker{p, span, band, shared};
  walker.prepare();
  await_copies<STAGES - 1>();
  __syncthreads();

  T* out = p.y.at<T>(span.batch, band, span.offset + span.first);
#pragma unroll 1
  for (int tile = 0; tile < span.tiles; ++tile, out += TILE * p.channels) {
    const Place place = span.place(tile);
    if (HALO > 0 && place.start == 0 && p.short_in) {
      read_short_state(p, span, band, shared.staged[u32(tile) % STAGES]);
      __syncthreads();
    }
    const bool is_cut = walker.join.cuts(tile);
    if (HALO > 0 && is_cut) walker.form_input<true>(tile, place);
    else walker.form_input<false>(tile, place);
    __syncthreads();

    copier.fetch(p, span, band, tile + STAGES, shared);
    commit_copies();
    walker.filter_channels(tile, place, is_cut);
    await_copies<STAGES - 1>();
    __syncthreads();

    if (!place.warm_up && !STATES_ONLY) walker.write_output(out, place);
  }
  walker.finish();
}
