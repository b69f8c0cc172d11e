// Steps of a Hadamard transform on values in registers. Each mixes some bits of the values' index, in any order.
#pragma once
#include "arrays.cuh"

// Mixes the BITS of the index within a thread.
template <u32 BITS, int N>
DEVICE void mix_registers(float (&values)[N]) {
  if constexpr (BITS != 0) {
    constexpr int STEP = BITS & ~(BITS - 1);
#pragma unroll
    for (int pair = 0; pair < N / 2; ++pair) {
      const int i = pair + pair / STEP * STEP;
      const float low = values[i], high = values[i + STEP];
      values[i] = low + high, values[i + STEP] = low - high;
    }
    mix_registers<BITS - STEP>(values);
  }
}

// Mixes the BITS of the lane's number.
template <u32 BITS, int N>
DEVICE void mix_lanes(float (&values)[N]) {
  if constexpr (BITS != 0) {
    constexpr int STEP = BITS & ~(BITS - 1);
    const float sign = threadIdx.x & STEP ? -1 : 1;
#pragma unroll
    for (float& value : values) value = fmaf(value, sign, __shfl_xor_sync(ALL_LANES, value, STEP));
    mix_lanes<BITS - STEP>(values);
  }
}

// Widens eight 16-bit values, scales them by a power of two and mixes four bits, in two MMAs instead of
// 48 instructions and 16 shuffles. Only a first step can do so, since later ones would have to round their operands.
template <class T>
struct QuadMixer {
  static constexpr u32 REGISTER_BITS = 0b101, LANE_BITS = 0b11;
  u32 entries;  // of the 16 x 16 matrix, whose other three quarters differ only in sign

  DEVICE explicit QuadMixer(float scale) {
    const int column = lane_id() / 4, shared_bits = lane_id() & column / 2 & LANE_BITS;
    const float entry = shared_bits == 1 || shared_bits == 2 ? -scale : scale;
    entries = pack_pair<T>(entry, column % 2 ? -entry : entry);
  }

  DEVICE void operator()(float* values, const u32* words) const {
    constexpr u32 SIGNS = 0x80008000u;
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = 0;
    mma<T>(values, words[0], words[1], words[2], words[3], entries, entries);
    mma<T>(values + 4, words[0], words[1], words[2], words[3], entries, entries ^ SIGNS);
  }
};
