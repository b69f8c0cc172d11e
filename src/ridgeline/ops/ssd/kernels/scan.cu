// The scan over chunks, on tensor cores. For a chunk's X, with S the state that enters it:
//   Y^T = (S C^T) * entering + X^T (C B^T * decays * dt)^T + D X^T,   S' = decay S + (X^T * leaving) B.
//
// A warpgroup takes 64 channels of a head, and keeps their state in its accumulators. It works on transposes, so that S
// is an A operand straight from those registers. The next chunk is copied meanwhile.
//
// With REVERSE it is the backward pass of X: time runs backwards, X is dY, B and C change places, as do `entering` and
// `leaving`, and the state is the gradient of the state. Without OUTPUTS it only carries the state along. With SAVES it
// writes the state that enters each chunk, as 8 x 8 tiles, for gradients.cu.
//
// A sequence may be cut into segments. A first launch finds each one's own state and decay, and each
// CTA of the second starts by combining those before it.
//
// Parameters: those of chunks.cuh, STATES (64, 128 or 256), REVERSE, OUTPUTS, SAVES, BLOCKS_PER_SM.
#include "chunks.cuh"

constexpr int BOXES = STATES / BOX_COLUMNS, WIDTH = STATES == 128 ? 128 : 64;  // the states of one MMA
constexpr int STATE_SUMS = STATES / 2, Y_SUMS = CHUNK / 2, OPERANDS = 4 * K_STEPS;

struct Params {
  Chunks chunks;
  Array x, B, C, y;      // (batch, step, head or group) of rows
  Array scores, steps;   // as prepare.cu writes them
  Array D;               // (head, channel), or absent
  Array initial, final;  // (sequence * head, channel) of rows, or absent
  Array saved;           // (slot, head, slice) of 64 x STATES
  Array aggregates;      // (sequence * head * slice, segment) of a value for each accumulator, and the decay's log
  i64 channels, states;
  Divisor slices, heads, segments, group_heads;
  i64 is_first_launch;
};

struct Stage {
  Box x, B[BOXES];
#if OUTPUTS
  Box C[BOXES], scores;
#endif
};

struct Shared {
  Stage stages[2];
  Steps steps[2];
  Series<INPUT> x, B, C, y, scores, saved;  // by chunk
  Series<float> tables;
  float skips[CHUNK];
  int last_rows;
};

// Turns the chunk's scores into the weights of its inputs, in place. A thread takes eight columns of four rows.
DEVICE void weigh_scores(Box& scores, const Steps& steps) {
  const int first_row = own_thread() / BOX_VECTORS, vector = own_thread() % BOX_VECTORS;
  float logs[8], dt[8];
  load_vector<8>(logs, steps.logs + 8 * vector);
  if (!REVERSE) load_vector<8>(dt, steps.dt + 8 * vector);
#pragma unroll
  for (int skipped = 0; skipped < CHUNK; skipped += WARPGROUP / BOX_VECTORS) {
    const int row = first_row + skipped, diagonal = row - 8 * vector;
    Values& own = (&scores.at(first_row, vector))[skipped * BOX_VECTORS];
    const Values given = own;
    const float row_log = steps.logs[row], row_dt = REVERSE ? steps.dt[row] : 0.f;
    float weights[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float weight =
          given[i] * (REVERSE ? row_dt : dt[i]) * fast_exp2(REVERSE ? logs[i] - row_log : row_log - logs[i]);
      weights[i] = (REVERSE ? i >= diagonal : i <= diagonal) ? weight : 0.f;
    }
    own = to_vector<INPUT, 8>(weights);
  }
}

// Each warp passes its 16 channels through its own columns of `box`, so that it stores whole sectors.
DEVICE void store_outputs(const float (&acc)[Y_SUMS], Box& box, INPUT* y, int pitch, int rows, int channels) {
  const int lane = own_lane(), first_vector = 2 * own_warp();
#pragma unroll
  for (int i = 0; i < Y_SUMS; i += 2)
    (&box.at(lane / 4, first_vector + i / 2 % 2))[i / 4 * 8 * BOX_VECTORS].word[lane % 4] =
        movmatrix(pack_pair<INPUT>(acc[i], acc[i + 1]));
  __syncwarp();
  const int vector = first_vector + lane % 2;
#pragma unroll
  for (int skipped = 0; skipped < CHUNK; skipped += WARP / 2) {
    const Values values = (&box.at(lane / 2, vector))[skipped * BOX_VECTORS];
    char* target = advance(reinterpret_cast<char*>(y + 8 * vector), lane / 2 + skipped, pitch * int(sizeof(INPUT)));
    if (lane / 2 + skipped < rows && 8 * vector < channels) store_words<4>(target, values.word);
  }
}

KERNEL(WARPGROUP, BLOCKS_PER_SM, Params) {
  Shared& shared = shared_memory<Shared>();
  u32 index = blockIdx.x;
  const int slice = p.slices.take(index), head = p.heads.take(index), segment = p.segments.take(index);
  u32 group = head;
  p.group_heads.take(group);
  const int first_channel = slice * CHUNK, channels = int(p.channels) - first_channel, segments = p.segments.value;
  const i64 state_row = i64(index) * p.heads.value + head;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  const Sequence sequence = p.chunks.sequences[index];
  const int count = ceil_div(sequence.end - sequence.start, CHUNK), share = (count + segments - 1) / segments;
  const int first = min(segment * share, count), end = min(first + share, count),
            first_slot = p.chunks.first_slot(sequence);
  const auto chunk_at = [&](int turn) { return REVERSE ? count - 1 - turn : turn; };
  const auto rows_in = [&](int chunk) { return chunk == count - 1 ? shared.last_rows : CHUNK; };
  if (threadIdx.x == 0) {
    const auto by_chunk = [&](const Array& array, int member, int column) {
      return Series<INPUT>{array.at<INPUT>(sequence.batch, sequence.start, member) + column, CHUNK * array.stride[1]};
    };
    shared.x = by_chunk(p.x, head, first_channel), shared.y = by_chunk(p.y, head, first_channel);
    shared.B = by_chunk(p.B, group, 0), shared.C = by_chunk(p.C, group, 0);
    shared.scores = {p.scores.at<INPUT>(first_slot, group, REVERSE), p.scores.stride[0]};
    shared.saved = {p.saved.at<INPUT>(first_slot, head, slice), p.saved.stride[0]};
    shared.tables = {p.steps.at<float>(first_slot, head), p.steps.stride[0]};
    shared.last_rows = sequence.end - sequence.start - i64(count - 1) * CHUNK;
  }
  __syncthreads();
  const auto load = [&](int turn) {
    const int chunk = chunk_at(turn), rows = rows_in(chunk);
    Stage& stage = shared.stages[turn % 2];
    load_steps(shared.steps[turn % 2], *reinterpret_cast<Steps*>(shared.tables[chunk]));
    load_boxes<1, WARPGROUP>(&stage.x, shared.x[chunk], p.x.stride[1], rows, channels);
    load_boxes<BOXES, WARPGROUP>(stage.B, shared.B[chunk], p.B.stride[1], rows, p.states);
#if OUTPUTS
    load_boxes<BOXES, WARPGROUP>(stage.C, shared.C[chunk], p.C.stride[1], rows, p.states);
    load_boxes<1, WARPGROUP>(&stage.scores, shared.scores[chunk], CHUNK, CHUNK, CHUNK);
#endif
    cp_async_commit();
  };
  if (first < end) load(first);

  const bool aggregates = !OUTPUTS && !SAVES && p.is_first_launch;
  float state[STATE_SUMS] = {}, total_log = 0.f;
  const int states = p.states;
  // Visits each pair of accumulators that the state has, with its place in an array.
  const auto for_state = [&](const Array& array, auto visit) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row_of(2 * half) >= channels) continue;
      float* row = array.at<float>(state_row, first_channel + row_of(2 * half)) + column_of(0);
#pragma unroll
      for (int j = 0; j < STATES / 8; ++j)
        if (8 * j < states) visit(state + 4 * j + 2 * half, row + 8 * j);
    }
  };
  const auto aggregate_of = [&](int own) { return p.aggregates.at<float>(state_row * p.slices.value + slice, own); };
  if (!aggregates && p.initial) for_state(p.initial, [](float* pair, float* at) { pair[0] = at[0], pair[1] = at[1]; });
#pragma unroll 1
  for (int earlier = 0; !aggregates && earlier < segment; ++earlier) {
    const float *own = aggregate_of(earlier), decay = fast_exp2(own[STATE_SUMS * WARPGROUP]);
#pragma unroll
    for (int i = 0; i < STATE_SUMS; ++i) state[i] = fmaf(state[i], decay, own[i * WARPGROUP + threadIdx.x]);
  }
#if OUTPUTS
  if (threadIdx.x < CHUNK)
    shared.skips[threadIdx.x] = p.D.load_or(0, head, first_channel + min(int(threadIdx.x), channels - 1));
#endif

#pragma unroll 1
  for (int turn = first; turn < end; ++turn) {
    await_boxes();
    if (turn + 1 < end) load(turn + 1);
    Stage& stage = shared.stages[turn % 2];
    const Steps& steps = shared.steps[turn % 2];
    const int chunk = chunk_at(turn);
    const float* to_state = REVERSE ? steps.entering : steps.leaving;
    const float decay = steps.entering[CHUNK - 1];
    total_log += steps.logs[CHUNK - 1];

#if OUTPUTS
    constexpr bool WEIGHS_DURING_MMAS = USES_WGMMA && STATES <= 128;  // which takes registers
    if (!WEIGHS_DURING_MMAS) weigh_scores(stage.scores, steps), __syncwarp();
#endif
    u32 x[OPERANDS], weighted[OPERANDS];
#pragma unroll
    for (int k = 0; k < K_STEPS; ++k) load_operand<true>(x + 4 * k, stage.x, k);
#pragma unroll
    for (int i = 0; i < OPERANDS; ++i) {
      float weights[2];
      load_vector<2>(weights, to_state + column_of(2 * i));
      weighted[i] = pack_pair<INPUT>(half_of(x[i], 0) * weights[0], half_of(x[i], 1) * weights[1]);
    }
    float y[Y_SUMS] = {};
#pragma unroll
    for (int part = 0; part < STATES / WIDTH; ++part) {
      if (part > 0) await_mmas(state, y), __syncwarp();  // one part at a time fits in the registers
      float* own = state + part * WIDTH / 2;
      u32 rounded[WIDTH / 4], *tiles = reinterpret_cast<u32*>(shared.saved[chunk]) + own_warp() * 2 * WARP + own_lane();
#pragma unroll
      for (int i = 0; i < WIDTH / 4; ++i) {
        rounded[i] = pack_pair<INPUT>(own[2 * i], own[2 * i + 1]), own[2 * i] *= decay, own[2 * i + 1] *= decay;
        if (SAVES) store_words<1>(tiles + (part * WIDTH / 8 + i / 2) * 8 * WARP + i % 2 * WARP, rounded + i);
      }
#if OUTPUTS
      begin_mmas(state, y, rounded, weighted);
#pragma unroll
      for (int k = 0; k < WIDTH / K_STEP; ++k)
        multiply<CHUNK, false>(y, rounded + 4 * k, stage.C + part * WIDTH / BOX_COLUMNS, k);
#else
      begin_mmas(state, weighted);
#endif
#pragma unroll
      for (int k = 0; k < K_STEPS; ++k)
        multiply<WIDTH, true>(own, weighted + 4 * k, stage.B + part * WIDTH / BOX_COLUMNS, k);
      commit_mmas();
    }
#if OUTPUTS
    if (WEIGHS_DURING_MMAS) weigh_scores(stage.scores, steps);
    if constexpr (USES_WGMMA) fence_proxy_async();
    __syncthreads();
    await_mmas(state, y);
    const float skips[] = {shared.skips[row_of(0)], shared.skips[row_of(2)]};
    const float* from_state = REVERSE ? steps.leaving : steps.entering;
#pragma unroll
    for (int k = 0; k < K_STEPS; ++k) load_operand<true>(x + 4 * k, stage.x, k);  // again, which saves registers
#pragma unroll
    for (int i = 0; i < Y_SUMS; i += 2) {
      float weights[2];
      load_vector<2>(weights, from_state + column_of(i));
#pragma unroll
      for (int j = 0; j < 2; ++j) y[i + j] = fmaf(y[i + j], weights[j], skips[i / 2 % 2] * half_of(x[i / 2], j));
    }
    begin_mmas(y, x);
#pragma unroll
    for (int k = 0; k < K_STEPS; ++k) multiply<CHUNK, false>(y, x + 4 * k, &stage.scores, k);
    commit_mmas();
    await_mmas(y);
    store_outputs(y, stage.x, shared.y[chunk], p.y.stride[1], rows_in(chunk), channels);
#else
    await_mmas(state);
#endif
  }

  if (aggregates) {
    float* own = aggregate_of(segment);
#pragma unroll
    for (int i = 0; i < STATE_SUMS; ++i) own[i * WARPGROUP + threadIdx.x] = state[i];
    if (threadIdx.x == 0) own[STATE_SUMS * WARPGROUP] = total_log;
  } else if (p.final && segment == segments - 1) {
    for_state(p.final, [](float* pair, float* at) { store_vector<2>(at, pair); });
  }
}
