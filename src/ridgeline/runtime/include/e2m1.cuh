// Blackwell's conversions of FP4, which need an architecture-specific target such as sm_100a or sm_120a. Like ptx.cuh,
// it has an emulation in the test suite.
#pragma once
#include "ptx.cuh"

// A word's eight codes as f16, exactly. Pair i holds values 2i and 2i + 1.
DEVICE void e2m1_to_f16(u32* pairs, u32 word) {
  asm("{.reg .b8 a, b, c, d; mov.b32 {a, b, c, d}, %4;"
      "cvt.rn.f16x2.e2m1x2 %0, a; cvt.rn.f16x2.e2m1x2 %1, b; cvt.rn.f16x2.e2m1x2 %2, c; cvt.rn.f16x2.e2m1x2 %3, d;}"
      : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
      : "r"(word));
}

// The codes of eight values, the first one lowest. Rounds to nearest even, and saturates at 6.
DEVICE u32 pack_e2m1(const float* values) {
  u32 word;
  asm("{.reg .b8 a, b, c, d;"
      "cvt.rn.satfinite.e2m1x2.f32 a, %2, %1; cvt.rn.satfinite.e2m1x2.f32 b, %4, %3;"
      "cvt.rn.satfinite.e2m1x2.f32 c, %6, %5; cvt.rn.satfinite.e2m1x2.f32 d, %8, %7; mov.b32 %0, {a, b, c, d};}"
      : "=r"(word)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "f"(values[4]), "f"(values[5]), "f"(values[6]),
        "f"(values[7]));
  return word;
}
