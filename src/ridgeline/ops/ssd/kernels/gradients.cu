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
  Matrix rows[2], sides[2];  // dy and x, and C and B
  Chunks chunks;
  Array saved[2];  // S and dS, as scan.cu writes them
  Array scores, steps;
  Array results[2];  // dC and dB as (share, row, group) of rows, in float32 if they are shares
  Array sums;        // (slot, head * slice, part of the states) of `StepSums`
  i64 channels, states, group_members, share;  // a member is a slice of a head
  Divisor parts, shares, groups, slices;
};

struct Stage {
  Box rows[2][1], states[2][BOXES];
};

struct Shared {
  Stage stages[STAGES];
  Box sides[2][BOXES], scores[2];
  Steps steps[STAGES];
  Copies<THREADS> inputs[STAGES], common;
  Mbarrier empty[STAGES];      // on Hopper, where the two warpgroups need not keep in step
  Series<INPUT> saved[2];      // by member
  Series<float> tables, sums;  // by head, and by member
  Series<char> results[2];     // by row
  int row, rows, states;
};

// Puts the columns in the saved states' order, which transposes each 4 x 4 pairs of a row.
DEVICE void reorder(Box (&boxes)[BOXES]) {
  if (threadIdx.x >= BOXES * CHUNK * 2) return;
  Box& box = boxes[threadIdx.x / (2 * CHUNK)];
  const int row = threadIdx.x % CHUNK, first = threadIdx.x / CHUNK % 2 * 4;
  Values given[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) given[i] = box.at(row, first + i);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    box.at(row, first + i) = {{given[0].word[i], given[1].word[i], given[2].word[i], given[3].word[i]}};
}

DEVICE float dot_of_states(const Stage& stage) {
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < WIDTH * BOX_VECTORS; i += THREADS) {
    const Values a = stage.states[0][0].vectors[i + threadIdx.x], b = stage.states[1][0].vectors[i + threadIdx.x];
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
    for (int k = 0; k < K_STEPS; ++k) load_operand<false>(rows + 4 * k, stage.rows[OF_B][0], k);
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
    start_gemm<false>(pairs, rows, stage.rows[!OF_B][0]);
    add_through_state<BOXES - 1>(through[BOXES - 1], shared.sides[OF_B][BOXES - 1], weights, dots);
    u32 scores[SUMS / 2];
#pragma unroll
    for (int k = 0; k < K_STEPS; ++k) load_operand<false>(scores + 4 * k, shared.scores[OF_B], k);
    await_mmas(pairs);
    const int lead = row_of(0) - column_of(0), first_column = column_of(0),
              warp = __shfl_sync(ALL_LANES, own_warp(), 0);
#pragma unroll
    for (int k = 0; k < K_STEPS; ++k) {
      // The two sides skip opposite triangles, so each scheduler's two warps have the same work between them.
      if (OF_B ? k < warp : k > warp) continue;
#pragma unroll
      for (int i = 8 * k; i < 8 * k + 8; ++i) {
        const int half = i / 2 % 2, offset = i / 4 * 8 + i % 2, column = first_column + offset;
        const int below = lead + 8 * half - offset;  // the diagonal
        const float decay = fast_exp2(OF_B ? steps.logs[column] - logs[half] : logs[half] - steps.logs[column]);
        const float weighted =
            (OF_B ? below <= 0 : below >= 0) ? pairs[i] * decay * (OF_B ? 1.f : steps.dt[column]) : 0.f;
        const float term = weighted * half_of(scores[i / 2], i % 2);
        dscores[i] = fmaf(weighted, OF_B ? dt[half] : 1.f, dscores[i]);
        if (i / 4 % 2 == half && below == 0) diagonal[half] = OF_B ? term : pairs[i];
        else others[half] += term;
      }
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
  const Chunk chunk = p.chunks[slot];
  if (chunk.rows == 0) return;
  const int first = group * int(p.group_members) + share * int(p.share), states = int(p.states) - first_state;
  const int count = min(int(p.share), int(p.group_members) - share * int(p.share));

  const int row = p.chunks.row_in_batch(chunk.batch, chunk.start);
  if (threadIdx.x == 0) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      shared.saved[i] = {p.saved[i].at<INPUT>(slot) + first_state * CHUNK, p.saved[i].stride[2]};
    shared.tables = {p.steps.at<float>(slot), p.steps.stride[1]};
    shared.sums = {p.sums.at<float>(slot, 0, part), p.sums.stride[1]};
    shared.row = row, shared.rows = chunk.rows, shared.states = states;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Array& result = p.results[i];
      const int size = result.dtype == F32 ? sizeof(float) : sizeof(INPUT);
      shared.results[i] = {result.data + (result.offset(share, row, group) + first_state) * size,
                           result.stride[1] * size};
    }
    shared.common.init(4);
    for (int i = 0; i < STAGES; ++i) {
      shared.inputs[i].init(5);
      if constexpr (USES_WGMMA) shared.empty[i].init(THREADS / WARP);
    }
  }
  __syncthreads();
  const auto window_of = [&](u32& head) {
    const int first_channel = p.slices.take(head) * CHUNK, channels = p.channels;
    return Window{shared.row, int(head) * channels + first_channel, shared.rows, channels - first_channel};
  };
  const auto load = [&](u32 turn) {
    if (turn < count && issues_copies(0)) {
      if constexpr (USES_WGMMA)
        if (turn >= STAGES) shared.empty[turn % STAGES].wait(turn / STAGES - 1);
      u32 head = first + turn;
      const Window window = window_of(head);
      Stage& stage = shared.stages[turn % STAGES];
      Copies<THREADS>& copies = shared.inputs[turn % STAGES];
      copies.load(shared.steps[turn % STAGES], shared.tables[head]);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        copies.load(stage.rows[i], p.rows[i], window), copies.load(stage.states[i], shared.saved[i][first + turn]);
    }
    end_copies();
  };
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (!issues_copies(1)) break;
    shared.common.load(shared.sides[i], p.sides[i], {row, group * int(p.states) + first_state, chunk.rows, states});
    shared.common.load(shared.scores[i], p.scores.at<INPUT>(slot, group, i));
  }
  end_copies();
#pragma unroll 1
  for (int turn = 0; turn < STAGES - 1; ++turn) load(turn);
  shared.common.wait<STAGES - 1>(0);
  if (USES_WGMMA)
    trim<THREADS>(shared.sides[0], chunk.rows, states), trim<THREADS>(shared.sides[1], chunk.rows, states);
  __syncthreads();
  reorder(shared.sides[0]), reorder(shared.sides[1]);
  publish_boxes();

  Side side;
  const bool needs_trimming = USES_WGMMA && (chunk.rows < CHUNK || p.channels % CHUNK);
#pragma unroll 1
  for (u32 turn = 0; turn < count; ++turn) {
    const u32 own = turn % STAGES;
    shared.inputs[own].wait<STAGES - 2>(turn / STAGES);
    if (needs_trimming) {
      u32 head = first + turn;
      const int channels = window_of(head).columns;
      trim<THREADS>(shared.stages[own].rows[0], shared.rows, channels),
          trim<THREADS>(shared.stages[own].rows[1], shared.rows, channels);
      publish_boxes();
    }
    if (!USES_WGMMA) load(turn + STAGES - 1);
    StepSums& sums = *reinterpret_cast<StepSums*>(shared.sums[first + turn]);
    // The scores are over all states, so only the first part counts what they give.
    if (of_b) side.add<true>(shared, shared.stages[own], shared.steps[own], sums, part == 0);
    else side.add<false>(shared, shared.stages[own], shared.steps[own], sums, part == 0);
    if constexpr (USES_WGMMA) {
      __syncwarp();
      if (lane_id() == 0) shared.empty[own].arrive();
      load(turn + STAGES - 1);  // into the stage of the turn before this one
    }
  }
  side.add_scores(shared.sides[!of_b]);

  griddepcontrol_launch_dependents();

#pragma unroll
  for (int i = 0; i < WIDTH / 16; ++i) {
    const int run = i / 2, half = i % 2, column = 32 * run + 8 * (own_lane() % 4);
    if (row_of(2 * half) >= shared.rows || column >= shared.states) continue;
    float values[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) values[j] = side.result[16 * run + j / 2 * 4 + 2 * half + j % 2];
    char* target = shared.results[of_b][row_of(2 * half)];
    if (p.results[0].dtype == F32) store_vector<8>(reinterpret_cast<float*>(target) + column, values);
    else store_vector<8>(reinterpret_cast<INPUT*>(target) + column, values);
  }
}
