// From gradients.cu's sums to the gradient of dt, and to each chunk's part of those of A, dt's bias and a head's D.
//
// A step's decay lies between a sender before it and a receiver at or after it. So its gradient is what the steps from
// it on received less what they sent, plus what the steps before it kept, plus what passed through the whole chunk.
// Those sums stay within a chunk: over a whole sequence the roundings would add up. A warp takes a head's chunk.
//
// Parameters: those of chunks.cuh, WARPS.
#include "chunks.cuh"

struct Params {
  Chunks chunks;
  StepSizes sizes;
  Array A, steps;
  Array sums;      // (slot, head, part) of `StepSums`
  Array ddt;       // (batch, step, head)
  Array partials;  // (A, the bias or D; head, slot)
  i64 parts, warps;
  Divisor heads;
};

KERNEL(WARPS* WARP, 1, Params) {
  u32 slot = blockIdx.x * WARPS + threadIdx.x / WARP;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (slot >= p.warps) return;
  const int head = p.heads.take(slot), lane = lane_id(), step = 2 * lane;
  const Chunk chunk = p.chunks[slot];
  float totals[3] = {};
  if (chunk.rows > 0) {
    float balance[2] = {}, kept[2] = {}, ddt[2] = {}, passed = 0.f;
    for (int part = 0; part < int(p.parts); ++part) {
      const StepSums& sums = *reinterpret_cast<StepSums*>(p.sums.at<float>(slot, head, part));
      passed += lane < 8 ? sums.passed[lane] : 0.f;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        balance[i] += sums.received[step + i] - sums.sent[step + i], kept[i] += sums.kept[step + i];
        ddt[i] += sums.ddt[step + i], totals[2] += sums.skip[step + i];
      }
    }
    passed = sum_lanes(passed) * reinterpret_cast<Steps*>(p.steps.at<float>(slot, head))->entering[CHUNK - 1];
    const float later = scan_lanes<true>(balance[0] + balance[1]), rate = p.A.load(head);
    const float earlier = __shfl_up_sync(ALL_LANES, scan_lanes<false>(kept[0] + kept[1]), 1);
    const float first = later + passed + (lane > 0 ? earlier : 0.f), dlogs[] = {first, first - balance[0] + kept[0]};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (step + i >= chunk.rows) break;
      const auto [size, slope] = p.sizes.at(chunk.batch, chunk.start + step + i, head);
      // Where nothing survives a step, only roundings are left of its decay's gradient, and the rate would magnify
      // them.
      const float dlog = size * rate * LOG2_E < LEAST_LOG ? 0.f : dlogs[i];
      const float own = (ddt[i] + (dlog == 0.f ? 0.f : dlog * rate)) * slope;
      p.ddt.store(own, chunk.batch, chunk.start + step + i, head);
      totals[0] = fmaf(dlog, size, totals[0]), totals[1] += own;
    }
  }
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const float total = sum_lanes(totals[i]);
    if (lane == 0) *p.partials.at<float>(i, head, slot) = total;
  }
}
