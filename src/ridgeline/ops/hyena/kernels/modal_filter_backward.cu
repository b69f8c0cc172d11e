// Backward pass of modal_filter.cu, a transposed Vandermonde product: for each mode, the sums of dh[t] * pole^t and of
// t * dh[t] * pole^t. The power factorises as there. A thread sums its own few offsets over the passes, and applies
// pole^offset at the end.
#include "arrays.cuh"
#include "rates.cuh"

struct Params {
  Array residues, log_poles;              // (group, mode)
  Array times;                            // (step), or none for 0, 1, 2, ...
  Array dh;                               // (group, step), fp32
  Array residue_partials, pole_partials;  // (group and part, 1, mode)
  i64 modes, length;
};

constexpr int MODE_BLOCK = 16;
constexpr int WARPS = THREADS / WARP;
constexpr int PASS = THREADS * OWN;  // a thread has OWN steps in each pass

struct Shared {
  alignas(VECTOR_BYTES) float power[PASSES][MODE_BLOCK];
  float log_pole[MODE_BLOCK];
  float sums[WARPS][2 * MODE_BLOCK];
};

// Leaves lane i with the warp's sum of values[i].
DEVICE float spread_sums(float (&values)[WARP]) {
#pragma unroll
  for (int half = WARP / 2; half > 0; half /= 2)
#pragma unroll
    for (int i = 0; i < WARP / 2; ++i) {
      if (i >= half) continue;
      const bool upper = lane_id() & half;
      const float kept = upper ? values[half + i] : values[i], given = upper ? values[i] : values[half + i];
      values[i] = kept + __shfl_xor_sync(ALL_LANES, given, half);
    }
  return values[0];
}

KERNEL(THREADS, BLOCKS_PER_SM, Params) {
  const u32 parts = ceil_div(p.length, PASSES * PASS);
  const i64 group = blockIdx.x / parts, start = i64(blockIdx.x % parts) * PASSES * PASS;
  const int steps = clamp(p.length - start, 0, PASSES * PASS), passes = (steps + PASS - 1) / PASS;
  const float* dh = p.dh.at<f32>(group, start + threadIdx.x);
  Shared& shared = shared_memory<Shared>();

  for (i64 first_mode = 0; first_mode < p.modes; first_mode += MODE_BLOCK) {
    __syncthreads();
    for (int i = threadIdx.x; i < PASSES * MODE_BLOCK; i += THREADS) {
      const int pass = i / MODE_BLOCK, own = i % MODE_BLOCK;
      const float log_pole = first_mode + own < p.modes ? finite_rate(p.log_poles.load(group, first_mode + own)) : 0.f;
      shared.power[pass][own] = pass < passes ? expf(log_pole * (start + pass * PASS)) : 0.f;
      if (pass == 0) shared.log_pole[own] = log_pole;
    }
    __syncthreads();

    float totals[2 * MODE_BLOCK] = {};
    if (p.times) {  // arbitrary times do not factorise
      for (int step = threadIdx.x; step < steps; step += THREADS) {
        const float time = p.times.load(start + step), given = p.dh.load(group, start + step);
#pragma unroll
        for (int mode = 0; mode < MODE_BLOCK; ++mode) {
          const float term = given * expf(shared.log_pole[mode] * time);
          totals[mode] += term, totals[MODE_BLOCK + mode] += time * term;
        }
      }
    } else {
      float sums[OWN][2][MODE_BLOCK] = {}, coming[BATCH * OWN];
      const auto fetch = [&](int pass) {
#pragma unroll
        for (int i = 0; i < BATCH * OWN; ++i) {
          const int step = pass * PASS + i * THREADS;
          coming[i] = step + int(threadIdx.x) < steps ? dh[step] : 0.f;
        }
      };
      fetch(0);
      for (int pass = 0; pass < passes; pass += BATCH) {
        float given[BATCH * OWN];
#pragma unroll
        for (int i = 0; i < BATCH * OWN; ++i) given[i] = coming[i];
        fetch(pass + BATCH);
        const float first_time = start + pass * PASS;
#pragma unroll
        for (int i = 0; i < BATCH * OWN; ++i) {
          float power[MODE_BLOCK];
          load_vector<MODE_BLOCK>(power, shared.power[pass + i / OWN]);
          const float timed = given[i] * (first_time + i / OWN * PASS);
#pragma unroll
          for (int mode = 0; mode < MODE_BLOCK; ++mode)
            sums[i % OWN][0][mode] += given[i] * power[mode], sums[i % OWN][1][mode] += timed * power[mode];
        }
      }
#pragma unroll
      for (int i = 0; i < OWN * MODE_BLOCK; ++i) {
        const int own = i / MODE_BLOCK, mode = i % MODE_BLOCK, offset = own * THREADS + threadIdx.x;
        const float power = offset < steps ? expf(shared.log_pole[mode] * offset) : 0.f;
        totals[mode] += power * sums[own][0][mode];
        totals[MODE_BLOCK + mode] += power * (sums[own][1][mode] + offset * sums[own][0][mode]);
      }
    }

    shared.sums[threadIdx.x / WARP][lane_id()] = spread_sums(totals);
    __syncthreads();
    const i64 mode = first_mode + lane_id() % MODE_BLOCK;
    if (threadIdx.x >= WARP || mode >= p.modes) continue;
    float total = 0.f;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) total += shared.sums[warp][lane_id()];
    if (lane_id() < MODE_BLOCK) *p.residue_partials.at<f32>(blockIdx.x, 0, mode) = total;
    else *p.pole_partials.at<f32>(blockIdx.x, 0, mode) = total * p.residues.load(group, mode);
  }
}
