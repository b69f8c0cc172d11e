// Materialises a modal filter, h[t] = sum_s residue[s] * pole[s]^t: a Vandermonde product, bound by its stores.
//
// With t = base + offset the power factorises: a thread holds pole^offset for its own few offsets in registers, and the
// block shares residue * pole^base for each of its passes. That leaves one multiply-add for each mode and step, and no
// rounding builds up.
#include "arrays.cuh"
#include "rates.cuh"

struct Params {
  Array residues, log_poles;  // (group, mode)
  Array times;                // (step), or none for 0, 1, 2, ...
  Array h;                    // (group, step), contiguous fp32
  i64 modes, length;
};

constexpr int MODE_BLOCK = 16;
constexpr int PASS = THREADS * OWN;  // a thread has OWN steps in each pass

struct Shared {
  alignas(VECTOR_BYTES) float scale[PASSES][MODE_BLOCK];
  float log_pole[MODE_BLOCK];
};

KERNEL(THREADS, 1, Params) {
  const u32 parts = ceil_div(p.length, PASSES * PASS);
  const i64 group = blockIdx.x / parts, start = i64(blockIdx.x % parts) * PASSES * PASS;
  const int steps = clamp(p.length - start, 0, PASSES * PASS);
  float* out = p.h.at<f32>(group, start);

  if (p.times) {  // arbitrary times do not factorise
    for (int step = threadIdx.x; step < steps; step += THREADS) {
      const float time = p.times.load(start + step);
      float sum = 0.f;
      for (int mode = 0; mode < p.modes; ++mode)
        sum += p.residues.load(group, mode) * expf(finite_rate(p.log_poles.load(group, mode)) * time);
      out[step] = sum;
    }
    return;
  }

  Shared& shared = shared_memory<Shared>();
  for (i64 first_mode = 0; first_mode < p.modes; first_mode += MODE_BLOCK) {
    __syncthreads();
    for (int i = threadIdx.x; i < ceil_div(steps, PASS) * MODE_BLOCK; i += THREADS) {
      const int pass = i / MODE_BLOCK, own = i % MODE_BLOCK;
      const bool exists = first_mode + own < p.modes;
      const float log_pole = exists ? finite_rate(p.log_poles.load(group, first_mode + own)) : 0.f;
      const float residue = exists ? p.residues.load(group, first_mode + own) : 0.f;
      shared.scale[pass][own] = residue * expf(log_pole * (start + pass * PASS));
      if (pass == 0) shared.log_pole[own] = log_pole;
    }
    __syncthreads();

    float power[OWN][MODE_BLOCK];
#pragma unroll
    for (int i = 0; i < OWN; ++i)
#pragma unroll
      for (int mode = 0; mode < MODE_BLOCK; ++mode)
        power[i][mode] = expf(shared.log_pole[mode] * (i * THREADS + threadIdx.x));

    for (int pass = 0; pass * PASS < steps; ++pass) {
      float scale[MODE_BLOCK];
      load_vector<MODE_BLOCK>(scale, shared.scale[pass]);
      float sums[OWN] = {}, *own = out + pass * PASS + threadIdx.x;
#pragma unroll
      for (int mode = 0; mode < MODE_BLOCK; ++mode)
#pragma unroll
        for (int i = 0; i < OWN; ++i) sums[i] += scale[mode] * power[i][mode];
      const int left = steps - pass * PASS;
      if (first_mode == 0 && left >= PASS) {
#pragma unroll
        for (int i = 0; i < OWN; ++i) own[i * THREADS] = sums[i];
        continue;
      }
#pragma unroll
      for (int i = 0; i < OWN; ++i)
        if (i * THREADS + int(threadIdx.x) < left) own[i * THREADS] = sums[i] + (first_mode ? own[i * THREADS] : 0.f);
    }
  }
}
