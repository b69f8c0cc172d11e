// A tile is 256 consecutive steps of one channel, seen as a 16x16 matrix with one chunk of 16 steps a row, so that a
// filter is a sum of MMAs with constant 16x16 matrices.
//
// Lane 4g+q of a warp holds steps 4q..4q+3 of chunks 2g and 2g+1. The order of the rows, the inner axis and the columns
// of an MMA is free, and this one makes its accumulators land in the layout of its input.
//
// Tensor cores multiply bf16. A wider value is split into two or three bf16 terms (16 or 24 bits), which keeps fp32's
// range and needs no TF32.
#pragma once
#include "params.cuh"

using T = ELEMENT;

constexpr int CHUNK = 16;
constexpr int TILE = 256;
constexpr int CACHE_LINE_BYTES = 128;
constexpr int VECTOR = VECTOR_BYTES / sizeof(T);
constexpr int FRAGMENT = 4;         // consecutive steps in a lane
constexpr int HELD = 2 * FRAGMENT;  // steps in a lane
constexpr int QUAD = 4;             // lanes that share a pair of chunks
constexpr int QUADS = WARP / QUAD;
constexpr int DATA_TERMS = SAME<T, bf16> ? 1 : SAME<T, f16> ? 2 : 3;

DEVICE int quad_id() { return lane_id() / QUAD; }
DEVICE int fragment_start() { return lane_id() % QUAD * FRAGMENT; }
DEVICE int held_offset(int i) { return i / FRAGMENT * CHUNK + i % FRAGMENT; }
DEVICE int held_step(int i) { return 2 * quad_id() * CHUNK + fragment_start() + held_offset(i); }

// Where a tile lies in its sequence, in 32 bits: distances of two tiles or more are not exact.
struct TileBounds {
  int start;      // time of the tile's first step; negative if it begins before the sequence
  int remaining;  // steps from the tile's first to the end of the sequence
  bool warm_up;   // the tile only gives the filter its history

  static DEVICE TileBounds interior() { return {2 * TILE, 2 * TILE, false}; }
  DEVICE bool holds(int step) const { return start + step >= 0 && step < remaining; }
  DEVICE bool is_inside() const { return start >= 0 && remaining >= TILE; }
};

// Returns a bit for each held step that is padding or lies outside the sequence, in the tile that begins at `time`.
// `first` is held_step(0), which a caller may hide from the compiler.
DEVICE u32 dropped_steps(const Params& p, TileBounds bounds, i64 batch, i64 time, int first) {
  u32 dropped = 0;
#pragma unroll
  for (int i = 0; i < HELD; ++i) dropped |= u32(!bounds.holds(first + held_offset(i))) << i;
  if (!p.mask) return dropped;
#pragma unroll
  for (int i = 0; i < HELD; ++i)
    if (!(dropped >> i & 1)) dropped |= u32(!p.is_token(batch, time + first + held_offset(i))) << i;
  return dropped;
}

DEVICE void drop(float (&values)[HELD], u32 dropped) {
#pragma unroll
  for (int i = 0; i < HELD; ++i) values[i] = dropped >> i & 1 ? 0.f : values[i];
}

// Of all tiles that are not their sequence's first, no two begin closer than this.
constexpr int CHECKPOINT_STEPS = TILE - CACHE_LINE_BYTES / 2;

DEVICE float* checkpoint(const Params& p, i64 batch, i64 time, i64 channel) {
  return p.checkpoints.at<f32>(batch, u32(time / WARP) / (CHECKPOINT_STEPS / WARP)) + channel * p.size;
}

// Where a step lies in a tile in shared memory. Swapping chunks in every other 128 bytes avoids bank conflicts.
template <class Element>
DEVICE int swizzle(int step) {
  return step ^ (u32(step) * u32(sizeof(Element)) / CACHE_LINE_BYTES % 2 * CHUNK);
}

template <class Element>
DEVICE void load_held(float (&values)[HELD], const Element* tile) {
  load_vector<FRAGMENT>(values, tile + swizzle<Element>(held_step(0)));
  load_vector<FRAGMENT>(values + FRAGMENT, tile + (swizzle<Element>(held_step(0)) ^ CHUNK));
}

template <class Element>
DEVICE void store_held(Element* tile, const float (&values)[HELD]) {
  store_vector<FRAGMENT>(tile + swizzle<Element>(held_step(0)), values);
  store_vector<FRAGMENT>(tile + (swizzle<Element>(held_step(0)) ^ CHUNK), values + FRAGMENT);
}

// A lane's four values of one chunk, as bf16 terms of falling size.
template <int TERMS>
struct Fragment {
  u32 pair[TERMS][2];

  DEVICE void split(const float* values) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float low = values[2 * i], high = values[2 * i + 1];
#pragma unroll
      for (int term = 0; term < TERMS; ++term) {
        pair[term][i] = pack_bf16(low, high);
        low -= low_bf16(pair[term][i]);
        high -= high_bf16(pair[term][i]);
      }
    }
  }
};

// A lane holds, for each half of a constant matrix, the weights of its fragment in this one output.
DEVICE int matrix_output(int half) { return quad_id() / 2 * FRAGMENT + 2 * half + quad_id() % 2; }

template <int TERMS>
struct Matrix {
  Fragment<TERMS> half[2];

  // `entry(in, out)` is the weight of input `in` in output `out`.
  template <class Entry>
  DEVICE void fill(Entry entry) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      float values[FRAGMENT];
#pragma unroll
      for (int i = 0; i < FRAGMENT; ++i) values[i] = entry(fragment_start() + i, matrix_output(j));
      half[j].split(values);
    }
  }
};

// sum += tile * matrix, without the products of terms too small to matter.
template <int A, int B>
DEVICE void multiply_add(float (&sum)[HELD], const Fragment<A>& even, const Fragment<A>& odd, const Matrix<B>& matrix) {
#pragma unroll
  for (int a = A - 1; a >= 0; --a)
#pragma unroll
    for (int b = B - 1; b >= 0; --b)
      if (a + b < (A > B ? A : B))
#pragma unroll
        for (int j = 0; j < 2; ++j)
          mma_bf16(sum[2 * j], sum[2 * j + 1], sum[FRAGMENT + 2 * j], sum[FRAGMENT + 2 * j + 1], even.pair[a][0],
                   odd.pair[a][0], even.pair[a][1], odd.pair[a][1], matrix.half[j].pair[b][0],
                   matrix.half[j].pair[b][1]);
}

DEVICE float sum_over_warp(float value) {
#pragma unroll
  for (int lanes = 1; lanes < WARP; lanes *= 2) value += __shfl_xor_sync(ALL_LANES, value, lanes);
  return value;
}

// Run-time indexing by selects keeps the array in registers and rare loops rolled.
DEVICE float get_held(const float (&values)[HELD], int index) {
  float value = 0.f;
#pragma unroll
  for (int i = 0; i < HELD; ++i) value = i == index ? values[i] : value;
  return value;
}

DEVICE void set_held(float (&values)[HELD], int index, float value) {
#pragma unroll
  for (int i = 0; i < HELD; ++i) values[i] = i == index ? value : values[i];
}
