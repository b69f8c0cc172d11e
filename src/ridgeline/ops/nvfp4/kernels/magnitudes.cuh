// The largest magnitude among values, found on their bits, where NaN counts as the largest of all.
#pragma once
#include "arrays.cuh"

constexpr u32 INFINITE_BITS = 0x7f800000u;

// Returns the bits of an f32.
template <class T, int N>
DEVICE u32 largest_magnitude(const Vector<T, N>& values) {
  constexpr bool WIDE = SAME<T, f32>;
  constexpr u32 MAGNITUDES = WIDE ? 0x7fffffffu : 0x7fff7fffu;
  u32 largest = values.word[0] & MAGNITUDES;
#pragma unroll
  for (int i = 1; i < sizeof(values) / sizeof(u32); ++i)
    largest = WIDE ? max(largest, values.word[i] & MAGNITUDES) : __vmaxu2(largest, values.word[i] & MAGNITUDES);
  if constexpr (WIDE) return largest;
  else return __float_as_uint(widen(T{static_cast<u16>(max(largest >> 16, largest & 0xffff))}));
}

// The largest `value` of a block's threads, in all of them.
template <int WARP_COUNT>
DEVICE u32 largest_in_block(u32 value) {
  auto& of_warps = shared_memory<u32[WARP_COUNT]>();
  value = __reduce_max_sync(ALL_LANES, value);
  if (lane_id() == 0) of_warps[threadIdx.x / WARP] = value;
  __syncthreads();
  return __reduce_max_sync(ALL_LANES, of_warps[lane_id() % WARP_COUNT]);
}
