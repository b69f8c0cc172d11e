// Adjacent values on their way between global memory and registers, whose signs can be flipped.
#pragma once
#include "arrays.cuh"

// What holds a sign of so many bytes.
template <int BYTES>
using SignOf = typename Choose<BYTES == 4, u32, typename Choose<BYTES == 2, u16, u8>::Type>::Type;

// Like Vector, but it may be smaller than a word.
template <class T, int N>
struct Packet {
  static constexpr int BYTES = sizeof(T) * N, WORDS = (BYTES + 3) / 4;
  using Small = typename Choose<BYTES == 1, u8, u16>::Type;
  using Words = Vector<f32, WORDS>;
  Words bits;

  DEVICE void load(const T* source) {
    if constexpr (BYTES < 4) bits.word[0] = *reinterpret_cast<const Small*>(source);
    else bits = *reinterpret_cast<const Words*>(source);
  }

  DEVICE void store(T* target) const {
    if constexpr (BYTES < 4) *reinterpret_cast<Small*>(target) = bits.word[0];
    else store_words<WORDS>(target, bits.word);
  }

  DEVICE float operator[](int i) const {
    if constexpr (SAME<T, f32>) return bits[i];
    else return Vector<T, 2>{bits.word[i / 2]}[i % 2];
  }

  DEVICE void set(const float* values, float scale) {
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      if constexpr (SAME<T, f32>) bits.word[i] = __float_as_uint(values[i] * scale);
      else bits.word[i] = pack_pair<T>(values[2 * i] * scale, N > 1 ? values[2 * i + 1] * scale : 0);
    }
  }

  // Integers and floats alike have their sign in the top bit.
  template <class Sign>
  DEVICE void flip(const Sign* source) {
    constexpr int STEP = sizeof(T) == 2 && N > 1 ? 2 : 1;
    Packet<Sign, N> signs;
    signs.load(source);
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      const int low = (STEP * i + 1) * sizeof(Sign) - 1, high = STEP * (i + 1) * sizeof(Sign) - 1;  // bytes
      const u32 tops =
          __byte_perm(signs.bits.word[low / 4], signs.bits.word[high / 4], low % 4 << 4 | high % 4 + 4 << 12);
      bits.word[i] ^= tops & (SAME<T, f32> ? 0x80000000u : 0x80008000u);
    }
  }
};
