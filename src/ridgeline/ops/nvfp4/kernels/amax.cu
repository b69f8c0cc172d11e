// Amax reduction, the first pass of quantisation: each CTA finds the largest magnitude in its share of a dense tensor.
// All CTAs move through the tensor together, so that L2 holds its end afterwards.
//
// Parameters: INPUT, THREADS, BLOCKS_PER_SM, LOADS (of 16 bytes, that a thread has in flight), ROTATION and SIGN_BYTES.
#include "chunks.cuh"

struct Params {
  Array w, signs, amaxes;
  i64 blocks, grid;
};

DEVICE u32 plain_amax(const Params& p) {
  using Values = Vector<INPUT, VECTOR_BYTES / sizeof(INPUT)>;
  const i64 vectors = p.blocks * (BLOCK * sizeof(INPUT) / VECTOR_BYTES);
  u32 amax = 0;
  for (i64 first = i64(blockIdx.x) * THREADS * LOADS + threadIdx.x; first < vectors;
       first += p.grid * THREADS * LOADS) {
    Values values[LOADS] = {};
#pragma unroll
    for (int i = 0; i < LOADS; ++i)
      if (first + i * THREADS < vectors) values[i] = reinterpret_cast<const Values*>(p.w.data)[first + i * THREADS];
#pragma unroll
    for (const Values& each : values) amax = max(amax, largest_magnitude(each));
  }
  return amax;
}

DEVICE u32 rotated_amax(const Params& p) {
  constexpr int CHUNKS = LOADS * VECTOR_BYTES / sizeof(Pair::blocks);
  u32 amax = 0;
  for (i64 first = i64(blockIdx.x) * CHUNKS; first * CHUNK < p.blocks; first += p.grid * CHUNKS) {
    Pair pairs[CHUNKS];
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) pairs[i].load(p.w, p.blocks, first + i);
#pragma unroll
    for (Pair& pair : pairs) pair.each(p.signs, [&](int, const auto& values) { amax = max(amax, amax_of(values)); });
  }
  return __float_as_uint(__uint_as_float(amax) * REST_OF_SCALE);
}

KERNEL(THREADS, BLOCKS_PER_SM, Params) {
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const u32 amax = largest_in_block<THREADS / WARP>(ROTATION ? rotated_amax(p) : plain_amax(p));
  if (threadIdx.x == 0) *p.amaxes.at<u32>(blockIdx.x) = amax;
}
