// Stores a row that its threads hold as E4M3 codes and one scale, for sm_89 and newer. The scale is the power of two
// that brings the row's amax into [128, 256), so scaling is exact and nothing saturates. A row with an infinity or a
// NaN gets an infinite scale and a NaN among its codes.
#pragma once
#include "rows.cuh"

static_assert(WHOLE, "codes move eight at a time");

// The values are first rounded to ELEMENT, so that fusing this into the kernel before changes no bit.
DEVICE void store_fp8_row(float (&values)[HELD][FRAGMENT], const Array& codes, const Array& scales, i64 row, int width,
                          WarpTotals<1>& totals) {
  constexpr u32 EXPONENT_BITS = 0x7f800000u;
  constexpr float HEADROOM = 128.f, SMALLEST_SCALE = 0x1p-126f;
  float binade[1] = {};
#pragma unroll
  for (int j = 0; j < HELD; ++j)
#pragma unroll
    for (int i = 0; i < FRAGMENT; ++i) {
      values[j][i] = widen(narrow<ELEMENT>(values[j][i]));
      binade[0] = fmaxf(binade[0], __uint_as_float(__float_as_uint(values[j][i]) & EXPONENT_BITS));
    }
  reduce_over_row(binade, totals, [](float a, float b) { return fmaxf(a, b); });

  const float scale = fmaxf(binade[0] / HEADROOM, SMALLEST_SCALE), inverse = 1.f / scale;
  if (own_column(0) == 0 && width > 0) *scales.at<f32>(row) = scale;
#pragma unroll
  for (int j = 0; j < HELD; ++j) {
    u32 words[FRAGMENT / 4] = {};
#pragma unroll
    for (int i = 0; i < FRAGMENT; i += 2)
      words[i / 4] |= u32(pack_e4m3(values[j][i] * inverse, values[j][i + 1] * inverse)) << i % 4 * 8;
    if (own_column(j) < width) store_words<FRAGMENT / 4>(codes.at<u8>(row) + own_column(j), words);
  }
}
