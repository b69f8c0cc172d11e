// Each chunk's tables: C B^T, which all heads of a group share, and each head's step sizes and decays.
//
// A CTA takes one group of a chunk, or 16 of its heads. With TRANSPOSE_TOO it also writes B C^T, for the backward pass.
//
// Parameters: those of chunks.cuh, STATES (a multiple of 64), TRANSPOSE_TOO.
#include "chunks.cuh"

constexpr int BOXES = STATES / BOX_COLUMNS, WARP_HEADS = 4, HEADS = 4 * WARP_HEADS;

struct Params {
  Chunks chunks;
  StepSizes sizes;
  Array A;
  Matrix B, C;
  Array scores, steps;  // (slot, group, transposed) of boxes, and (slot, head) of `Steps`
  i64 heads, groups, states;
  Divisor jobs;
};

struct Shared {
  Box sides[2][BOXES];
};

DEVICE void write_scores(const Params& p, const Chunk& chunk, int slot, int group) {
  Shared& shared = shared_memory<Shared>();
  const Window window{p.chunks.row_in_batch(chunk.batch, chunk.start), group * int(p.states), chunk.rows,
                      int(p.states)};
  Copies<WARPGROUP> copies;
  copies.load(shared.sides[0], p.C, window), copies.load(shared.sides[1], p.B, window);
  end_copies();
  copies.wait<0>(0);
#pragma unroll 1
  for (int side = 0; side <= TRANSPOSE_TOO; ++side) {
    float acc[CHUNK / 2] = {};
#pragma unroll 2
    for (int k = 0; k < BOXES * K_STEPS; ++k) {
      u32 a[4];
      load_operand<false>(a, shared.sides[side][k / K_STEPS], k % K_STEPS);
      multiply<CHUNK, false>(acc, a, shared.sides[1 - side], k);
    }
    Values* scores = reinterpret_cast<Values*>(p.scores.at<INPUT>(slot, group, side));
#pragma unroll
    for (int i = 0; i < CHUNK / 2; i += 2)
      scores[place_in_box(row_of(i), i / 4)].word[lane_id() % 4] = pack_pair<INPUT>(acc[i], acc[i + 1]);
  }
}

// Adjacent lanes load adjacent heads. Then a warp takes four heads, and a lane two adjacent steps of each.
DEVICE void write_steps(const Params& p, const Chunk& chunk, int slot, int cta_head) {
  constexpr int APART = WARPGROUP / HEADS;
  auto& sizes = shared_memory<float[HEADS][CHUNK + 2]>();
  const int own_head = min(cta_head + int(threadIdx.x) % HEADS, int(p.heads) - 1), first_step = threadIdx.x / HEADS;
  const int step = 2 * lane_id(), first_head = cta_head + own_warp() * WARP_HEADS;
  float given[CHUNK / APART], dt[WARP_HEADS][2], rates[WARP_HEADS];
#pragma unroll
  for (int i = 0; i < CHUNK / APART; ++i)
    given[i] = p.sizes.dt.load(chunk.batch, chunk.start + min(first_step + i * APART, chunk.rows - 1), own_head);
#pragma unroll
  for (int i = 0; i < WARP_HEADS; ++i) rates[i] = p.A.load(min(first_head + i, int(p.heads) - 1)) * LOG2_E;
  const float bias = p.sizes.bias.load_or(0, own_head);
#pragma unroll
  for (int i = 0; i < CHUNK / APART; ++i)
    sizes[threadIdx.x % HEADS][first_step + i * APART] = p.sizes.of(given[i] + bias).size;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < WARP_HEADS; ++i) load_vector<2>(dt[i], sizes[first_head - cta_head + i] + step);
#pragma unroll
  for (int i = 0; i < WARP_HEADS; ++i) {
    if (first_head + i >= p.heads) break;
    float logs[2], entering[2], leaving[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float log = dt[i][j] * rates[i];
      logs[j] = step + j >= chunk.rows ? 0.f : log < LEAST_LOG ? LEAST_LOG : log;
      if (step + j >= chunk.rows) dt[i][j] = 0.f;
    }
    const float through = scan_lanes<false>(logs[0] + logs[1]), total = __shfl_sync(ALL_LANES, through, WARP - 1);
    logs[0] = through - logs[1], logs[1] = through;
#pragma unroll
    for (int j = 0; j < 2; ++j) entering[j] = fast_exp2(logs[j]), leaving[j] = dt[i][j] * fast_exp2(total - logs[j]);
    Steps& steps = *reinterpret_cast<Steps*>(p.steps.at<float>(slot, first_head + i));
    store_vector<2>(steps.logs + step, logs), store_vector<2>(steps.dt + step, dt[i]);
    store_vector<2>(steps.entering + step, entering), store_vector<2>(steps.leaving + step, leaving);
    steps.pairs[0][lane_id() % 4][lane_id() / 4] = pack_pair<INPUT>(entering[0], entering[1]);
    steps.pairs[1][lane_id() % 4][lane_id() / 4] = pack_pair<INPUT>(leaving[0], leaving[1]);
  }
}

KERNEL(WARPGROUP, 6, Params) {
  u32 slot = blockIdx.x;
  const int job = p.jobs.take(slot);
  griddepcontrol_wait();
  const Chunk chunk = p.chunks[slot];
  if (chunk.rows == 0) return;
  if (job < p.groups) write_scores(p, chunk, slot, job);
  else write_steps(p, chunk, slot, (job - int(p.groups)) * HEADS);
}
