// A chunk of ROWS channels (or states) in shared memory, in the layout that it has in global memory.
//
// The whole block copies a tile; each thread then reads STEPS consecutive steps of one row. A time-contiguous row
// keeps its misalignment, so rows of any length are copied in whole aligned pieces.
#pragma once
#include "arrays.cuh"

// A warp's lanes are SLOTS runs of time by WARP_CHANNELS channels. Channels are the low bits, so that neighbours
// read the same B and C, which shared memory serves at twice the rate.
constexpr int CHUNK = SLOTS * STEPS;
constexpr int WARP_CHANNELS = WARP / SLOTS;
constexpr int CHANNELS = WARPS * WARP_CHANNELS;
constexpr int THREADS = WARPS * WARP;

DEVICE int own_slot() { return lane_id() / WARP_CHANNELS; }
DEVICE int own_row() { return threadIdx.x / WARP * WARP_CHANNELS + lane_id() % WARP_CHANNELS; }

using Run = float[STEPS];

// The part of a tile that exists: rows [0, rows), steps [low, high).
struct Extent {
  int rows, low, high;

  DEVICE void zero_outside(Run& values, int row, int slot) const {
    const int from = low - slot * STEPS, to = row < rows ? high - slot * STEPS : 0;
    if (from <= 0 && to >= STEPS) return;
#pragma unroll
    for (int i = 0; i < STEPS; ++i) values[i] = i >= from && i < to ? values[i] : 0.f;
  }
};

constexpr int piece_bytes(int line_bytes) { return line_bytes % VECTOR_BYTES ? VECTOR_BYTES / 2 : VECTOR_BYTES; }

// A `Place` tells where a tile lies in global memory: its `array`, `origin<T>()` at time zero, `chunk`, `extent()`
// and the tensor's `end<T>()`. It `is_plain` if the tile is complete and made of aligned pieces; then the extent is not
// even worked out.
template <class T, int ROWS, bool CHANNEL_LAST>
struct Tile {
  static constexpr int LINES = CHANNEL_LAST ? CHUNK : ROWS, LINE = CHANNEL_LAST ? ROWS : CHUNK;
  static constexpr int PIECE_BYTES = piece_bytes(LINE * sizeof(T));
  static constexpr int PIECE = PIECE_BYTES / sizeof(T), PIECES = LINE / PIECE;
  static_assert(LINE % PIECE == 0 && THREADS % PIECES == 0);
  static constexpr bool HELPS_ODD_WIDTHS = CHANNEL_LAST && sizeof(T) == 2;  // in fp32 that would spill
  using Piece = Vector<T, PIECE>;

  // A spare piece after each row holds its misalignment; after each slot, it spreads the slots over the banks.
  alignas(VECTOR_BYTES) T data[ROWS * CHUNK + (CHANNEL_LAST ? SLOTS : ROWS) * PIECE];

  template <class Place>
  DEVICE void fetch(const Place& place) {
    if (!CHANNEL_LAST && SLOTS < WARP && !place.is_plain && fetch_shifted(place)) return;  // the widest would spill
    for_each_piece(
        place, [](T* shared, T* global) { copy_async<PIECE_BYTES>(shared, global); },
        [&](T* shared, T* global, i64 stride, int from, int to) {
          // An aligned piece cannot start before the allocation, but it can end after it.
          if (stride == 1 && is_aligned(global, PIECE_BYTES) && global + PIECE <= place.template end<T>())
            return copy_async<PIECE_BYTES>(shared, global);
          if constexpr (CHANNEL_LAST && PIECE_BYTES == VECTOR_BYTES)
            if (stride == 1 && global + 2 * PIECE <= place.template end<T>()) {
              Piece piece;
              if (HELPS_ODD_WIDTHS) prefetch_line(global + (REVERSE ? -CHUNK : CHUNK) * place.array.stride[2]);
              load_shifted(piece.word, global);
              *reinterpret_cast<Piece*>(shared) = piece;
              return;
            }
#pragma unroll 1
          for (int i = from; i < to; ++i) shared[i] = global[i * stride];
        });
  }

  template <class Place>
  DEVICE void store(const Place& place) {
    constexpr bool HAS_REGISTERS = REVERSE || DELTA_LAST;
    if (HELPS_ODD_WIDTHS && HAS_REGISTERS && !place.is_plain && place.array.stride[2] % PIECE)
      return store_by_rows(place);
    const auto whole = [](T* shared, T* global) {
      *reinterpret_cast<Piece*>(global) = *reinterpret_cast<Piece*>(shared);
    };
    for_each_piece(place, whole, [&](T* shared, T* global, i64 stride, int from, int to) {
      if (to - from == PIECE && stride == 1 && is_aligned(global, PIECE_BYTES)) return whole(shared, global);
#pragma unroll
      for (int i = 0; i < PIECE; ++i, global += stride)
        if (i >= from && i < to) *global = shared[i];
    });
  }

  // What does not exist reads as zero.
  template <class Place>
  DEVICE void read(Run& values, const Place& place, int row = own_row(), int slot = own_slot()) {
    if (!CHANNEL_LAST && place.is_plain) return load_vector<STEPS>(values, run(row, slot));
    const T* first = run(row, slot) + shift(place, row);
#pragma unroll
    for (int i = 0; i < STEPS; ++i) values[i] = widen(first[CHANNEL_LAST ? i * ROWS : i]);
    if (!place.is_plain) place.extent().zero_outside(values, row, slot);
  }

  template <class Place>
  DEVICE void write(const Run& values, const Place& place) {
    if (!CHANNEL_LAST && place.is_plain) return store_vector<STEPS>(run(own_row(), own_slot()), values);
    T* first = run(own_row(), own_slot()) + shift(place, own_row());
#pragma unroll
    for (int i = 0; i < STEPS; ++i) first[CHANNEL_LAST ? i * ROWS : i] = narrow<T>(values[i]);
  }

 private:
  DEVICE T* line(u32 index) { return data + index * LINE + (CHANNEL_LAST ? index / STEPS : index) * PIECE; }
  DEVICE T* run(int row, int slot) { return CHANNEL_LAST ? line(slot * STEPS) + row : line(row) + slot * STEPS; }

  template <class Place>
  static DEVICE int shift(const Place& place, int row) {
    if (CHANNEL_LAST) return 0;
    const u32 origin = reinterpret_cast<i64>(place.template origin<T>());
    return (origin / u32(sizeof(T)) + row * u32(place.array.stride[1])) % PIECE;
  }

  // Copies a complete tile of misaligned rows without the checks of each piece, or returns false.
  template <class Place>
  DEVICE bool fetch_shifted(const Place& place) {
    const Extent extent = place.extent();
    const i64 across = place.array.stride[1];
    const T* origin = place.template origin<T>() + i64(place.chunk) * CHUNK;
    const bool has_room = origin + (extent.rows - 1) * across + CHUNK + PIECE <= place.template end<T>();
    if (place.array.stride[2] != 1 || extent.low > 0 || extent.high < CHUNK || !has_room) return false;
    const u32 thread = opaque(int(threadIdx.x));
    const auto copy = [&](int row, int first) {
      const i64 address = reinterpret_cast<i64>(origin + row * across + first);
      if (row < extent.rows)
        copy_async<PIECE_BYTES>(line(row) + first, reinterpret_cast<const T*>(address & -PIECE_BYTES));
    };
#pragma unroll
    for (int done = 0; done < ROWS; done += THREADS / PIECES) copy(done + thread / PIECES, thread % PIECES * PIECE);
    if (thread < ROWS) copy(thread, CHUNK);
    return true;
  }

  // With a lane for each row, a warp's narrow stores fill the sectors that they touch.
  template <class Place>
  DEVICE void store_by_rows(const Place& place) {
    constexpr int PASS = THREADS / ROWS;  // steps
    const Extent extent = place.extent();
    const int thread = opaque(int(threadIdx.x)), row = thread % ROWS;
    if (row >= extent.rows) return;
    int step = extent.low + thread / ROWS;
    T* global = place.template origin<T>() + place.array.offset(0, row, i64(place.chunk) * CHUNK + step);
#pragma unroll 2
    for (; step < extent.high; step += PASS, global += PASS * place.array.stride[2]) *global = line(step)[row];
  }

  // Calls `whole` on each piece of a plain tile, else `part` with the elements of a piece that exist.
  template <class Place, class Whole, class Part>
  DEVICE void for_each_piece(const Place& place, Whole whole, Part part) {
    const i64 across = place.array.stride[CHANNEL_LAST ? 2 : 1], along = place.array.stride[CHANNEL_LAST ? 1 : 2];
    if (place.is_plain) {
      constexpr int PASS = THREADS / PIECES;  // lines
      const u32 first_line = threadIdx.x / PIECES, first = threadIdx.x % PIECES * PIECE, time = place.chunk * CHUNK;
      T* global = place.template origin<T>() + (CHANNEL_LAST ? first : time + first);
#pragma unroll
      for (int done = 0; done < LINES; done += PASS) {
        const u32 index = first_line + done;
        if (done + PASS <= LINES || index < LINES)
          whole(line(index) + first, global + i64(CHANNEL_LAST ? time + index : index) * u32(across));
      }
      return;
    }
    constexpr u32 SPANNED = PIECES + !CHANNEL_LAST;
    const Extent extent = place.extent();
    const u32 first_line = CHANNEL_LAST ? extent.low : 0, end_line = CHANNEL_LAST ? extent.high : extent.rows;
    const int low = CHANNEL_LAST ? 0 : extent.low, high = CHANNEL_LAST ? extent.rows : extent.high;
    T* origin = place.template origin<T>() + i64(place.chunk) * CHUNK * place.array.stride[2];
#pragma unroll 1
    for (u32 piece = first_line * SPANNED + opaque(int(threadIdx.x)); piece < end_line * SPANNED; piece += THREADS) {
      const int index = piece / SPANNED, offset = piece % SPANNED * PIECE, first = offset - shift(place, index);
      const int from = max(low - first, 0), to = min(high - first, int(PIECE));
      if (from < to) part(line(index) + offset, origin + index * across + first * along, along, from, to);
    }
  }
};
