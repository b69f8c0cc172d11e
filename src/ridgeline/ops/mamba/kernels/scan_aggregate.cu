// First pass of a selective scan that is split in time: each segment's aggregate (its chunk state), so that all
// segments can then be scanned at once.
//
// Forward, that is the state at its end when it starts from zero; with REVERSE, the gradient of the state at its start
// when none comes from later steps. Either is a sum of terms that decay over the time to that edge, so no scan is
// needed. The last column of an aggregate is the segment's total time.
#include "scan.cuh"

constexpr Stream SOURCE = REVERSE ? Y : U;

struct Shared {
  WorkRange work;
  Activations<REVERSE ? Y_LAST : U_LAST> source;
  Activations<DELTA_LAST> delta;
  Activations<Z_LAST> z;
  Choose<REVERSE, MatrixC, MatrixB>::Type matrix;
  Table rates, sums;
};

KERNEL(THREADS, BLOCKS_PER_SM, Params) {
  Shared& shared = shared_memory<Shared>();
  const WorkRange& work = shared.work;
  shared.work.find(p);
  if (!p.goes_on && work.segment == (REVERSE ? 0 : p.segments - 1)) return;  // it has no neighbour on that side

  const Views<false> at{p, work};
  const int chunks = work.end_chunk - work.first_chunk;
  const auto chunk_at = [&](int i) {
    return i == chunks ? -1 : REVERSE ? work.end_chunk - 1 - i : work.first_chunk + i;
  };
  const auto fetch = [&](int chunk) {
    shared.source.fetch(at(SOURCE, chunk));
    shared.delta.fetch(at(DELTA, chunk));
    if (GATED && REVERSE) shared.z.fetch(at(Z, chunk));
  };
  if (chunks > 0) fetch(chunk_at(0)), shared.matrix.fetch(at, chunk_at(0), 0);
  const float bias = own_value(p, p.bias, work);
  shared.matrix.start(p, work);
  load_rates(p, work, shared.rates);
  shared.sums.clear();

  float total = 0.f;
  for (int done = 0; done < chunks; ++done) {
    await_tiles();
    const int chunk = chunk_at(done), next = chunk_at(done + 1);
    Run time, weight, gate;
    shared.delta.read(time, at(DELTA, chunk));
    to_steps(time, p, at(DELTA, chunk), bias);
    shared.source.read(weight, at(SOURCE, chunk));
    if (GATED && REVERSE) shared.z.read(gate, at(Z, chunk));

    // The time from each step to the chunk's edge. An input does not decay in its own step, but a gradient does.
    constexpr int FROM_EDGE = REVERSE ? 1 : -1;
    const float own = sum(time);
    float distance = from_previous_lane<FROM_EDGE>(scan_lanes<FROM_EDGE>(1.f, own), 0.f);
#pragma unroll
    for (int k = 0; k < STEPS; ++k) {
      const int i = REVERSE ? k : STEPS - 1 - k;
      const float dt = time[i];
      time[i] = REVERSE ? distance + dt : distance;
      distance += dt;
      weight[i] *= !REVERSE ? dt : GATED ? silu(gate[i]) : 1.f;
    }
    const float elapsed = sum_over_lanes(own);
    total += elapsed;

    const auto add = [&](int first_state, int count) {
#pragma unroll 2
      for (int state_in_group = 0; state_in_group < count; ++state_in_group) {
        const int state = first_state + state_in_group;
        const float rate = shared.rates[state];
        Run matrix;
        shared.matrix.read(matrix, first_state, state_in_group);
        float value = 0.f;
#pragma unroll
        for (int i = 0; i < STEPS; ++i) value = fmaf(fast_exp2(rate * time[i]), weight[i] * matrix[i], value);
        value = sum_over_lanes(value);
        if (own_time_lane() == 0) shared.sums[state] = fmaf(fast_exp2(rate * elapsed), shared.sums[state], value);
      }
    };
    for_each_group(at, shared.matrix, chunk, next, [&] { next >= 0 ? fetch(next) : void(); }, add);
  }
  __syncthreads();
  shared.sums.store(p, work, p.aggregates, work.partial(p));
  if (own_time_lane() == 0 && own_row() < work.rows)
    *p.aggregates.at<float>(work.partial(p), work.channel + own_row(), p.states) = total;
}
