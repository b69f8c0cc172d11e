// Weight-only (W4A16) or W4A4 batched GEMV: y = W x, with W in NVFP4. A CTA takes 16 rows of weights, and its warps
// take turns along K.
//
// Parameters: BLOCKS_PER_SM, and those of gemv.cuh.
#include "gemv.cuh"

KERNEL(THREADS, BLOCKS_PER_SM, GemmParams) {
  Shared& shared = shared_memory<Shared>();
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), lane = lane_id();
  u32 batch = blockIdx.x;
  const int first = p.tiles.take(batch) * STORED, output = first + threadIdx.x;
  const bool stores = threadIdx.x < STORED && output < p.outputs;
  const Source source(p, first, batch, PACKED ? pinned_global(p.x.at<char>(batch)) : p.x.data);
  const Exchange exchange(shared, warp);
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  Epilogue epilogue;
  const Accumulators acc = accumulate<WARPS>(source, exchange, warp, [&] {
    if (!PACKED && stores) epilogue.load(p, output);
  });
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    const float sum = acc.of_warp(i);
    if (lane % FRAGMENTS == 0) shared.acc[warp][i * LOAD_OUTPUTS + lane / FRAGMENTS] = sum;
  }
  __syncthreads();
  if (!stores) return;
  float totals[MATRICES] = {};
  add_warps(totals, shared);
  *p.y.at<Half>(batch, output) = narrow<Half>(PACKED ? totals[0] : epilogue(totals, 1));
}
