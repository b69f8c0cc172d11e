// A thread's eight adjacent values of a row, for kernels that stream rows of any width.
//
// Parameters: WHOLE, if every row is aligned and a multiple of eight wide, so that fragments move as vectors.
#pragma once
#include "arrays.cuh"

constexpr int FRAGMENT = 8;

// Columns from `width` on read as zero.
template <class T>
DEVICE void load_fragment(float (&values)[FRAGMENT], const T* row, int column, int width) {
  if constexpr (WHOLE) {
    Vector<T, FRAGMENT> vector = {};
    if (column < width) vector = *reinterpret_cast<const Vector<T, FRAGMENT>*>(row + column);
#pragma unroll
    for (int i = 0; i < FRAGMENT; ++i) values[i] = vector[i];
  } else {
#pragma unroll
    for (int i = 0; i < FRAGMENT; ++i) values[i] = column + i < width ? widen(row[column + i]) : 0.f;
  }
}

template <class T>
DEVICE void store_fragment(T* row, int column, int width, const float (&values)[FRAGMENT]) {
  if constexpr (WHOLE) {
    if (column < width) store_vector<FRAGMENT>(row + column, values);
  } else {
#pragma unroll
    for (int i = 0; i < FRAGMENT; ++i)
      if (column + i < width) row[column + i] = narrow<T>(values[i]);
  }
}
