// A chunk's gradients of B and C, and each step's sums for those of dt, A and D. With S the state that enters the
// chunk, dS the gradient of the one that leaves it, and dG the sum over heads of dY X^T * decays * dt:
//   dC = sum over heads of entering * (dY S) + dG B,   dB = sum over heads of leaving * (X dS) + dG^T C.
//
// A CTA takes WIDTH states of a chunk, and goes through its share of a group's heads, 64 channels at a time. It sums
// in registers, so there are no atomics. One warpgroup does C's side and the other B's, which is its mirror image.
//
// Parameters: those of chunks.cuh, WIDTH (64 or 128), STAGES.
#include "chunks.cuh"

constexpr int THREADS = 2 * WARPGROUP, BOXES = WIDTH / BOX_COLUMNS, SUMS = CHUNK / 2;

struct Params {
  Chunks chunks;
  Array rows[2];   // dy and x, as (batch, step, head)
  Array sides[2];  // C and B, as (batch, step, group)
  Array saved[2];  // S and dS, as scan.cu writes them
  Array scores, steps;
  Array results[2];                            // dC and dB in float32, as (share, batch * step, group) of rows
  Array sums;                                  // (slot, head * slice, part of the states) of `StepSums`
  i64 channels, states, group_members, share;  // a member is a slice of a head
  Divisor parts, shares, groups, slices;
};

struct Stage {
  Box rows[2], states[2][BOXES];
};

struct Shared {
  Stage stages[STAGES];
  Box sides[2][BOXES], scores[2];
  Steps steps[STAGES];
  Series<INPUT> rows[2], saved[2];  // by head, and by member
  Series<float> tables, sums;       // likewise
};

DEVICE void load_state(Box* boxes, INPUT* tiles) {
  const int row = own_thread() % CHUNK;
#pragma unroll
  for (int skipped = 0; skipped < WIDTH / 8; skipped += THREADS / CHUNK) {
    const int vector = own_thread() / CHUNK + skipped % BOX_VECTORS;
    cp_async(&boxes[skipped / BOX_VECTORS].at(row, vector), tiles + (skipped * CHUNK + own_thread()) * 8);
  }
}

DEVICE float dot_of_states(const Stage& stage) {
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < WIDTH * BOX_VECTORS; i += THREADS) {
    const Values a = stage.states[0][0].rows[0][i + threadIdx.x], b = stage.states[1][0].rows[0][i + threadIdx.x];
#pragma unroll
    for (int j = 0; j < 8; ++j) sum = fmaf(a[j], b[j], sum);
  }
  return sum_lanes(sum);
}

template <bool TRANSPOSED>
DEVICE void start_gemm(float (&acc)[SUMS], u32 (&a)[4 * K_STEPS], Box& b) {
  begin_mmas(acc, a);
#pragma unroll
  for (int k = 0; k < K_STEPS; ++k) multiply<CHUNK, TRANSPOSED>(acc, a + 4 * k, &b, k);
  commit_mmas();
}

// A warpgroup's accumulators. Its rows are steps: those that receive for C's side, and those that send for B's.
struct Side {
  float result[WIDTH / 2] = {}, dscores[SUMS] = {};

  // Takes in a box of dY S, or of X dS.
  template <int BOX>
  DEVICE void add_through_state(const float (&through)[SUMS], Box& side, const float (&weights)[2], float (&dots)[2]) {
#pragma unroll
    for (int k = 0; k < K_STEPS; ++k) {
      u32 own[4];
      load_operand<false>(own, side, k);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int i = 8 * k + j, half = j / 2 % 2;
        dots[half] = fmaf(through[i], half_of(own[j / 2], j % 2), dots[half]);
        result[BOX * SUMS + i] = fmaf(through[i], weights[half], result[BOX * SUMS + i]);
      }
    }
  }

  // Each GEMM runs while the one before it is taken in.
  template <bool OF_B>
  DEVICE void add(Shared& shared, Stage& stage, const Steps& steps, StepSums& sums, bool has_scores) {
    u32 rows[4 * K_STEPS];
    float pairs[SUMS] = {}, through[BOXES][SUMS] = {};
#pragma unroll
    for (int k = 0; k < K_STEPS; ++k) load_operand<false>(rows + 4 * k, stage.rows[OF_B], k);
    start_gemm<true>(through[0], rows, stage.states[OF_B][0]);
    const float passed = dot_of_states(stage);
    if (lane_id() == 0) sums.passed[threadIdx.x / WARP] = passed;

    float logs[2], dt[2], weights[2], dots[2] = {}, others[2] = {}, diagonal[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = row_of(2 * i);
      logs[i] = steps.logs[row], dt[i] = steps.dt[row], weights[i] = (OF_B ? steps.leaving : steps.entering)[row];
    }
    if constexpr (BOXES > 1) {
      await_mmas(through[0]);
      start_gemm<true>(through[BOXES - 1], rows, stage.states[OF_B][BOXES - 1]);
      add_through_state<0>(through[0], shared.sides[OF_B][0], weights, dots);
    }
    await_mmas(through[BOXES - 1]);
    start_gemm<false>(pairs, rows, stage.rows[!OF_B]);
    add_through_state<BOXES - 1>(through[BOXES - 1], shared.sides[OF_B][BOXES - 1], weights, dots);
    u32 scores[SUMS / 2];
#pragma unroll
    for (int k = 0; k < K_STEPS; ++k) load_operand<false>(scores + 4 * k, shared.scores[OF_B], k);
    await_mmas(pairs);
#pragma unroll
    for (int i = 0; i < SUMS; ++i) {
      const int half = i / 2 % 2, column = column_of(i), ahead = OF_B ? column - row_of(i) : row_of(i) - column;
      const float decay = fast_exp2(OF_B ? steps.logs[column] - logs[half] : logs[half] - steps.logs[column]);
      const float weighted = ahead >= 0 ? pairs[i] * decay * (OF_B ? 1.f : steps.dt[column]) : 0.f;
      const float term = weighted * half_of(scores[i / 2], i % 2);
      dscores[i] = fmaf(weighted, OF_B ? dt[half] : 1.f, dscores[i]);
      if (ahead == 0) diagonal[half] = OF_B ? term : pairs[i];
      else others[half] += term;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = row_of(2 * i);
      const float dot = sum_lanes<4>(dots[i]), within = sum_lanes<4>(others[i]), own = sum_lanes<4>(diagonal[i]);
      if (lane_id() % 4) continue;
      if constexpr (OF_B) {
        sums.sent[row] = has_scores ? within * dt[i] : 0.f, sums.kept[row] = dot * weights[i];
        sums.ddt[row] = dot * fast_exp2(steps.logs[CHUNK - 1] - logs[i]) + (has_scores ? within + own : 0.f);
      } else {
        sums.received[row] = dot * weights[i] + (has_scores ? within : 0.f), sums.skip[row] = has_scores ? own : 0.f;
      }
    }
  }

  DEVICE void add_scores(Box* other_side) {
    u32 rounded[SUMS / 2];
#pragma unroll
    for (int i = 0; i < SUMS / 2; ++i) rounded[i] = pack_pair<INPUT>(dscores[2 * i], dscores[2 * i + 1]);
    begin_mmas(result, rounded);
#pragma unroll
    for (int k = 0; k < K_STEPS; ++k) multiply<WIDTH, true>(result, rounded + 4 * k, other_side, k);
    commit_mmas();
    await_mmas(result);
  }
};

KERNEL(THREADS, 1, Params) {
  Shared& shared = shared_memory<Shared>();
  u32 slot = blockIdx.x;
  const int part = p.parts.take(slot), share = p.shares.take(slot), group = p.groups.take(slot);
  const int of_b = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0), first_state = part * WIDTH;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const Chunk chunk = p.chunks[slot];
  if (chunk.rows == 0) return;
  const int first = group * int(p.group_members) + share * int(p.share), states = int(p.states) - first_state;
  const int count = min(int(p.share), int(p.group_members) - share * int(p.share));

  if (threadIdx.x == 0) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      shared.rows[i] = {p.rows[i].at<INPUT>(chunk.batch, chunk.start), p.rows[i].stride[2]};
      shared.saved[i] = {p.saved[i].at<INPUT>(slot) + first_state * CHUNK, p.saved[i].stride[2]};
    }
    shared.tables = {p.steps.at<float>(slot), p.steps.stride[1]};
    shared.sums = {p.sums.at<float>(slot, 0, part), p.sums.stride[1]};
  }
  __syncthreads();
  const auto load = [&](int turn) {
    if (turn < count) {
      u32 head = first + turn;
      const int slice = p.slices.take(head), first_channel = slice * CHUNK;
      Stage& stage = shared.stages[turn % STAGES];
      load_steps(shared.steps[turn % STAGES], *reinterpret_cast<Steps*>(shared.tables[head]));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        INPUT* rows = shared.rows[i][head] + first_channel;
        load_boxes<1, THREADS>(&stage.rows[i], rows, p.rows[i].stride[1], chunk.rows, int(p.channels) - first_channel);
        load_state(stage.states[i], shared.saved[i][first + turn]);
      }
    }
    cp_async_commit();
  };
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    INPUT* rows = p.sides[i].at<INPUT>(chunk.batch, chunk.start, group) + first_state;
    load_boxes<BOXES, THREADS>(shared.sides[i], rows, p.sides[i].stride[1], chunk.rows, states);
    load_boxes<1, THREADS>(&shared.scores[i], p.scores.at<INPUT>(slot, group, i), CHUNK, CHUNK, CHUNK);
  }
#pragma unroll 1
  for (int turn = 0; turn < STAGES - 1; ++turn) load(turn);
  Side side;

#pragma unroll 1
  for (int turn = 0; turn < count; ++turn) {
    await_boxes<STAGES - 2>();
    load(turn + STAGES - 1);
    StepSums& sums = *reinterpret_cast<StepSums*>(shared.sums[first + turn]);
    // The scores are over all states, so only the first part counts what they give.
    if (of_b) side.add<true>(shared, shared.stages[turn % STAGES], shared.steps[turn % STAGES], sums, part == 0);
    else side.add<false>(shared, shared.stages[turn % STAGES], shared.steps[turn % STAGES], sums, part == 0);
  }
  side.add_scores(shared.sides[!of_b]);

  const Array& result = p.results[of_b];
  float* rows = result.at<float>(share, chunk.batch * p.chunks.sequences.length + chunk.start, group) + first_state;
#pragma unroll
  for (int i = 0; i < WIDTH / 2; i += 2)
    if (row_of(i) < chunk.rows && column_of(i) < states)
      store_vector<2>(rows + row_of(i) * result.stride[1] + column_of(i), side.result + i);
}
