// A chunk of ROWS channels (or states) in shared memory, in the layout that it has in global memory.
//
// The whole block copies a tile; each thread then reads STEPS consecutive steps of one row. A time-contiguous row
// keeps its misalignment, so rows of any length are copied in whole aligned fragments.
#pragma once
#include "arrays.cuh"

// A warp's lanes are LANES_PER_CHANNEL runs of time by WARP_CHANNELS channels. Channels are the low bits, so that
// neighbours read the same B and C, which shared memory serves at twice the rate.
constexpr int CHUNK = LANES_PER_CHANNEL * STEPS;
constexpr int WARP_CHANNELS = WARP / LANES_PER_CHANNEL;
constexpr int CHANNELS = WARPS * WARP_CHANNELS;
constexpr int THREADS = WARPS * WARP;

DEVICE int own_time_lane() { return lane_id() / WARP_CHANNELS; }
DEVICE int own_row() { return threadIdx.x / WARP * WARP_CHANNELS + lane_id() % WARP_CHANNELS; }

using Run = float[STEPS];

// The part of a tile that exists: rows [0, rows), steps [low, high).
struct TileBounds {
  int rows, low, high;

  DEVICE void zero_outside(Run& values, int row, int time_lane) const {
    const int from = low - time_lane * STEPS, to = row < rows ? high - time_lane * STEPS : 0;
    if (from <= 0 && to >= STEPS) return;
#pragma unroll
    for (int i = 0; i < STEPS; ++i) values[i] = i >= from && i < to ? values[i] : 0.f;
  }
};

constexpr int fragment_bytes(int row_bytes) { return row_bytes % VECTOR_BYTES ? VECTOR_BYTES / 2 : VECTOR_BYTES; }

// A `TileView` tells where a tile lies in global memory: its `array`, `origin<T>()` at time zero, `chunk`, `bounds()`
// and the tensor's `end<T>()`. It `is_plain` if the tile is complete and made of aligned fragments; then the extent is
// not even worked out.
template <class T, int ROWS, bool CHANNEL_LAST>
struct Tile {
  static constexpr int MATRIX_ROWS = CHANNEL_LAST ? CHUNK : ROWS, ROW_LENGTH = CHANNEL_LAST ? ROWS : CHUNK;
  static constexpr int FRAGMENT_BYTES = fragment_bytes(ROW_LENGTH * sizeof(T));
  static constexpr int FRAGMENT = FRAGMENT_BYTES / sizeof(T), FRAGMENTS = ROW_LENGTH / FRAGMENT;
  static_assert(ROW_LENGTH % FRAGMENT == 0 && THREADS % FRAGMENTS == 0);
  static constexpr bool HELPS_ODD_WIDTHS = CHANNEL_LAST && sizeof(T) == 2;  // in fp32 that would spill
  using Fragment = Vector<T, FRAGMENT>;

  // A spare fragment after each row holds its misalignment; after each run, it spreads the runs over the banks.
  alignas(VECTOR_BYTES) T data[ROWS * CHUNK + (CHANNEL_LAST ? LANES_PER_CHANNEL : ROWS) * FRAGMENT];

  template <class TileView>
  DEVICE void fetch(const TileView& view) {
    if (!CHANNEL_LAST && LANES_PER_CHANNEL < WARP && !view.is_plain && fetch_shifted(view))
      return;  // the widest would spill
    for_each_fragment(
        view, [](T* shared, T* global) { cp_async<FRAGMENT_BYTES>(shared, global); },
        [&](T* shared, T* global, i64 stride, int from, int to) {
          // An aligned fragment cannot start before the allocation, but it can end after it.
          if (stride == 1 && is_aligned(global, FRAGMENT_BYTES) && global + FRAGMENT <= view.template end<T>())
            return cp_async<FRAGMENT_BYTES>(shared, global);
          if constexpr (CHANNEL_LAST && FRAGMENT_BYTES == VECTOR_BYTES)
            if (stride == 1 && global + 2 * FRAGMENT <= view.template end<T>()) {
              Fragment fragment;
              if (HELPS_ODD_WIDTHS) prefetch_l2(global + (REVERSE ? -CHUNK : CHUNK) * view.array.stride[2]);
              load_shifted(fragment.word, global);
              *reinterpret_cast<Fragment*>(shared) = fragment;
              return;
            }
#pragma unroll 1
          for (int i = from; i < to; ++i) shared[i] = global[i * stride];
        });
  }

  // Starts to bring a plain tile into L2.
  template <class TileView>
  DEVICE void prefetch(const TileView& view) const {
    const int row = CHANNEL_LAST ? 0 : own_row(), step = CHANNEL_LAST ? threadIdx.x % CHUNK : own_time_lane() * STEPS;
    if (view.is_plain) prefetch_l2(view.template origin<T>() + view.array.offset(0, row, view.chunk * CHUNK + step));
  }

  template <class TileView>
  DEVICE void store(const TileView& view) {
    constexpr bool HAS_REGISTERS = REVERSE || DELTA_LAST;
    if (HELPS_ODD_WIDTHS && HAS_REGISTERS && !view.is_plain && view.array.stride[2] % FRAGMENT)
      return store_by_rows(view);
    const auto whole = [](T* shared, T* global) {
      *reinterpret_cast<Fragment*>(global) = *reinterpret_cast<Fragment*>(shared);
    };
    for_each_fragment(view, whole, [&](T* shared, T* global, i64 stride, int from, int to) {
      if (to - from == FRAGMENT && stride == 1 && is_aligned(global, FRAGMENT_BYTES)) return whole(shared, global);
#pragma unroll
      for (int i = 0; i < FRAGMENT; ++i, global += stride)
        if (i >= from && i < to) *global = shared[i];
    });
  }

  // What does not exist reads as zero.
  template <class TileView>
  DEVICE void read(Run& values, const TileView& view, int row = own_row(), int time_lane = own_time_lane()) {
    if (!CHANNEL_LAST && view.is_plain) return load_vector<STEPS>(values, run(row, time_lane));
    const T* first = run(row, time_lane) + shift(view, row);
#pragma unroll
    for (int i = 0; i < STEPS; ++i) values[i] = widen(first[CHANNEL_LAST ? i * ROWS : i]);
    if (!view.is_plain) view.bounds().zero_outside(values, row, time_lane);
  }

  template <class TileView>
  DEVICE void write(const Run& values, const TileView& view) {
    if (!CHANNEL_LAST && view.is_plain) return store_vector<STEPS>(run(own_row(), own_time_lane()), values);
    T* first = run(own_row(), own_time_lane()) + shift(view, own_row());
#pragma unroll
    for (int i = 0; i < STEPS; ++i) first[CHANNEL_LAST ? i * ROWS : i] = narrow<T>(values[i]);
  }

 private:
  DEVICE T* matrix_row(u32 index) {
    return data + index * ROW_LENGTH + (CHANNEL_LAST ? index / STEPS : index) * FRAGMENT;
  }
  DEVICE T* run(int row, int time_lane) {
    return CHANNEL_LAST ? matrix_row(time_lane * STEPS) + row : matrix_row(row) + time_lane * STEPS;
  }

  template <class TileView>
  static DEVICE int shift(const TileView& view, int row) {
    if (CHANNEL_LAST) return 0;
    const u32 origin = reinterpret_cast<i64>(view.template origin<T>());
    return (origin / u32(sizeof(T)) + row * u32(view.array.stride[1])) % FRAGMENT;
  }

  // Copies a complete tile of misaligned rows without the checks of each fragment, or returns false.
  template <class TileView>
  DEVICE bool fetch_shifted(const TileView& view) {
    const TileBounds bounds = view.bounds();
    const i64 across = view.array.stride[1];
    const T* origin = view.template origin<T>() + i64(view.chunk) * CHUNK;
    const bool has_room = origin + (bounds.rows - 1) * across + CHUNK + FRAGMENT <= view.template end<T>();
    if (view.array.stride[2] != 1 || bounds.low > 0 || bounds.high < CHUNK || !has_room) return false;
    const u32 thread = optimization_barrier(int(threadIdx.x));
    const auto copy = [&](int row, int first) {
      const i64 address = reinterpret_cast<i64>(origin + row * across + first);
      if (row < bounds.rows)
        cp_async<FRAGMENT_BYTES>(matrix_row(row) + first, reinterpret_cast<const T*>(address & -FRAGMENT_BYTES));
    };
#pragma unroll
    for (int done = 0; done < ROWS; done += THREADS / FRAGMENTS)
      copy(done + thread / FRAGMENTS, thread % FRAGMENTS * FRAGMENT);
    if (thread < ROWS) copy(thread, CHUNK);
    return true;
  }

  // With a lane for each row, a warp's narrow stores fill the sectors that they touch.
  template <class TileView>
  DEVICE void store_by_rows(const TileView& view) {
    constexpr int PASS = THREADS / ROWS;  // steps
    const TileBounds bounds = view.bounds();
    const int thread = optimization_barrier(int(threadIdx.x)), row = thread % ROWS;
    if (row >= bounds.rows) return;
    int step = bounds.low + thread / ROWS;
    T* global = view.template origin<T>() + view.array.offset(0, row, i64(view.chunk) * CHUNK + step);
#pragma unroll 2
    for (; step < bounds.high; step += PASS, global += PASS * view.array.stride[2]) *global = matrix_row(step)[row];
  }

  // Calls `whole` on each fragment of a plain tile, else `partly` with the elements of a fragment that exist.
  template <class TileView, class Whole, class Part>
  DEVICE void for_each_fragment(const TileView& view, Whole whole, Part partly) {
    const i64 across = view.array.stride[CHANNEL_LAST ? 2 : 1], along = view.array.stride[CHANNEL_LAST ? 1 : 2];
    if (view.is_plain) {
      constexpr int PASS = THREADS / FRAGMENTS;                   // matrix rows
      const u32 thread = optimization_barrier(int(threadIdx.x));  // or each address would hold a register
      const u32 first_row = thread / FRAGMENTS, first = thread % FRAGMENTS * FRAGMENT, time = view.chunk * CHUNK;
      T* global = view.template origin<T>() + (CHANNEL_LAST ? first : time + first);
#pragma unroll
      for (int done = 0; done < MATRIX_ROWS; done += PASS) {
        const u32 index = first_row + done;
        if (done + PASS <= MATRIX_ROWS || index < MATRIX_ROWS)
          whole(matrix_row(index) + first, global + i64(CHANNEL_LAST ? time + index : index) * u32(across));
      }
      return;
    }
    constexpr u32 SPANNED = CHANNEL_LAST ? FRAGMENTS : FRAGMENTS + 1;
    const TileBounds bounds = view.bounds();
    const u32 first_row = CHANNEL_LAST ? bounds.low : 0, end_row = CHANNEL_LAST ? bounds.high : bounds.rows;
    const int low = CHANNEL_LAST ? 0 : bounds.low, high = CHANNEL_LAST ? bounds.rows : bounds.high;
    T* origin = view.template origin<T>() + i64(view.chunk) * CHUNK * view.array.stride[2];
#pragma unroll 1
    for (u32 fragment = first_row * SPANNED + optimization_barrier(int(threadIdx.x)); fragment < end_row * SPANNED;
         fragment += THREADS) {
      const int index = fragment / SPANNED, offset = fragment % SPANNED * FRAGMENT, first = offset - shift(view, index);
      const int from = max(low - first, 0), to = min(high - first, int(FRAGMENT));
      if (from < to) partly(matrix_row(index) + offset, origin + index * across + first * along, along, from, to);
    }
  }
};
