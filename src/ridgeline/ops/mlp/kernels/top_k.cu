// A softmax router: the `top_k` largest of each token's 16-bit logits, and their shares. Of equal ones the first wins.
//
// A warp takes a token. A logit and its index make one integer, so that each choice is one warp-wide maximum.
//
// Parameters: ELEMENT, LANE_LOGITS.
#include "activations.cuh"

struct Params {
  Array logits, weights, indices;  // (token, expert), and twice (token, slot)
  i64 experts, top_k, renormalises;
};

constexpr u32 SIGN = 0x8000, HALF = 0xffff;

DEVICE float logit_of(u32 key) { return widen(ELEMENT{u16(key >> 16 ^ (key >> 31 ? SIGN : HALF))}); }

KERNEL(WARP, 1, Params) {
  const int token = blockIdx.x, lane = lane_id();
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  u32 keys[LANE_LOGITS], own = 0, below = ~0u, first = 0;
#pragma unroll
  for (int i = 0; i < LANE_LOGITS; ++i) {
    const u32 expert = i * WARP + lane, bits = expert < p.experts ? p.logits.at<ELEMENT>(token, expert)->bits : 0;
    keys[i] = expert < p.experts ? (bits ^ (bits & SIGN ? HALF : SIGN)) << 16 | (HALF - 1 - expert) : 0;
  }
  for (int slot = 0; slot < int(p.top_k); ++slot) {
    u32 best = 0;
#pragma unroll
    for (const u32 key : keys) best = max(best, key < below ? key : 0u);
    below = __reduce_max_sync(ALL_LANES, best);
    if (slot == 0) first = below;
    if (slot == lane) own = below;
  }
  const auto share = [&](u32 key) { return fast_exp2((logit_of(key) - logit_of(first)) * LOG2_E); };
  float total = 0.f;
#pragma unroll
  for (const u32 key : keys) total += key >= (p.renormalises ? below : 1u) ? share(key) : 0.f;
#pragma unroll
  for (int lanes = 1; lanes < WARP; lanes *= 2) total += __shfl_xor_sync(ALL_LANES, total, lanes);
  if (lane >= p.top_k) return;
  *p.weights.at<float>(token, lane) = share(own) / total;
  *p.indices.at<int>(token, lane) = HALF - 1 - (own & HALF);
}
