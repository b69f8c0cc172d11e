// The scan over chunks, on tensor cores. For a chunk's X, with S the state that enters it:
//   Y^T = (S C^T) * entering + X^T (C B^T * decays * dt)^T + D X^T,   S' = decay S + (X^T * leaving) B.
//
// A warpgroup takes 64 channels of a head, and keeps their state in its accumulators. It works on transposes, so that S
// is an A operand straight from those registers. Once the GEMMs with the state are done, the chunk's stage is refilled.
// Loads from shared memory queue behind WGMMAs, so those that can be are made before them.
//
// With REVERSE it is the backward pass of X: time runs backwards, X is dY, B and C change places, as do `entering` and
// `leaving`, and the state is the gradient of the state. Without OUTPUTS it only carries the state along. With SAVES it
// writes the state that enters each chunk, for gradients.cu.
//
// A sequence may be cut into segments. A first launch finds each one's own state and decay, and each CTA of the second
// starts by combining those before it.
//
// Parameters: those of chunks.cuh, STATES (64, 128 or 256), REVERSE, OUTPUTS, SAVES, STAGES, BLOCKS_PER_SM.
#include "chunks.cuh"

constexpr int BOXES = STATES / BOX_COLUMNS, WIDTH = STATES == 128 ? 128 : 64;  // the states of one MMA
constexpr int STATE_SUMS = STATES / 2, OPERANDS = 4 * K_STEPS;

struct Params {
  Matrix x, B, C, y_boxes;
  Chunks chunks;
  Array y;               // (batch, step, head) of rows
  Array scores, steps;   // as prepare.cu writes them
  Array D;               // (head, channel), or absent
  Array initial, final;  // (sequence * head, channel, state) and contiguous, or absent
  Array saved;           // (slot, head, slice) of boxes
  Array aggregates;      // (sequence * head * slice, segment) of the accumulators, and the decay's log
  i64 channels, states;
  Divisor slices, heads, segments, group_heads;
  i64 is_first_launch;
};

struct Stage {
  Box x[1], B[BOXES];
#if OUTPUTS
  Box C[BOXES], scores;
#endif
};

// What stays the same from chunk to chunk.
struct Work {
  Series<INPUT> y, scores, saved;  // by chunk
  Series<float> tables;
  int first_chunk, last_chunk, turns, first_row, last_rows, x_column, side_column, channels;

  DEVICE int chunk_at(int turn) const { return first_chunk + (REVERSE ? -turn : turn); }
  DEVICE int rows_in(int chunk) const { return chunk == last_chunk ? last_rows : CHUNK; }
};

struct Shared {
  Stage stages[STAGES];
#if OUTPUTS && USES_WGMMA
  Box outputs;
#endif
  Steps steps[STAGES];
  Copies<WARPGROUP> inputs[STAGES];
  Work work;                 // where there are no registers for it
  float *final, *aggregate;  // the CTA's own. Only a last segment has the first.
  float skips[CHUNK];
};

// Turns a chunk's scores into the weights of its inputs, in place. A thread takes eight columns of four rows.
struct Weighing {
  static constexpr int ROUNDS = 4, APART = CHUNK / ROUNDS;
  Values scores[ROUNDS];
  float logs[8], dt[8], row_logs[ROUNDS], row_dt[ROUNDS];

  DEVICE static int first_row() { return own_thread() / BOX_VECTORS; }
  DEVICE static int vector() { return own_thread() % BOX_VECTORS; }

  DEVICE void load(Box& box, const Steps& steps) {
#pragma unroll
    for (int r = 0; r < ROUNDS; ++r) scores[r] = (&box.at(first_row(), vector()))[r * APART * BOX_VECTORS];
    load_vector<8>(logs, steps.logs + 8 * vector());
    if (!REVERSE) load_vector<8>(dt, steps.dt + 8 * vector());
#pragma unroll
    for (int r = 0; r < ROUNDS; ++r)
      row_logs[r] = steps.logs[first_row() + r * APART], row_dt[r] = REVERSE ? steps.dt[first_row() + r * APART] : 0.f;
  }

  DEVICE void store(Box& weights) {
#pragma unroll
    for (int r = 0; r < ROUNDS; ++r) {
      const int diagonal = first_row() + r * APART - 8 * vector();
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        float factors[2];
#pragma unroll
        for (int j = 0; j < 2; ++j)
          factors[j] = REVERSE ? row_dt[r] * fast_exp2(logs[i + j] - row_logs[r])
                               : dt[i + j] * fast_exp2(row_logs[r] - logs[i + j]);
        // The pair's bits from this column on. A mask also clears the infinities on the wrong side of the diagonal.
        const u32 later = __funnelshift_lc(0u, ~0u, max(16 * (diagonal + !REVERSE - i), 0));
        u32& pair = scores[r].word[i / 2];
        pair = multiply_pairs<INPUT>(pair, pack_pair<INPUT>(factors[0], factors[1])) & (REVERSE ? later : ~later);
      }
      (&weights.at(first_row(), vector()))[r * APART * BOX_VECTORS] = scores[r];
    }
  }
};

// A lane's eight values of each 32 states go side by side, so that they are one store. gradients.cu keeps that order.
DEVICE void save_state(const u32 (&rounded)[WIDTH / 4], INPUT* boxes) {
#pragma unroll
  for (int i = 0; i < WIDTH / 16; ++i) {
    const int run = i / 2, half = i % 2;
    const u32 *own = rounded + 8 * run + half, words[] = {own[0], own[2], own[4], own[6]};
    const int place =
        place_in_box(row_of(0), run % 2 * 4 + own_lane() % 4) + (run / 2 * CHUNK + 8 * half) * BOX_VECTORS;
    store_words<4>(boxes + 8 * place, words);
  }
}

#if OUTPUTS
constexpr int STORING_WARP = 3;
constexpr bool WEIGHS_DURING_MMAS = USES_WGMMA && !SAVES_REGISTERS;

// On Hopper a whole box goes out by TMA. Either way there is a barrier, after which the scores' box is free.
DEVICE void store_outputs(const float (&acc)[CHUNK / 2], const Params& p, Shared& shared, const Work& work, int chunk) {
  const int rows = work.rows_in(chunk);
#if USES_WGMMA
  if (min(rows, work.channels) >= CHUNK) {
#pragma unroll
    for (int k = 0; k < K_STEPS; ++k)
      stmatrix_transposed(operand_row<true>(shared.outputs, k), to_vector<INPUT, 8>(acc + 8 * k).word);
    publish_boxes();
    if (issues_copies(STORING_WARP))
      tma_store(&shared.outputs, p.y_boxes, work.first_row + chunk * CHUNK, work.x_column);
    return;
  }
#endif
  __syncthreads();
  const int lane = optimization_barrier(own_lane()), pitch = p.y.stride[1] * sizeof(INPUT);
  char* y = reinterpret_cast<char*>(work.y[chunk] + K_STEP * own_warp() + lane % 4 * 2);
#pragma unroll
  for (int i = 0; i < CHUNK / 2; i += 2) {
    const u32 pair = movmatrix(pack_pair<INPUT>(acc[i], acc[i + 1]));
    const int row = i / 4 * 8 + lane / 4, half = i / 2 % 2;
    if (row < rows && K_STEP * own_warp() + 8 * half < work.channels)
      store_words<1>(advance(y, row, pitch) + half * VECTOR_BYTES, &pair);
  }
}
#endif

KERNEL(WARPGROUP, BLOCKS_PER_SM, Params) {
  Shared& shared = shared_memory<Shared>();
  u32 index = blockIdx.x;
  const int slice = p.slices.take(index), head = p.heads.take(index), segment = p.segments.take(index);
  u32 group = head;
  p.group_heads.take(group);
  const int first_channel = slice * CHUNK, segments = p.segments.value, states = p.states;
  const i64 state_row = i64(index) * p.heads.value + head;
  const bool aggregates = !OUTPUTS && !SAVES && p.is_first_launch;
#if USES_WGMMA
  if (threadIdx.x == 0) p.x.prefetch(), p.B.prefetch(), p.C.prefetch(), p.y_boxes.prefetch();
#endif
  griddepcontrol_wait();
  if (aggregates && segment == segments - 1) return;  // no segment follows it
#if OUTPUTS
  const float skip = p.D.load_or(0, head, min(first_channel + int(threadIdx.x), int(p.channels) - 1));
#endif

  const Sequence sequence = p.chunks.sequences[index];
  const int count = ceil_div(sequence.end - sequence.start, CHUNK), share = (count + segments - 1) / segments;
  const auto aggregate_of = [&](int own) { return p.aggregates.at<float>(state_row * p.slices.value + slice, own); };
  const int slot = p.chunks.first_slot(sequence), done = min(segment * share, count);
  Work own_work;
  own_work.y = {p.y.at<INPUT>(sequence.batch, sequence.start, head) + first_channel, CHUNK * p.y.stride[1]};
  own_work.scores = {p.scores.at<INPUT>(slot, group, REVERSE), p.scores.stride[0]};
  own_work.saved = {p.saved.at<INPUT>(slot, head, slice), p.saved.stride[0]};
  own_work.tables = {p.steps.at<float>(slot, head), p.steps.stride[0]};
  own_work.first_chunk = REVERSE ? count - 1 - done : done;
  own_work.last_chunk = count - 1;
  own_work.turns = min(share, count - done);
  own_work.first_row = p.chunks.row_in_batch(sequence.batch, sequence.start);
  own_work.last_rows = int(sequence.end - sequence.start - i64(count - 1) * CHUNK);
  own_work.x_column = head * int(p.channels) + first_channel;
  own_work.side_column = int(group) * states;
  own_work.channels = int(p.channels) - first_channel;
  if (threadIdx.x == 0) {
    shared.work = own_work, shared.aggregate = aggregate_of(segment);
    shared.final = p.final && segment == segments - 1 ? p.final.at<float>(state_row, first_channel) : nullptr;
    for (int i = 0; i < STAGES; ++i) shared.inputs[i].init(OUTPUTS ? 5 : 3);
  }
  __syncthreads();
  const Work& work = SAVES_REGISTERS ? shared.work : own_work;
  const auto load = [&](int turn) {
    if (turn < work.turns) {
      const int chunk = work.chunk_at(turn), row = work.first_row + chunk * CHUNK, rows = work.rows_in(chunk);
      Stage& stage = shared.stages[turn & (STAGES - 1)];
      Copies<WARPGROUP>& copies = shared.inputs[turn & (STAGES - 1)];
      if (issues_copies(0)) {
        copies.load(stage.x, p.x, {row, work.x_column, rows, work.channels});
        copies.load(shared.steps[turn & (STAGES - 1)], work.tables[chunk]);
      }
      if (issues_copies(1)) copies.load(stage.B, p.B, {row, work.side_column, rows, states});
#if OUTPUTS
      if (issues_copies(2)) copies.load(stage.C, p.C, {row, work.side_column, rows, states});
#endif
    }
  };
  const auto end_loads = [&](int turn) {
#if OUTPUTS
    if (turn < work.turns && issues_copies(0))
      shared.inputs[turn & (STAGES - 1)].load(shared.stages[turn & (STAGES - 1)].scores,
                                              work.scores[work.chunk_at(turn)]);
#endif
    end_copies();
  };
  load(0), end_loads(0);
  if (STAGES == 2) load(1), end_loads(1);

  float state[STATE_SUMS] = {}, total_log = 0.f;
  // Visits each pair of accumulators that the state has, with its place in the CTA's rows of one.
  const auto for_state = [&](float* rows, auto visit) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row_of(2 * half) >= work.channels) continue;
      float* row = rows + row_of(2 * half) * states + column_of(0);
#pragma unroll
      for (int j = 0; j < STATES / 8; ++j)
        if (8 * j < states) visit(state + 4 * j + 2 * half, row + 8 * j);
    }
  };
  if (!aggregates && p.initial)
    for_state(p.initial.at<float>(state_row, first_channel),
              [](float* pair, float* at) { pair[0] = at[0], pair[1] = at[1]; });
#pragma unroll
  for (int part = 0; part < STATE_SUMS; part += WIDTH / 2) {
#pragma unroll 1
    for (int earlier = 0; !aggregates && earlier < segment; ++earlier) {
      const float *own = aggregate_of(earlier), decay = fast_exp2(own[STATE_SUMS * WARPGROUP]);
#pragma unroll
      for (int i = part; i < part + WIDTH / 2; i += 4) {
        float added[4];
        load_vector<4>(added, own + i * WARPGROUP + 4 * threadIdx.x);
#pragma unroll
        for (int j = 0; j < 4; ++j) state[i + j] = fmaf(state[i + j], decay, added[j]);
      }
    }
  }
#if OUTPUTS
  if (threadIdx.x < CHUNK) shared.skips[threadIdx.x] = skip;
  __syncthreads();
#endif

#pragma unroll 1
  for (int turn = 0; turn < work.turns; ++turn) {
    Stage& stage = shared.stages[turn & (STAGES - 1)];
    const Steps& steps = shared.steps[turn & (STAGES - 1)];
    const int chunk = work.chunk_at(turn), rows = work.rows_in(chunk);
    shared.inputs[turn & (STAGES - 1)].wait<STAGES - 1>(turn / STAGES);
    if (USES_WGMMA && (min(rows, work.channels) < CHUNK || states < STATES)) {
      trim<WARPGROUP>(stage.x, rows, work.channels), trim<WARPGROUP>(stage.B, rows, states);
#if OUTPUTS
      trim<WARPGROUP>(stage.C, rows, states);
#endif
      publish_boxes();
    }
    const float decay = steps.entering[CHUNK - 1];
    total_log += steps.logs[CHUNK - 1];

#if OUTPUTS
    Weighing weighing;
    weighing.load(stage.scores, steps);
    if (!WEIGHS_DURING_MMAS) weighing.store(stage.scores), __syncwarp();
    float y[CHUNK / 2] = {};
#endif
    u32 weighted[OPERANDS];
    const auto weigh_inputs = [&] {
      const Vector<INPUT, 16> to_state =
          *reinterpret_cast<const Vector<INPUT, 16>*>(steps.pairs[!REVERSE][own_lane() % 4]);
#pragma unroll
      for (int k = 0; k < K_STEPS; ++k) load_operand<true>(weighted + 4 * k, stage.x[0], k);
#pragma unroll
      for (int i = 0; i < OPERANDS; ++i) weighted[i] = multiply_pairs<INPUT>(weighted[i], to_state.word[i / 2]);
    };
    if (USES_WGMMA || !OUTPUTS) weigh_inputs();
    // Rounds a part of the state as an A operand, and lets it decay.
    const auto begin_part = [&](int part, u32(&rounded)[WIDTH / 4]) {
      float* own = state + part * WIDTH / 2;
#pragma unroll
      for (int i = 0; i < WIDTH / 4; ++i)
        rounded[i] = pack_pair<INPUT>(own[2 * i], own[2 * i + 1]), own[2 * i] *= decay, own[2 * i + 1] *= decay;
      if (SAVES) save_state(rounded, work.saved[chunk] + part * WIDTH * CHUNK);
    };
    const auto add_inputs = [&](int part) {
#pragma unroll
      for (int k = 0; k < K_STEPS; ++k)
        multiply<WIDTH, true>(state + part * WIDTH / 2, weighted + 4 * k, stage.B + part * WIDTH / BOX_COLUMNS, k);
    };
    u32 rounded[WIDTH / 4];
#if OUTPUTS
#pragma unroll
    for (int part = 0; part < STATES / WIDTH; ++part) {
      if (part > 0) await_mmas(state, y), __syncwarp();  // one part at a time fits in the registers
      begin_part(part, rounded);
      begin_mmas(state, y, rounded, weighted);
#pragma unroll
      for (int k = 0; k < WIDTH / K_STEP; ++k)
        multiply<CHUNK, false>(y, rounded + 4 * k, stage.C + part * WIDTH / BOX_COLUMNS, k);
      if (!USES_WGMMA) __syncwarp(), weigh_inputs();  // for each part, in the registers that have just come free
      add_inputs(part);
      commit_mmas();
    }
    // A chunk always has rows. Without a branch here, the compiler puts half of the MMAs off until after this.
    if (WEIGHS_DURING_MMAS && rows > 0) weighing.store(stage.scores);
    await_mmas(state, y);
    const float skips[] = {shared.skips[row_of(0)], shared.skips[row_of(2)]};
    const float* from_state = (REVERSE ? steps.leaving : steps.entering) + column_of(0);
    u32 x[OPERANDS];
#pragma unroll
    for (int k = 0; k < K_STEPS; ++k) load_operand<true>(x + 4 * k, stage.x[0], k);
#pragma unroll
    for (int i = 0; i < CHUNK / 2; i += 4) {
      float weights[2];
      load_vector<2>(weights, from_state + 2 * i);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        y[i + j] = fmaf(y[i + j], weights[j % 2], skips[j / 2] * half_of(x[(i + j) / 2], j % 2));
    }
    if constexpr (USES_WGMMA)
      if (issues_copies(STORING_WARP)) tma_store_wait();
    publish_boxes();
    begin_mmas(y, x);
#pragma unroll
    for (int k = 0; k < K_STEPS; ++k) multiply<CHUNK, false>(y, x + 4 * k, &stage.scores, k);
    commit_mmas();
    load(turn + STAGES);
    await_mmas(y);
    store_outputs(y, p, shared, work, chunk);
#else
#pragma unroll
    for (int part = 0; part < STATES / WIDTH; ++part) begin_part(part, rounded), __syncwarp();
    begin_mmas(state, weighted);
#pragma unroll
    for (int part = 0; part < STATES / WIDTH; ++part) add_inputs(part);
    commit_mmas();
    await_mmas(state);
    __syncthreads();
    load(turn + STAGES);
#endif
    end_loads(turn + STAGES);
  }
  griddepcontrol_launch_dependents();
  if constexpr (OUTPUTS && USES_WGMMA) tma_store_wait<true>();

  if (aggregates) {
    float* own = shared.aggregate;
#pragma unroll
    for (int i = 0; i < STATE_SUMS; i += 4) store_vector<4>(own + i * WARPGROUP + 4 * threadIdx.x, state + i);
    if (threadIdx.x == 0) own[STATE_SUMS * WARPGROUP] = total_log;
  } else if (shared.final) {
    for_state(shared.final, [](float* pair, float* at) { store_vector<2>(at, pair); });
  }
}
