// Gated filters on time-contiguous input. A block of one warp walks one segment of one channel, a tile at
// a time, through a ring of asynchronous copies.
//
// A convolution does not care where its tiles begin. They are laid from the cache line in which the row
// starts, so rows of odd length keep their 16-byte accesses. A tensor that is aligned differently from x1,
// or strided, is moved an element at a time.
#if MODAL
#include "modal.cuh"
#else
#include "fir.cuh"
#endif

constexpr int LINE_BYTES = 128;
constexpr int VECTOR = VECTOR_BYTES / sizeof(T);
constexpr int RING = STAGES * BURST;

struct alignas(LINE_BYTES) Staged {
  T x1[TILE], v[TILE], gate[TILE];
};

struct Shared {
  Staged ring[RING];
  Filter::Scratch scratch;
};

// One channel of one tensor, from the span's first tile on. ALIGNED promises that it vectorises.
struct Row {
  T* origin;
  bool vectorises;

  DEVICE Row(const Array& array, const Span& span, i64 channel)
      : origin(array.at<T>(span.batch, channel, span.offset + span.first)),
        vectorises(!array || (array.stride[2] == 1 && is_aligned(origin, VECTOR_BYTES))) {}

  // A whole vector could reach past the end of the allocation.
  static DEVICE void fetch_last(const T* source, int count, T* target) {
    T values[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) values[i] = i < count ? source[i] : T{};
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) target[i] = values[i];
  }

  // Steps past the end become zero. Steps just before the start may hold a neighbour's values.
  template <bool ALIGNED>
  DEVICE void fetch(const Array& array, int tile, Place place, T* staged) const {
    if (ALIGNED || vectorises) {
#pragma unroll
      for (int base = 0; base < TILE; base += WARP * VECTOR) {
        const int step = base + lane_id() * VECTOR;
        const T* source = origin + i64(tile) * TILE + step;
        const int left = place.remaining - step;
        if (!ALIGNED && left > 0 && left < VECTOR) fetch_last(source, left, staged + swizzle<T>(step));
        else copy_async(staged + swizzle<T>(step), source, ALIGNED || (left > 0 && place.start + step > -VECTOR));
      }
      return;
    }
    const int lane = opaque(lane_id());
    const T* source = origin + (i64(tile) * TILE + lane) * array.stride[2];
    T values[TILE / WARP];
#pragma unroll
    for (int i = 0; i < TILE / WARP; ++i, source += WARP * array.stride[2])
      values[i] = place.holds(i * WARP + lane) ? *source : T{};
#pragma unroll
    for (int i = 0; i < TILE / WARP; ++i) staged[swizzle<T>(i * WARP + lane)] = values[i];
  }

  template <bool ALIGNED>
  DEVICE void write(int tile, Place place, const T* staged) const {
    T* target = origin + i64(tile) * TILE;
    if (ALIGNED || (vectorises && place.is_inside())) {
      using Bytes = Vector<T, VECTOR>;
#pragma unroll
      for (int base = 0; base < TILE; base += WARP * VECTOR) {
        const int step = base + lane_id() * VECTOR;
        *reinterpret_cast<Bytes*>(target + step) = *reinterpret_cast<const Bytes*>(staged + swizzle<T>(step));
      }
      return;
    }
    const int lane = opaque(lane_id());
#pragma unroll
    for (int base = 0; base < TILE; base += WARP) {
      const T value = staged[swizzle<T>(base + lane)];
      if (place.holds(base + lane)) target[base + lane] = value;
    }
  }
};

// Most tiles are PLAIN: aligned, unmasked and far from both ends. Their code is compiled without the checks.
struct Walker {
  const Params& p;
  const Span& span;
  const i64 channel;
  Shared& shared;
  const Row x1{p.x1, span, channel}, v{p.v, span, channel}, x2{p.x2, span, channel}, out{p.y, span, channel};
  const int first_plain = span.first_far();
  const u32 plain_tiles =
      x1.vectorises && v.vectorises && x2.vectorises && out.vectorises && !p.mask ? span.far_tiles() : 0;
  Filter filter;

  DEVICE bool is_plain(int tile) const { return u32(tile - first_plain) < plain_tiles; }

  template <bool PLAIN>
  DEVICE void fetch(int tile) const {
    const Place place = PLAIN ? Place::far() : span.place(tile);
    Staged& staged = shared.ring[u32(tile) % RING];
    x1.fetch<PLAIN>(p.x1, tile, place, staged.x1);
    if (GATED) v.fetch<PLAIN>(p.v, tile, place, staged.v);
    if (GATED && !place.warm_up && !p.summarise) x2.fetch<PLAIN>(p.x2, tile, place, staged.gate);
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
    float u[HELD], factor[HELD], y[HELD];
    load_held(u, staged.x1);
    if (GATED) {
      load_held(factor, staged.v);
#pragma unroll
      for (int i = 0; i < HELD; ++i) u[i] *= factor[i];
    }

    u32 dropped = 0;  // a bit for each held step that is padding or lies outside the sequence
    if (!PLAIN && (place.start < 0 || p.mask)) {
      const int first = opaque(held_step(0));
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const int step = first + held_offset(i);
        const bool counts = place.holds(step) && p.is_token(span.batch, span.offset + span.time(tile) + step);
        dropped |= u32(!counts) << i;
        u[i] = counts ? u[i] : 0.f;
      }
    }

    filter.apply(0, p, span, channel, shared.scratch, place, u, y);
    if (place.warm_up || p.summarise) return;

    if (GATED) load_held(factor, staged.gate);
#pragma unroll
    for (int i = 0; i < HELD; ++i) y[i] = dropped >> i & 1 ? 0.f : GATED ? y[i] * factor[i] : y[i];
    store_held(staged.gate, y);
    __syncwarp();
    out.write<PLAIN>(tile, place, staged.gate);
  }
};

KERNEL(WARP, RESIDENT_BLOCKS, Params) {
  const u32 row = blockIdx.x / u32(p.segments);
  const i64 channel = row % u32(p.channels);
  Span span(p, row / u32(p.channels), blockIdx.x % u32(p.segments));
  const i64 address = reinterpret_cast<i64>(p.x1.at<T>(span.batch, channel, span.offset));
  if (!span.lay_tiles(p, address % LINE_BYTES / sizeof(T), Filter::HAS_HISTORY)) return;

  Walker walker{p, span, channel, shared_memory<Shared>()};
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) walker.fetch_burst(stage * BURST);
  walker.filter.prepare(0, p, span, channel, walker.shared.scratch);

#pragma unroll 1
  for (int tile = 0; tile < span.tiles; ++tile) {
    if (u32(tile) % BURST == 0) {
      __syncwarp();
      walker.fetch_burst(tile + (STAGES - 1) * BURST);
      await_copies<STAGES - 1>();
    }
    __syncwarp();
    if (walker.is_plain(tile)) walker.process<true>(tile);
    else walker.process<false>(tile);
  }
  walker.filter.finish(p, span, channel, walker.shared.scratch);
}
