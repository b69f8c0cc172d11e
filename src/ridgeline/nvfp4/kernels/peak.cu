// Quantisation's first pass: each block finds the largest magnitude in its share of a dense tensor.
// All blocks move through the tensor together, so that L2 holds its end afterwards.
//
// Parameters: INPUT, THREADS, LOADS (that a thread has in flight).
#include "magnitudes.cuh"

using Values = Vector<INPUT, VECTOR_BYTES / sizeof(INPUT)>;

struct Params {
  Array w, peaks;
  i64 vectors, grid;
};

KERNEL(THREADS, 1, Params) {
  await_earlier_kernels();
  admit_next_kernel();
  u32 peak = 0;
  for (i64 first = i64(blockIdx.x) * THREADS * LOADS + threadIdx.x; first < p.vectors;
       first += p.grid * THREADS * LOADS) {
    Values values[LOADS] = {};
#pragma unroll
    for (int i = 0; i < LOADS; ++i)
      if (first + i * THREADS < p.vectors) values[i] = reinterpret_cast<const Values*>(p.w.data)[first + i * THREADS];
#pragma unroll
    for (const Values& each : values) peak = max(peak, largest_magnitude(each));
  }
  peak = largest_in_block<THREADS / WARP>(peak);
  if (threadIdx.x == 0) *p.peaks.at<u32>(blockIdx.x) = peak;
}
