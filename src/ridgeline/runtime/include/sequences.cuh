// Where a sequence lies. The host never reads `cu_seqlens` back, so bad boundaries are clamped here.
#pragma once
#include "arrays.cuh"

struct Sequence {
  i64 index;  // its row in a state
  i64 batch, start, end;
};

struct Sequences {
  Array cu_seqlens;  // without it, each row of the batch is a sequence
  i64 count, length;

  DEVICE i64 boundary(i64 i) const {
    return i == 0 ? 0 : i == count ? length : clamp(cu_seqlens.load_integer(i), 0, length);
  }

  DEVICE Sequence operator[](i64 index) const {
    if (!cu_seqlens) return {index, index, 0, length};
    const i64 start = boundary(index);
    return {index, 0, start, max(start, boundary(index + 1))};
  }

  // The sequence that holds a step of a row.
  DEVICE Sequence holding(i64 batch, i64 time) const {
    if (!cu_seqlens) return (*this)[batch];
    i64 low = 0;
    for (i64 high = count; high - low > 1;) {
      const i64 middle = (low + high) / 2;
      (boundary(middle) <= time ? low : high) = middle;
    }
    return (*this)[low];
  }
};
