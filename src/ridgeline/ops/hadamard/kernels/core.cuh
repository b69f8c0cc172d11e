// The product with the core, for values that lie WIDTH apart in a thread.
//
// Four inputs have only eight sums up to sign, which all rows share: 9 additions a value for 28 rows, not 27.
#pragma once
#include "arrays.cuh"

template <int WIDTH>
DEVICE void apply_core(float* values) {
  constexpr u32 ROWS[] = {CORE_ROWS};
  float results[ORDER];
#pragma unroll
  for (int first = 0; first < ORDER; first += 4) {
    const float a = values[first * WIDTH], b = values[(first + 1) * WIDTH];
    const float c = values[(first + 2) * WIDTH], d = values[(first + 3) * WIDTH];
#pragma unroll
    for (int row = 0; row < ORDER; ++row) {
      const u32 signs = ROWS[row] >> first, changes = signs ^ signs >> 1;
      const float left = changes & 1 ? a - b : a + b, right = changes & 4 ? c - d : c + d;
      const float sum = (signs ^ signs >> 2) & 1 ? left - right : left + right, term = signs & 1 ? -sum : sum;
      results[row] = first ? results[row] + term : term;
    }
  }
#pragma unroll
  for (int row = 0; row < ORDER; ++row) values[row * WIDTH] = results[row];
}
