// Turn E2M1 codes and E4M3 scales into pairs of bf16 or f16 values.
//
// A code's three magnitude bits, laid over the lowest two exponent bits and the highest fraction bit of a wider float,
// give its value times a tiny power of two. That holds for 0.5 too, which is subnormal in both. So only bits move.
#pragma once
#include "arrays.cuh"
#include "e2m1.cuh"

#ifndef FP4_HARDWARE
#define FP4_HARDWARE 0  // a kernel with this parameter uses e2m1.cuh instead
#endif

constexpr int BLOCK = 16, BLOCK_BYTES = 8;  // values that share a scale, and their codes
constexpr int WORD_VALUES = 8, WORD_PAIRS = 4;
constexpr float SCALED_UNIT = 128.f;  // the values of `scale_factors` and `spread` multiply to 1 / this of the truth

// What `spread` leaves out.
template <class T>
constexpr float SPREAD_UNIT = SAME<T, f16> ? 0x1p14f : 0x1p126f;

// Pair i holds a word's values i and i + 4.
template <class T>
DEVICE void spread(u32* pairs, u32 word) {
  if constexpr (SAME<T, f16>) {
    constexpr u32 SIGNS = 0x80808080u, KEPT = 0x8e008e00u;
    const u32 even = select_bits(SIGNS, word << 4, word << 1), odd = select_bits(SIGNS, word, word >> 3);
    pairs[0] = even << 8 & KEPT, pairs[1] = odd << 8 & KEPT, pairs[2] = even & KEPT, pairs[3] = odd & KEPT;
  } else {
    constexpr u32 SIGNS = 0x88008800u, KEPT = 0x81c081c0u;
    const u32 low = select_bits(SIGNS, word << 8, word << 2), high = select_bits(SIGNS, word, word >> 6);
    pairs[0] = low << 4 & KEPT, pairs[1] = low & KEPT, pairs[2] = high << 4 & KEPT, pairs[3] = high & KEPT;
  }
}

// Puts eight adjacent 16-bit values in the order of `spread`.
DEVICE void interleave(u32* pairs, const u32* words) {
#pragma unroll
  for (int i = 0; i < WORD_PAIRS; ++i)
    pairs[i] = __byte_perm(words[i / 2], words[i / 2 + 2], i % 2 ? HIGH_HALVES : LOW_HALVES);
}

// The selector with which `scale_factors` takes two of its eight bytes.
DEVICE u32 scale_selector(u32 low, u32 high) { return (low | high << 8) * 0x11 | 0x8080; }

// What `spread_e4m3` leaves out.
template <class T>
constexpr float E4M3_UNIT = SAME<T, f16> ? 0x1p8f : 0x1p120f;

// Two E4M3 bytes as a pair, by moving their bits. Its NaN comes out as 480.
template <class T>
DEVICE u32 spread_e4m3(u32 first_bytes, u32 last_bytes, u32 selector) {
  const u32 extended = permute_with_signs(first_bytes, last_bytes, selector);
  return SAME<T, f16> ? extended << 7 & 0xbf80bf80u : extended << 4 & 0x87f087f0u;
}

// Two scales, as the factors that make the values of `spread` exact and as large as the type allows.
template <class T>
DEVICE u32 scale_factors(u32 first_bytes, u32 last_bytes, u32 selector) {
  constexpr u32 TWO_TO_15 = 0x78007800u, TWO_TO_119 = 0x7b007b00u, TWO_TO_120 = 0x7b807b80u;
  constexpr u32 NINE_EIGHTHS = SAME<T, f16> ? 0x3c803c80u : 0x3f903f90u;
  const u32 tiny = spread_e4m3<T>(first_bytes, last_bytes, selector);
  const u32 factors = SAME<T, f16> ? multiply_pairs<T>(tiny, TWO_TO_15)
                                   : multiply_pairs<T>(multiply_pairs<T>(tiny, TWO_TO_120), TWO_TO_119);
  // E4M3's NaN has come out as 480. Only that overflows here, and infinity times zero is NaN again.
  return multiply_add_pairs<T>(multiply_pairs<T>(factors, NINE_EIGHTHS), 0, factors);
}

// The two scales in the low half of `bytes`, as f16.
DEVICE u32 scales_as_f16(u32 bytes) {
#ifdef HAS_E4M3
  return e4m3_to_f16(bytes);
#else
  constexpr u32 TWO_TO_MINUS_7 = 0x20002000u;
  return multiply_pairs<f16>(scale_factors<f16>(bytes, 0, scale_selector(0, 1)), TWO_TO_MINUS_7);
#endif
}

// A word's values, exactly, in the order of `spread`.
DEVICE void values_as_f16(u32* pairs, u32 word) {
  constexpr u32 TWO_TO_14 = 0x74007400u;
  spread<f16>(pairs, word);
#pragma unroll
  for (int i = 0; i < WORD_PAIRS; ++i) pairs[i] = multiply_pairs<f16>(pairs[i], TWO_TO_14);
}
