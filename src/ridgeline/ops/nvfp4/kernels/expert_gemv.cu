// The experts of a few tokens, in two launches. A pair is a token and one of its `top_k` experts.
//
// With ACTIVATES, a CTA gives 16 weight rows' worth of one pair's intermediate activations. Without, it gives 16 of a
// token's outputs: groups of K_WARPS warps take its pairs in turn, and their weighted results are added in a fixed
// order. Pairs vary fastest in the grid, so those that share an expert read it at the same time, and all but one from
// L2.
//
// Parameters: ACTIVATES, K_WARPS (warps that divide K), BLOCKS_PER_SM, and those of gemv.cuh.
#include "gemv.cuh"

constexpr int GROUPS = WARPS / K_WARPS;
static_assert(!ACTIVATES || GROUPS == 1);

struct Params {
  GemmParams gemm;
  Array indices, weights, residual;  // (token, slot), the same, and (token, output) or absent
  i64 experts;
  Divisor top_k;
};

KERNEL(THREADS, BLOCKS_PER_SM, Params) {
  Shared& shared = shared_memory<Shared>();
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), lane = lane_id(), top_k = p.top_k.value;
  u32 tile = blockIdx.x;
  const u32 row = p.gemm.tiles.take(tile);
  u32 token = row;
  const int first_slot = ACTIVATES ? p.top_k.take(token) : warp / K_WARPS, first = tile * STORED;
  const int own_row = lane % LOADS * LOAD_OUTPUTS + lane / FRAGMENTS;  // whose sum this lane keeps
  const Exchange exchange(shared, warp);
  // The second launch may read the routing and the weights early: the first has awaited whatever wrote them.
  if (ACTIVATES) griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  float total = 0.f;
  for (int slot = first_slot; slot < top_k; slot += ACTIVATES ? top_k : GROUPS) {
    const i64 expert = p.indices.load_integer(token, slot);
    if (expert < 0 || expert >= p.experts) continue;
    INPUT* x = p.gemm.x.at<INPUT>(ACTIVATES ? token : token * top_k + slot);
    const Source source(p.gemm, first, expert, pinned_global(reinterpret_cast<char*>(x)));
    float global_scale, weight = 1.f;
    const Accumulators acc = accumulate<K_WARPS>(source, exchange, warp % K_WARPS, [&] {
      const int output = min(first + own_row % STORED, int(p.gemm.outputs) - 1);
      const float* scales[] = {p.gemm.matrices[0].global_scale.at<float>(output, expert),
                               p.gemm.matrices[MATRICES - 1].global_scale.at<float>(output, expert)};
      global_scale = *(own_row < STORED ? scales[0] : scales[1]);
      if (!ACTIVATES) weight = p.weights.load(token, slot), griddepcontrol_wait();
    });
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const float sum = acc.of_warp(i);
      if (lane % LOADS == i) total = fmaf(sum * global_scale, weight, total);
    }
  }
  if (!ACTIVATES) griddepcontrol_wait();
  if (lane % FRAGMENTS < LOADS) shared.acc[warp][own_row] = total;
  const int output = first + threadIdx.x;
  const bool stores = threadIdx.x < STORED && output < p.gemm.outputs;
  const float residual = !ACTIVATES && stores ? p.residual.load_or(0, token, output) : 0.f;
  __syncthreads();
  if (!stores) return;
  float totals[MATRICES] = {};
  add_warps(totals, shared);
  *p.gemm.y.at<INPUT>(row, output) = narrow<INPUT>(ACTIVATES ? activated(totals) : totals[0] + residual);
}
