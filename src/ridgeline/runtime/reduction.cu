// Adds up the parts of several gradients in one launch, always in the same order, and rounds each sum once.
//
// A lane takes four adjacent elements. The warps share out the parts, and the first adds the warps' sums.
#include "arrays.cuh"

constexpr int QUAD = 4;

// target[i, j, k] = sum over part of source[i * parts + part, j, k]. The source's rows are padded to whole quads.
struct Job {
  Array source, target;
  i64 parts, outer, rows, columns;
  i64 end_block;
};

struct Params {
  Job jobs[JOBS];
};

struct Shared {
  Vector<float, QUAD> sums[WARPS][WARP];
};

KERNEL(WARPS* WARP, 1, Params) {
  int index = 0;
  while (blockIdx.x >= p.jobs[index].end_block) ++index;
  const Job& job = p.jobs[index];
  const u32 warp = threadIdx.x / WARP, quads = (job.columns + QUAD - 1) / QUAD;
  const u32 item = (blockIdx.x - (index ? p.jobs[index - 1].end_block : 0)) * WARP + lane_id();
  const i64 k = i64(item % quads) * QUAD, j = item / quads % u32(job.rows), i = item / quads / u32(job.rows);

  await_earlier_kernels();
  float total[QUAD] = {}, term[QUAD];
  const auto add = [&](const void* quad) {
    load_vector<QUAD>(term, static_cast<const float*>(quad));
#pragma unroll
    for (int e = 0; e < QUAD; ++e) total[e] += term[e];
  };
  const float* first = job.source.at<float>(i * job.parts, j, k);
  const int parts = i < job.outer ? job.parts : 0;
#pragma unroll 4
  for (int part = warp; part < parts; part += WARPS) add(first + part * job.source.stride[0]);

  Shared& shared = shared_memory<Shared>();
  shared.sums[warp][lane_id()] = to_vector<float, QUAD>(total);
  __syncthreads();
  if (warp > 0 || i >= job.outer) return;
#pragma unroll
  for (int other = 1; other < WARPS; ++other) add(&shared.sums[other][lane_id()]);
#pragma unroll
  for (int e = 0; e < QUAD; ++e)
    if (k + e < job.columns) job.target.store(total[e], i, j, k + e);
}
