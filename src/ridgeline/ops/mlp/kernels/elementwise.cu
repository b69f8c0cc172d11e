// Finishes products that another kernel has stored: one pass, 16 bytes a thread. It may write over what it reads.
//
// Parameters: those of epilogue.cuh, THREADS.
#include "epilogue.cuh"

constexpr int N = VECTOR_BYTES / sizeof(INPUT);

struct Params {
  Array products[2];
  Targets targets;
  Divisor spans;  // in a row
};

// Each THREADS rows are dealt out span by span, which keeps the numbers that are divided small.
KERNEL(THREADS, 1, Params) {
  u32 band = blockIdx.x;
  u32 row = p.spans.take(band) * THREADS + threadIdx.x;
  const int output = p.spans.take(row) * N;
  const i64 own_row = i64(band) * THREADS + row;
  const Span<N> span(p.targets, own_row, output);
  const auto product = [&](int i) { return span.load(p.products[i].at<INPUT>(own_row) + output); };
  await_earlier_kernels();
  admit_next_kernel();
  if (own_row >= p.targets.rows) return;
  if constexpr (MODE == GRADIENT) {
    span.finish(product(0), span.kept(0), span.kept(1));
  } else {
    float sums[MATRICES][N];
#pragma unroll
    for (int i = 0; i < MATRICES; ++i) widen_all(sums[i], product(i));
    span.finish(sums);
  }
}
