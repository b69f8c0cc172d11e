// The emulation of runtime/include/e2m1.cuh. It is plain arithmetic, so a GPU that plays Blackwell compiles it too.
#pragma once
#include "ptx.cuh"

DEVICE float e2m1_magnitude(u32 code) { return code < 4 ? 0.5f * code : code == 7 ? 6.f : code - 2.f; }

DEVICE void e2m1_to_f16(u32* pairs, u32 word) {
  const auto value = [&](int i) { return (word >> 4 * i & 8 ? -1.f : 1.f) * e2m1_magnitude(word >> 4 * i & 7); };
  for (int i = 0; i < 4; ++i) pairs[i] = pack_f16(value(2 * i), value(2 * i + 1));
}

DEVICE u32 pack_e2m1(const float* values) {
  u32 word = 0;
  for (int i = 0; i < 8; ++i) {
    const float size = fabsf(values[i]);
    u32 code = 0;
    for (u32 next = 1; next < 8; ++next) {
      const float middle = (e2m1_magnitude(next - 1) + e2m1_magnitude(next)) / 2;
      if (size > middle || (size == middle && next % 2 == 0)) code = next;
    }
    word |= (size != size ? 7 : __float_as_uint(values[i]) >> 31 << 3 | code) << 4 * i;  // NaN becomes 6
  }
  return word;
}
