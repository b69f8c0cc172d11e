// Find a tile's values in global memory.
#pragma once
#include "phases.cuh"

// Values in lines of equal length, such as rows with gaps between them, or the signs, whose one line repeats.
struct Lines {
  Array array;
  i64 pitch;
  Divisor length;
};

// A tile's share of them. With FLAT there is one line.
template <class T, bool FLAT>
struct Share {
  const Lines* lines;
  T* line;
  u32 column;

  DEVICE Share(const Lines& lines, i64 first) : lines(&lines) {
    u32 quotient = first;
    lines.length.take(quotient);
    const i64 number = FLAT ? 0 : first >> 31 ? first / lines.length.value : quotient;  // dividing is slow
    line = reinterpret_cast<T*>(lines.array.data) + (FLAT ? first : number * lines.pitch);
    column = FLAT ? 0 : first - number * lines.length.value;
  }

  DEVICE T* at(u32 start, u32 offset) const {
    if constexpr (FLAT || TILE == SIZE) return line + (column + start) + offset;  // lines hold whole transforms
    u32 number = column + start + offset;
    const u32 rest = lines->length.take(number);
    return line + number * lines->pitch + rest;
  }
};
