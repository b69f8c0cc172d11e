// Moves tiles of time-contiguous tensors between global and shared memory, a warp at a time.
//
// A convolution does not care where its tiles begin. They are laid from the cache line in which the row
// starts, so rows of odd length keep their 16-byte accesses. A tensor that is aligned differently from x1,
// or strided, is moved an element at a time.
#pragma once
#include "tile.cuh"

// Returns how many steps before a sequence its first tile begins.
DEVICE int lead_of(const Params& p, i64 batch, i64 channel, i64 offset) {
  return reinterpret_cast<i64>(p.x1.at<T>(batch, channel, offset)) % CACHE_LINE_BYTES / sizeof(T);
}

// One channel of one tensor, from the start of a tile on. ALIGNED promises that it vectorises.
struct Row {
  T* origin;
  bool vectorises;

  DEVICE Row(const Array& array, T* row, i64 time)
      : origin(row + time * array.stride[2]),
        vectorises(!array || (array.stride[2] == 1 && is_aligned(origin, VECTOR_BYTES))) {}

  // For where a whole vector may not run on.
  static DEVICE void fetch_last(const T* source, int count, T* target) {
    T values[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) values[i] = i < count ? source[i] : T{};
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) target[i] = values[i];
  }

  // Steps outside the sequence are zero, but those next to it may hold a neighbour's values. With `runs_on` the
  // tensor has a vector's worth of values after the sequence.
  template <bool ALIGNED>
  DEVICE void fetch(const Array& array, int tile, TileBounds bounds, bool runs_on, T* staged) const {
    if (ALIGNED || vectorises) {
#pragma unroll
      for (int base = 0; base < TILE; base += WARP * VECTOR) {
        const int step = base + lane_id() * VECTOR;
        const T* source = origin + i64(tile) * TILE + step;
        const int left = bounds.remaining - step;
        if (!ALIGNED && !runs_on && left > 0 && left < VECTOR) fetch_last(source, left, staged + swizzle<T>(step));
        else cp_async(staged + swizzle<T>(step), source, ALIGNED || (left > 0 && bounds.start + step > -VECTOR));
      }
      return;
    }
    const int lane = optimization_barrier(lane_id());
    const T* source = origin + (i64(tile) * TILE + lane) * array.stride[2];
    T values[TILE / WARP];
#pragma unroll
    for (int i = 0; i < TILE / WARP; ++i, source += WARP * array.stride[2])
      values[i] = bounds.holds(i * WARP + lane) ? *source : T{};
#pragma unroll
    for (int i = 0; i < TILE / WARP; ++i) staged[swizzle<T>(i * WARP + lane)] = values[i];
  }

  template <bool ALIGNED>
  DEVICE void write(const Array& array, int tile, TileBounds bounds, const T* staged) const {
    T* target = origin + i64(tile) * TILE * (ALIGNED || vectorises ? 1 : array.stride[2]);
    if (ALIGNED || vectorises) {
      using Bytes = Vector<T, VECTOR>;
#pragma unroll
      for (int base = 0; base < TILE; base += WARP * VECTOR) {
        const int step = base + lane_id() * VECTOR;
        if (ALIGNED || (bounds.holds(step) && bounds.holds(step + VECTOR - 1)))
          *reinterpret_cast<Bytes*>(target + step) = *reinterpret_cast<const Bytes*>(staged + swizzle<T>(step));
      }
      if (ALIGNED) return;
      // The vectors that the sequence's two ends cut, a lane for each element.
      const int lane = optimization_barrier(lane_id()), end = lane < VECTOR ? -bounds.start : bounds.remaining;
      const int step = (end & -VECTOR) + lane % VECTOR;
      if (lane < 2 * VECTOR && end % VECTOR && step >= 0 && step < TILE && bounds.holds(step))
        target[step] = staged[swizzle<T>(step)];
      return;
    }
    const int lane = optimization_barrier(lane_id());
#pragma unroll
    for (int base = 0; base < TILE; base += WARP) {
      const T value = staged[swizzle<T>(base + lane)];
      if (bounds.holds(base + lane)) target[(base + lane) * array.stride[2]] = value;
    }
  }
};
