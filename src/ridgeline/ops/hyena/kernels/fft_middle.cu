// A further pass of the multi-pass FFT, where fft_edge.cu alone leaves segments too long for a thread block. It splits
// each segment of a plane into RADIX in place, or if INVERSE merges them.
#include "fourier.cuh"

struct Params {
  Array plane;  // (row, segment and point), dense
  Level level;  // of the longer segments
  i64 points;   // of the shorter ones
};

KERNEL(THREADS, 1, Params) {
  const u32 runs = u32(p.points) / THREADS, segment = blockIdx.x / runs;
  Complex* own = reinterpret_cast<Complex*>(p.plane.data) + i64(segment) * RADIX * p.points;
  own += blockIdx.x % runs * THREADS + threadIdx.x;
  const auto splitter = Splitter<RADIX>::at(p.level.angle(segment % p.level.count()));
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  Complex x[RADIX];
#pragma unroll
  for (int i = 0; i < RADIX; ++i) x[i] = own[i * p.points];
  if (INVERSE) splitter.merge(x);
  else splitter.split(x);
#pragma unroll
  for (int i = 0; i < RADIX; ++i) own[i * p.points] = x[i];
}
