// Adds `terms` rows for each row of y, in a fixed order: the parts of a split K, or a token's experts with their
// weights. A thread takes 16 bytes of each term.
//
// Parameters: TERM and OUTPUT (types), THREADS.
#include "arrays.cuh"

constexpr int N = VECTOR_BYTES / sizeof(TERM), AT_ONCE = sizeof(TERM) == 4 ? 6 : 4, TILE_OUTPUTS = 256;

struct Params {
  Array parts;               // (row, value, term), or with `positions` (position, value)
  Array positions, weights;  // (row, term), or absent. A negative position adds nothing.
  Array addend, y;           // (row, value); the first may be absent
  i64 terms, threads, output_tiles, steps;
  Divisor vectors, tile_rows, share;  // the first of a row; the rest are those of grouped_gemm.cu
};

// Under stream-K, a tile has a part from each CTA whose share reaches into it.
DEVICE int count_terms(const Params& p, u32 row, int column) {
  if (p.positions) return p.terms;
  p.tile_rows.take(row);
  u32 first = (row * u32(p.output_tiles) + column / TILE_OUTPUTS) * u32(p.steps), last = first + u32(p.steps) - 1;
  p.share.take(first), p.share.take(last);
  return last - first + 1;
}

KERNEL(THREADS, 1024 / THREADS, Params) {
  u32 row = blockIdx.x * THREADS + threadIdx.x;
  const bool works = row < p.threads;
  const int column = p.vectors.take(row) * N, count = count_terms(p, row, column);
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (!works) return;

  float sums[N];
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] = p.addend.load_or(0, row, column + i);
  for (int first = 0; first < count; first += AT_ONCE) {
    int positions[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      positions[i] = first + i >= count ? -1 : p.positions ? *p.positions.at<int>(row, first + i) : int(row);
    Vector<TERM, N> terms[AT_ONCE] = {};
    float weights[AT_ONCE] = {};
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (positions[i] < 0) continue;
      terms[i] = *reinterpret_cast<const Vector<TERM, N>*>(p.parts.at<TERM>(positions[i], column, first + i));
      weights[i] = p.weights.load_or(1, row, first + i);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE * N; ++i) sums[i % N] = fmaf(terms[i / N][i % N], weights[i / N], sums[i % N]);
  }
  store_vector<N>(p.y.at<OUTPUT>(row, column), sums);
}
