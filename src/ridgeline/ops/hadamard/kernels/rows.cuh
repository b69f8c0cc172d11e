// Find a tile's values in global memory.
#pragma once
#include "phases.cuh"

// Values in rows of equal length, such as rows with gaps between them, or the signs, whose one row repeats.
struct Rows {
  Array array;
  i64 pitch;
  Divisor length;
};

// A tile's share of them. With FLAT there is one row.
template <class T, bool FLAT>
struct Share {
  const Rows* rows;
  T* row;
  u32 column;

  DEVICE Share(const Rows& rows, i64 first) : rows(&rows) {
    u32 quotient = first;
    rows.length.take(quotient);
    const i64 number = FLAT ? 0 : first >> 31 ? first / rows.length.value : quotient;  // dividing is slow
    row = reinterpret_cast<T*>(rows.array.data) + (FLAT ? first : number * rows.pitch);
    column = FLAT ? 0 : first - number * rows.length.value;
  }

  DEVICE T* at(u32 start, u32 offset) const {
    if constexpr (FLAT || TILE == SIZE) return row + (column + start) + offset;  // rows hold whole transforms
    u32 number = column + start + offset;
    const u32 rest = rows->length.take(number);
    return row + number * rows->pitch + rest;
  }
};
