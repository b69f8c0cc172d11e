// Codes of 16-bit values without a division. Under one global scale there are only 126 block scales, so a thread block
// tabulates the least magnitude of each code under each. Three comparisons of pairs then search a scale's row.
#pragma once
#include "magnitudes.cuh"

template <class T>
struct Thresholds {
  static constexpr int SCALES = 128, CODES = 8, ROW = 4;
  using Row = Vector<f32, ROW>;

  Row rows[CODES / ROW][SCALES];  // each threshold in both halves of its word

  // `unit(byte)` is what a code of 1.0 stands for. A barrier must follow.
  template <class Unit>
  DEVICE void fill(Unit unit) {
    const int code = threadIdx.x % CODES;
    const float middle = code <= 4 ? 0.5f * code - 0.25f : code == 7 ? 5 : code - 2.5f;
#pragma unroll
    for (int byte = threadIdx.x / CODES; byte < SCALES; byte += THREADS / CODES) {
      // The nearest value to the boundary decides, by the very division that it stands in for.
      const T nearest = narrow<T>(middle * unit(byte));
      const float quotient = widen(nearest) / unit(byte);
      const bool reaches = code % 2 ? quotient > middle : quotient >= middle;
      rows[code / ROW][byte].word[code % ROW] = (nearest.bits + !reaches) * BOTH_HALVES;
    }
  }

  // The codes of a block's magnitudes.
  DEVICE Vector<f32, 2> search(const Vector<T, 16>& values, int byte) const {
    const Row low = rows[0][byte], high = rows[1][byte];
    u32 quads[4] = {};  // a code in each byte: the even values, then the odd ones
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 sizes = values.word[i] & 0x7fff7fffu;
      const u32 fours = compare_pairs<SAME<T, f16>>(sizes, high.word[0]);
      const auto threshold = [&](int code) { return select_bits(fours, high.word[code], low.word[code]); };
      const u32 twos = compare_pairs<SAME<T, f16>>(sizes, threshold(2));
      const u32 ones = compare_pairs<SAME<T, f16>>(sizes, select_bits(twos, threshold(3), threshold(1)));
      // Times this, a half of all ones becomes 1. Products leave the busier logic unit alone.
      const u32 place = -BOTH_HALVES << i % 2 * 8;
      quads[i / 2] += fours * (4 * place) + twos * (2 * place) + ones * place;
    }
    const auto word = [](u32 a, u32 b) { return __byte_perm(a, b, LOW_HALVES) + 16 * __byte_perm(a, b, HIGH_HALVES); };
    return {word(quads[0], quads[1]), word(quads[2], quads[3])};
  }

 private:
  static constexpr u32 BOTH_HALVES = 0x10001;
};
