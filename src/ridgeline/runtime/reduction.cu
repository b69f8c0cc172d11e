// Deterministic reduction: target = sum of partial sums, for several gradients in one launch. The order is fixed, and
// each total is rounded once.
//
// A lane takes four adjacent elements. The warps share out the partial sums, and the first adds the warps' totals.
#include "arrays.cuh"

constexpr int QUAD = 4;

// target[i, j, k] = sum over n of source[i * partials + n, j, k]. The source's rows are padded to whole quads.
struct Job {
  Array source, target;
  i64 partials, outer, rows, columns;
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

  griddepcontrol_wait();
  float total[QUAD] = {}, term[QUAD];
  const auto add = [&](const void* quad) {
    load_vector<QUAD>(term, static_cast<const float*>(quad));
#pragma unroll
    for (int e = 0; e < QUAD; ++e) total[e] += term[e];
  };
  const float* first = job.source.at<float>(i * job.partials, j, k);
  const int partials = i < job.outer ? job.partials : 0;
#pragma unroll 4
  for (int partial = warp; partial < partials; partial += WARPS) add(first + partial * job.source.stride[0]);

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
