// Gated filters on channel-last input, and the whole Hyena block. A thread block walks a band of adjacent
// channels, a tile at a time, in three phases:
//
//   1. A thread takes two channels over a few steps: it applies the short filter to their three streams,
//      keeps the gate in registers and writes u, transposed, to shared memory.
//   2. A warp takes whole channels and filters them in place. So group sizes do not matter.
//   3. The thread of phase 1 applies its gate and stores.
//
// Later tiles arrive by asynchronous copy meanwhile. Misaligned input is fetched an element at a time.
#if MODAL
#include "modal.cuh"
#else
#include "fir.cuh"
#endif

constexpr int THREADS = WARPS * WARP;
constexpr int BAND = WARPS * WARP_CHANNELS;
constexpr int PAIRS = BAND / 2;
constexpr int RUN = TILE * PAIRS / THREADS;  // steps a thread takes
constexpr int HALO = SHORT_TAPS ? SHORT_TAPS - 1 : 0;
constexpr int ROWS = HALO + TILE;
constexpr int STREAMS = 3;
constexpr int GATE_SLOT = FLIPPED ? 1 : 0, KEY_SLOT = 1 - GATE_SLOT, VALUE_SLOT = 2;
constexpr int VECTOR = VECTOR_BYTES / sizeof(T);
constexpr int ROW_VECTORS = STREAMS * BAND / VECTOR;
constexpr int COPY_ROWS = THREADS * 3 / 4 / ROW_VECTORS;  // rows that the block copies at once
static_assert(HALO <= RUN && COPY_ROWS % RUN == 0 && BAND % VECTOR == 0, "unsupported band");

using Exchanged = Choose<SAME<T, bf16>, bf16, f32>::Type;

// A spare row after each run, and 16 spare bytes after each channel, spread a warp over all banks.
DEVICE constexpr int padded_row(int row) { return row + row / RUN; }

struct Shared {
  alignas(128) T staged[STAGES][ROWS + ROWS / RUN][STREAMS * BAND];
  alignas(VECTOR_BYTES) Exchanged exchange[2][PAIRS][TILE + VECTOR_BYTES / sizeof(Exchanged)];
  Filter::Scratch scratch[BAND];
};

// A staged row holds TRIPLES (x2, x1, v of a channel together), or the band of each stream in turn.
DEVICE int slot_at(int position) { return TRIPLES ? position % STREAMS : position / BAND; }
DEVICE int channel_at(int position) { return TRIPLES ? position / STREAMS : position % BAND; }

// Copies the same 16 bytes of every COPY_ROWS-th row.
struct Copier {
  const T* origin;
  i64 stride;
  int bytes;  // negative: not one aligned run in global memory

  static DEVICE int position() { return threadIdx.x % ROW_VECTORS * VECTOR; }
  static DEVICE int first_row() { return threadIdx.x / ROW_VECTORS; }

  DEVICE Copier(const Params& p, const Span& span, i64 band) {
    const int slot = slot_at(position());
    const i64 channel = band + channel_at(position());
    const Array& array = p.stream(slot);
    stride = array.stride[2];
    origin = array.at<T>(span.batch, p.column(slot, channel), span.offset + span.first - HALO + first_row());
    const i64 left = TRIPLES ? STREAMS * (p.channels - band) - position() : p.channels - channel;
    const bool adjacent = TRIPLES || SHORT_TAPS == 0 || (!p.interleaved && p.head_size % VECTOR == 0);
    const bool vectorises = adjacent && array.stride[1] == 1 && stride % VECTOR == 0 && is_aligned(origin, VECTOR_BYTES);
    bytes = vectorises ? int(clamp(left, 0, VECTOR) * sizeof(T)) : -1;
  }

  DEVICE void fetch(const Params& p, const Span& span, i64 band, int tile, Shared& shared) const {
    if (tile >= span.tiles || first_row() >= COPY_ROWS || (!GATED && slot_at(position()) != KEY_SLOT)) return;
    const Place place = span.place(tile);
    T* target = shared.staged[u32(tile) % STAGES][padded_row(first_row())] + position();
    constexpr int TARGET_STEP = padded_row(COPY_ROWS) * STREAMS * BAND;

    if (bytes >= 0) {
      const T* source = origin + i64(tile) * TILE * stride;
      const bool inside = place.start >= HALO && place.remaining >= TILE;
      if (inside) {
#pragma unroll
        for (int row = 0; row < ROWS; row += COPY_ROWS, source += COPY_ROWS * stride, target += TARGET_STEP)
          if (row + COPY_ROWS <= ROWS || row + first_row() < ROWS) copy_async(target, source, bytes);
      } else {
#pragma unroll 1
        for (int row = opaque(first_row()); row < ROWS; row += COPY_ROWS, source += COPY_ROWS * stride, target += TARGET_STEP)
          copy_async(target, source, place.holds(row - HALO) ? bytes : 0);
      }
      return;
    }
    const int first = opaque(position());
#pragma unroll 1
    for (int i = 0; i < VECTOR; ++i) {
      const int slot = slot_at(first + i);
      const i64 channel = band + channel_at(first + i);
      const T* source = p.stream(slot).at<T>(span.batch, p.column(slot, channel), span.offset + span.time(tile) - HALO);
      T* element = target + i;
#pragma unroll 4
      for (int row = opaque(first_row()); row < ROWS; row += COPY_ROWS, element += TARGET_STEP)
        *element = channel < p.channels && place.holds(row - HALO) ? source[row * stride] : T{};
    }
  }
};

// The short filter of a thread's two channels. Values are indexed as they lie in a staged row.
struct ShortFilter {
  static constexpr int VALUES = 2 * STREAMS;
  float weight[VALUES][HALO + 1], bias[VALUES];

  static DEVICE constexpr int index(int slot, int member) { return TRIPLES ? member * STREAMS + slot : slot * 2 + member; }

  DEVICE ShortFilter(const Params& p, i64 channel) {
    if (SHORT_TAPS == 0) return;
#pragma unroll
    for (int i = 0; i < VALUES; ++i) {
      const int slot = i / 2, member = i % 2;
      const i64 column = p.column(slot, clamp(channel + member, 0, p.channels - 1));
      if (SHORT_BIAS) bias[index(slot, member)] = p.short_bias.load(column);
#pragma unroll
      for (int tap = 0; tap <= HALO; ++tap) weight[index(slot, member)][tap] = p.short_weight.load(column, tap);
    }
  }

  DEVICE float apply(const float (*window)[VALUES], int slot, int member) const {
    const int i = index(slot, member);
    if (SHORT_TAPS == 0) return window[0][i];
    float sum = SHORT_BIAS ? bias[i] + weight[i][0] * window[0][i] : weight[i][0] * window[0][i];
#pragma unroll
    for (int tap = 1; tap <= HALO; ++tap) sum += weight[i][tap] * window[tap][i];
    return sum;
  }
};

// Calls `visit(column, position, slot of the history)` for every value of the band's short-filter state.
template <class Visit>
DEVICE void for_short_state(const Params& p, i64 band, Visit visit) {
  if constexpr (HALO > 0) {
    for (int i = opaque(int(threadIdx.x)); i < STREAMS * BAND * HALO; i += THREADS) {
      const int position = i / HALO;
      const i64 channel = band + channel_at(position);
      if (channel < p.channels) visit(p.column(slot_at(position), channel), position, i % HALO);
    }
  }
}

DEVICE void write_short_state(const Params& p, const Span& span, i64 band) {
  for_short_state(p, band, [&](i64 column, int, int slot) {
    const i64 time = span.length - HALO + slot;
    float value = 0.f;
    if (time < 0) value = p.short_in.load_or(0.f, span.sequence, column, time + HALO);
    else if (!MASKS_INPUT || p.is_token(span.batch, span.offset + time)) value = p.x1.load(span.batch, column, span.offset + time);
    p.short_out.store(value, span.sequence, column, slot);
  });
}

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

  const int pair = threadIdx.x % PAIRS, run = threadIdx.x / PAIRS;
  // The warp's first channel in the band. After a shuffle the compiler knows that it is the same in all lanes.
  const int own = __shfl_sync(ALL_LANES, int(threadIdx.x) / WARP * WARP_CHANNELS, 0);
  const int band_channels = clamp(p.channels - band, 0, BAND);
  const ShortFilter short_filter(p, band + 2 * pair);
  Filter filter[WARP_CHANNELS];
#pragma unroll
  for (int i = 0; i < WARP_CHANNELS; ++i)
    filter[i].prepare(p, span, clamp(band + own + i, 0, p.channels - 1), shared.scratch[own + i]);
#if PAIRED
  filter[1].share(filter[0]);
#endif

  const int members = min(max(band_channels - 2 * pair, 0), 2);
  T* out = p.y.at<T>(span.batch, band + 2 * pair, span.offset + span.first + run * RUN);
  const bool stores_pairs = p.channels % 2 == 0;

  await_copies<STAGES - 1>();
  __syncthreads();

#pragma unroll 1
  for (int tile = 0; tile < span.tiles; ++tile, out += TILE * p.channels) {
    const Place place = span.place(tile);
    auto& staged = shared.staged[u32(tile) % STAGES];
    if (HALO > 0 && place.start == 0 && p.short_in) {
      for_short_state(p, band, [&](i64 column, int position, int slot) {
        staged[slot][position] = narrow<T>(p.short_in.load(span.sequence, column, slot));
      });
      __syncthreads();
    }

    u32 padding = 0;  // a bit for each of the thread's rows
    if (MASKED) {
#pragma unroll
      for (int row = 0; row < HALO + RUN; ++row) {
        const int step = run * RUN + row - HALO;
        padding |= u32(place.holds(step) && !p.is_token(span.batch, span.offset + span.time(tile) + step)) << row;
      }
    }

    float window[HALO + RUN][ShortFilter::VALUES], gate[2][RUN], values[2][RUN];
#pragma unroll
    for (int row = 0; row < HALO + RUN; ++row) {
      const T* source = staged[run * (RUN + 1) + padded_row(row)];
#pragma unroll
      for (int i = 0; i < STREAMS; ++i)
        load_vector<2>(window[row] + 2 * i, source + (TRIPLES ? (STREAMS * pair + i) * 2 : i * BAND + 2 * pair));
#pragma unroll
      for (int i = 0; i < ShortFilter::VALUES; ++i)
        if (MASKS_INPUT && padding >> row & 1) window[row][i] = 0.f;
    }
#pragma unroll
    for (int member = 0; member < 2; ++member) {
#pragma unroll
      for (int step = 0; step < RUN; ++step) {
        float u = short_filter.apply(window + step, KEY_SLOT, member);
        if (GATED) u *= short_filter.apply(window + step, VALUE_SLOT, member);
        gate[member][step] = GATED ? short_filter.apply(window + step, GATE_SLOT, member) : 1.f;
        // Only a bias makes the short filter's output non-zero before the sequence.
        const bool dropped = padding >> (HALO + step) & 1 || (SHORT_BIAS && place.start < 0);
        values[member][step] = dropped ? 0.f : u;
      }
      store_vector<RUN>(shared.exchange[member][pair] + swizzle<Exchanged>(run * RUN), values[member]);
    }
    __syncthreads();

    copier.fetch(p, span, band, tile + STAGES, shared);
    commit_copies();
#pragma unroll
    for (int i = 0; i < WARP_CHANNELS; ++i) {
      if (own + i >= band_channels) break;
      Exchanged* row = shared.exchange[(own + i) % 2][(own + i) / 2];
      float u[HELD], y[HELD];
      load_held(u, row);
      filter[i].apply(p, span, band + own + i, shared.scratch[own + i], place, u, y);
      store_held(row, y);
    }
    await_copies<STAGES - 1>();
    __syncthreads();
    if (place.warm_up || p.summarise || members == 0) continue;

#pragma unroll
    for (int member = 0; member < 2; ++member) {
      load_vector<RUN>(values[member], shared.exchange[member][pair] + swizzle<Exchanged>(run * RUN));
#pragma unroll
      for (int step = 0; step < RUN; ++step)
        values[member][step] = padding >> (HALO + step) & 1 ? 0.f : values[member][step] * gate[member][step];
    }
    T* target = out;
    if (stores_pairs && place.remaining >= TILE) {
#pragma unroll
      for (int step = 0; step < RUN; ++step, target += p.channels) {
        const float both[2] = {values[0][step], values[1][step]};
        store_vector<2>(target, both);
      }
    } else {
      const int steps = opaque(place.remaining - run * RUN);
#pragma unroll
      for (int step = 0; step < RUN; ++step, target += p.channels) {
        if (step >= steps) break;
        target[0] = narrow<T>(values[0][step]);
        if (members == 2) target[1] = narrow<T>(values[1][step]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < WARP_CHANNELS; ++i)
    if (own + i < band_channels) filter[i].finish(p, span, band + own + i, shared.scratch[own + i]);
}
