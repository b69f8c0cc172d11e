// Persistent, warp-specialised W4A16 GEMM: Y = X W^T with W in NVFP4, computed as W X^T. With a table of `tiles` each
// group of rows has a matrix of its own, as experts do. Without, there is one matrix, and the CTAs may take equal
// shares of all tiles' steps (stream-K). combine.cu then adds each tile's parts.
//
// A work item is 256 rows of weights times up to ROWS rows of X. A producer warpgroup fills a STAGES-deep pipeline, 128
// values of K at a step, and sends each item's description along. X is as arrange.cu leaves it, in tiles of eight rows.
// Each of 16 consumer warps dequantises 16 rows of weights in registers. A consumer awaits its own MMAs before it
// dequantises again, since the other three on its scheduler keep the tensor core busy meanwhile. An item's mainloop is
// the narrowest that covers its rows, in multiples of 32.
//
// With ACTIVATES the result is an MLP's intermediate activations, already arranged for the next GEMM. Which rows of
// weights a warp takes is chosen so that its results lie side by side. The outputs are even, and GRAIN is 16 or 4.
//
// Parameters: those of gemm.cuh, INPUT, OUTPUT, ACTIVATES, ROWS, STAGES, USES_WGMMA (on sm_90a; else mma.sync).
#include "gemm.cuh"
#include "hopper.cuh"

constexpr int WARPS = 16, PRODUCERS = 4 * WARP, THREADS = WARPS * WARP + PRODUCERS;
constexpr int WEIGHT_ROWS = WARPS * TILE_OUTPUTS, OUTPUTS = WEIGHT_ROWS / MATRICES;
constexpr int STEP = 128, STEP_BLOCKS = STEP / BLOCK, STEP_VECTORS = STEP / WORD_VALUES, ROW_MULTIPLE = 32;
constexpr int ROW_BYTES = STEP * sizeof(INPUT);  // of X, in a step
constexpr int SCALE_STEPS = 4;                   // whose scales are copied at once: a sector of each row
constexpr bool STREAM_K = SAME<OUTPUT, f32>;
using Values = Vector<INPUT, WORD_VALUES>;

struct Params {
  Array x;      // (tile of eight rows, step, value)
  Array tiles;  // (1 + tile, 3): their number, and then each one's expert, first row and rows
  Matrix matrices[MATRICES];
  Array y;  // (row, output, part of K), or with ACTIVATES as `x`
  i64 rows, outputs, blocks, row_tiles, tile_rows, ctas;
  Divisor output_tiles, steps, share;  // a tile's steps, rounded up to even, and a CTA's under stream-K
};

struct Item {
  int expert, first_row, rows, first_output, part, first_step, steps;  // no steps mark the end
};

struct alignas(128) Stage {
  Values x[ROWS / TILE_ROWS][STEP_VECTORS][TILE_ROWS];
  Values code_rows[WEIGHT_ROWS][4];

  // Against bank conflicts, for rows that lie two or four apart.
  DEVICE Values* codes(int row) { return code_rows[row ^ (row >> 1 ^ row >> 2) & 1]; }
};

// By a lane's two rows, its warp, pairs of steps, its group of four lanes, the step of a pair, and its place in the
// group.
using Scales = u16[2][WARPS][SCALE_STEPS / 2][8][2][4];

// Each buffer of scales serves one step or more, so it is free whenever the stage of its first step is.
struct Shared {
  Stage stages[STAGES];
  Scales scales[STAGES];
  Item items[STAGES];
  Mbarrier full[STAGES], empty[STAGES];
};

// The upper row of weights of a group of four lanes, within the item. Their lower one is LOWER further.
constexpr int LOWER = ACTIVATES ? WEIGHT_ROWS / 2 : 1;
constexpr int upper_row(int warp, int group) {
  return ACTIVATES ? group / 2 * 32 + warp / 4 * 8 + warp % 4 + group % 2 * 4 : warp * TILE_OUTPUTS + 2 * group;
}
DEVICE int upper_row() { return upper_row(threadIdx.x / WARP, lane_id() / 4); }

// `position` counts steps through all tiles, and moves on to the CTA's next item.
DEVICE Item next_item(const Params& p, u32& position) {
  Item item = {};
  const u32 steps = p.steps.value, share = p.share.value, left = STREAM_K ? (blockIdx.x + 1) * share - position : steps;
  u32 index = position;
  const int first_step = p.steps.take(index);
  item.first_step = STREAM_K ? first_step : 0, item.first_output = p.output_tiles.take(index) * OUTPUTS;
  if (index >= (p.tiles ? *p.tiles.at<int>(0) : int(p.row_tiles))) return item;
  u32 first_cta = position - item.first_step;
  p.share.take(first_cta);
  item.part = STREAM_K ? blockIdx.x - first_cta : 0;
  item.steps = min((int(p.blocks) + STEP_BLOCKS - 1) / STEP_BLOCKS - item.first_step, int(left));
  position += STREAM_K ? min(steps - item.first_step, left) : u32(p.ctas) * steps;
  if (p.tiles) {
    const int* tile = p.tiles.at<int>(1 + index);
    item.expert = tile[0], item.first_row = tile[1], item.rows = tile[2];
  } else {
    item.first_row = index * int(p.tile_rows), item.rows = min(int(p.rows) - item.first_row, int(p.tile_rows));
  }
  return item;
}

// A producer thread's share of a step's codes. Beyond the matrix it writes zeros, as does `ScaleLoader`.
struct CodeLoader {
  static constexpr int AT_ONCE = PRODUCERS / 4;  // rows
  char* sources[MATRICES];

  DEVICE static int row() { return threadIdx.x % PRODUCERS / 4; }
  DEVICE static int block() { return threadIdx.x % 4 * FRAGMENT_BLOCKS; }

  DEVICE CodeLoader(const Params& p, const Item& item, int first_block) {
#pragma unroll
    for (int i = 0; i < MATRICES; ++i)
      sources[i] = p.matrices[i].codes.at<char>(item.first_output + row(), 0, item.expert) +
                   (first_block + block()) * BLOCK_BYTES;
  }

  DEVICE void copy(const Params& p, Stage& stage, int rows_left, int blocks_left) {
    Values* first = stage.codes(row()) + threadIdx.x % 4;
    const int rows = block() < blocks_left ? rows_left - row() : 0;
#pragma unroll
    for (int n = 0; n < WEIGHT_ROWS; n += AT_ONCE) {
      const int i = n / OUTPUTS, skipped = n % OUTPUTS;
      cp_async(first + 4 * n, advance(sources[i], skipped, p.matrices[i].codes.stride[0]), skipped < rows);
    }
#pragma unroll
    for (char*& source : sources) source += STEP_BLOCKS * BLOCK_BYTES;
  }
};

// The same for the scales of SCALE_STEPS steps. Copied a step at a time, they would cost more than the codes.
struct ScaleLoader {
  static constexpr int AT_ONCE = PRODUCERS / 16;  // warps whose rows are copied
  char* sources[MATRICES];

  DEVICE static int warp() { return threadIdx.x % PRODUCERS / 16; }
  DEVICE static int group() { return threadIdx.x / 2 % 8; }
  DEVICE static int block() { return threadIdx.x % 2 * VECTOR_BYTES; }

  DEVICE ScaleLoader(const Params& p, const Item& item, int first_block) {
#pragma unroll
    for (int i = 0; i < MATRICES; ++i)
      sources[i] = p.matrices[i].scales.at<char>(item.first_output + upper_row(warp(), group()), 0, item.expert) +
                   first_block + block();
  }

  DEVICE void copy(const Params& p, Scales& scales, int rows_left, int blocks_left) {
    const int rows = rows_left - upper_row(warp(), group());
#pragma unroll
    for (int n = 0; n < 2 * WARPS / AT_ONCE; ++n) {
      const int half = n % 2, warps = n / 2 * AT_ONCE, i = half % MATRICES;
      const int skipped = upper_row(warps, 0) + (MATRICES == 1 ? half * LOWER : 0);
      const char* source = advance(sources[i], skipped, p.matrices[i].scales.stride[0]);
      char* target = reinterpret_cast<char*>(scales[half][warp() + warps][threadIdx.x % 2][group()]);
#pragma unroll
      for (int at = 0; at < VECTOR_BYTES; at += GRAIN)
        cp_async<GRAIN>(target + at, source + at, skipped < rows && block() + at < blocks_left);
    }
#pragma unroll
    for (char*& source : sources) source += SCALE_STEPS * STEP_BLOCKS;
  }
};

DEVICE void producer(const Params& p, Shared& shared) {
  const int thread = threadIdx.x % PRODUCERS;
  u32 turn = 0, scale_turn = 0;
  const auto await_room = [&] {
    if (turn >= STAGES) shared.empty[turn % STAGES].wait(turn / STAGES - 1);
  };
  if (p.tiles) griddepcontrol_wait();
  for (u32 position = blockIdx.x * u32(STREAM_K ? p.share.value : p.steps.value);;) {
    const Item item = next_item(p, position);
    await_room();
    if (thread == 0) shared.items[turn % STAGES] = item;
    if (item.steps == 0) {
      if (thread == 0) shared.full[turn % STAGES].arrive();
      shared.full[turn % STAGES].arrive_after_cp_async();
      return cp_async_commit(), cp_async_wait<0>();
    }
    const int first_step = item.first_step, rows_left = int(p.outputs) - item.first_output;
    const int x_bytes = (item.rows + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS * ROW_BYTES;
    CodeLoader codes(p, item, first_step * STEP_BLOCKS);
    ScaleLoader scales(p, item, first_step * STEP_BLOCKS);
    const INPUT* x = p.x.at<INPUT>(item.first_row / TILE_ROWS, first_step);
    const auto load_weights = [&](int step, int stage) {
      const int blocks_left = int(p.blocks) - (first_step + step) * STEP_BLOCKS;
      codes.copy(p, shared.stages[stage], rows_left, blocks_left);
      if (step % SCALE_STEPS == 0) scales.copy(p, shared.scales[scale_turn++ % STAGES], rows_left, blocks_left);
      shared.full[stage].arrive_after_cp_async();
    };
    // arrange.cu has awaited whatever wrote the weights, so the first of them need not wait for it.
    const int early = USES_WGMMA && !ACTIVATES && turn == 0 ? min(item.steps, STAGES) : 0;
#pragma unroll 1
    for (int step = 0; step < early; ++step) load_weights(step, step);
    if (turn == 0) griddepcontrol_wait();
#pragma unroll 1
    for (int step = 0; step < item.steps; ++step, ++turn, x += p.x.stride[1]) {
      await_room();
      Values* target = shared.stages[turn % STAGES].x[0][0];
      if constexpr (USES_WGMMA) {
        if (thread == 0) shared.full[turn % STAGES].bulk_copy(target, x, x_bytes);
      } else {
#pragma unroll 1
        for (int i = thread; i * VECTOR_BYTES < x_bytes; i += PRODUCERS) cp_async(target + i, x + i * WORD_VALUES);
        if (thread == 0) shared.full[turn % STAGES].arrive();
      }
      if (step >= early) load_weights(step, turn % STAGES);
    }
  }
}

// Adds the MMAs of BLOCKS blocks of each of a lane's rows, from `first_block` on.
template <int N, int BLOCKS>
DEVICE void multiply(float* acc, const Fragment (&fragments)[2], int first_block, const Stage& stage, int rows) {
  const auto& [upper, lower] = fragments;
  u32 operands[2 * BLOCKS][2][4];
#pragma unroll
  for (int i = 0; i < 2 * BLOCKS; ++i) {
    const int block = first_block + i / 2, word = 2 * first_block + i;
    const u32 factors = scale_factors<INPUT>(upper.scales, lower.scales, scale_selector(block, 4 + block));
    scaled_operands<INPUT>(operands[i], upper.codes[word], lower.codes[word], factors);
  }
  const int first_vector = first_block * 2 * WORD_PAIRS;
  if constexpr (USES_WGMMA) {
#pragma unroll
    for (int i = 0; i < 16 * BLOCKS; ++i) fence_operand(operands[i / 8][i / 4 % 2][i % 4]);
    const u32 x = smem_descriptor_address(stage.x);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4 * BLOCKS; ++i)
      wgmma_rs<SAME<INPUT, f16>, N, TILE_ROWS, STEP_VECTORS * TILE_ROWS>(acc, operands[i / 2][i % 2],
                                                                         x + (first_vector + 2 * i) * TILE_ROWS);
    wgmma_commit();
    wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < N / 2; ++i) fence_operand(acc[i]);
  } else {
#pragma unroll
    for (int tile = 0; tile < N / TILE_ROWS; ++tile) {
      if (tile % 2 == 0 && tile * TILE_ROWS >= rows) break;
#pragma unroll
      for (int i = 0; i < 2 * BLOCKS; ++i) {
        u32 x[WORD_PAIRS];
        ldmatrix<false>(x, stage.x[tile][first_vector + i * WORD_PAIRS] + lane_id());
#pragma unroll
        for (int k = 0; k < 2; ++k) {
          const u32* a = operands[i][k];
          mma<INPUT>(acc + 4 * tile, a[0], a[1], a[2], a[3], x[2 * k], x[2 * k + 1]);
        }
      }
    }
  }
}

// Each half of a warp's rows is one vector of the next GEMM's operand, or with a gate both are.
template <int N>
DEVICE void store_activated(const Params& p, const Item& item, const float* acc, const float (&scales)[2]) {
#pragma unroll
  for (int half = 0; half < 2 / MATRICES; ++half) {
    const int step = item.first_output / STEP + half;
    if (step * STEP >= int(p.outputs)) break;
    u32* y = reinterpret_cast<u32*>(p.y.at<INPUT>(item.first_row / TILE_ROWS, step)) + threadIdx.x;
#pragma unroll
    for (int tile = 0; tile < N / TILE_ROWS; ++tile) {
      float pair[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float values[MATRICES];
#pragma unroll
        for (int i = 0; i < MATRICES; ++i) values[i] = acc[4 * tile + 2 * (half + i) + row] * scales[half + i];
        pair[row] = activated(values);
      }
      const u32 transposed = movmatrix(pack_pair<INPUT>(pair[0], pair[1]));
      if (tile * TILE_ROWS < item.rows) y[tile * WARPS * WARP] = transposed;
    }
  }
}

template <int N>
DEVICE void store_rows(const Params& p, const Item& item, const float* acc, const float (&scales)[2]) {
  const int output = item.first_output + upper_row(), own_row = lane_id() % 4 * 2;
  if (output >= int(p.outputs)) return;
  const float biases[] = {p.matrices[0].bias.load_or(0, output), p.matrices[0].bias.load_or(0, output + 1)};
  char* y = reinterpret_cast<char*>(p.y.at<OUTPUT>(item.first_row + own_row, output, item.part));
  const int pitch = int(p.y.stride[0]) * sizeof(OUTPUT), rows = item.rows - own_row;
#pragma unroll
  for (int i = 0; i < N / 4; ++i) {
    const int row = i / 2 * TILE_ROWS + i % 2, at = i / 2 * 4 + i % 2;
    const float pair[] = {fmaf(acc[at], scales[0], biases[0]), fmaf(acc[at + 2], scales[1], biases[1])};
    const auto words = to_vector<OUTPUT, 2>(pair);
    if (row < rows) store_words<sizeof(OUTPUT) / 2>(advance(y, row, pitch), words.word);
  }
}

template <int N>
DEVICE void run_item(const Params& p, Shared& shared, const Item item, u32& turn, u32& scale_turn) {
  if constexpr (N < ROWS)
    if (item.rows > N) return run_item<N + ROW_MULTIPLE>(p, shared, item, turn, scale_turn);
  float scales[2], acc[N / 2] = {};
  const auto load_scales = [&] {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int output = min(item.first_output + upper_row() + (MATRICES == 1 ? i * LOWER : 0), int(p.outputs) - 1);
      scales[i] = *p.matrices[i % MATRICES].global_scale.template at<float>(output, item.expert);
    }
  };
  if (USES_WGMMA) load_scales();  // the others have no registers to hold them meanwhile
  Stage& first = shared.stages[0];
  const Values* own_codes[] = {pinned_shared(first.codes(upper_row()) + lane_id() % 4),
                               pinned_shared(first.codes(upper_row() + LOWER) + lane_id() % 4)};
  const u16* own_scales = pinned_shared(&shared.scales[0][0][threadIdx.x / WARP][0][lane_id() / 4][0][lane_id() % 4]);
#pragma unroll 1
  for (u32 step = 0; step < item.steps; ++step, ++turn) {
    Stage& stage = shared.stages[turn % STAGES];
    shared.full[turn % STAGES].wait(turn / STAGES);
    const u32 buffer = (scale_turn + step / SCALE_STEPS) % STAGES;
    const u16* step_scales =
        reinterpret_cast<const Scales*>(own_scales)[buffer][0][0][step % SCALE_STEPS / 2][0][step % 2];
    Fragment fragments[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Values codes = own_codes[i][turn % STAGES * (sizeof(Stage) / sizeof(Values))];
      fragments[i] = {{codes.word[0], codes.word[1], codes.word[2], codes.word[3]},
                      step_scales[i * sizeof(Scales) / 4]};
    }
    constexpr int BLOCKS = USES_WGMMA && N <= 64 ? FRAGMENT_BLOCKS : 1;  // as many as there are registers for
#pragma unroll
    for (int block = 0; block < FRAGMENT_BLOCKS; block += BLOCKS)
      multiply<N, BLOCKS>(acc, fragments, block, stage, item.rows);
    shared.empty[turn % STAGES].arrive();  // each lane, since an arrival orders only its own reads
  }
  scale_turn += (item.steps + SCALE_STEPS - 1) / SCALE_STEPS;
  if (!USES_WGMMA) load_scales();
  scales[0] *= SCALED_UNIT, scales[1] *= SCALED_UNIT;
  if constexpr (ACTIVATES) store_activated<N>(p, item, acc, scales);
  else store_rows<N>(p, item, acc, scales);
}

DEVICE void consumer(const Params& p, Shared& shared) {
  for (u32 turn = 0, scale_turn = 0;;) {
    shared.full[turn % STAGES].wait(turn / STAGES);
    Item item = shared.items[turn % STAGES];
    // The compiler has to know that these are the same in all lanes, or it serialises the WGMMAs.
    item.rows = __shfl_sync(ALL_LANES, item.rows, 0), item.steps = __shfl_sync(ALL_LANES, item.steps, 0);
    if (item.steps == 0) return;
    run_item<USES_WGMMA ? ROW_MULTIPLE : ROWS>(p, shared, item, turn, scale_turn);
  }
}

KERNEL(THREADS, 1, Params) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x < STAGES) shared.full[threadIdx.x].init(PRODUCERS + 1), shared.empty[threadIdx.x].init(WARPS * WARP);
  __syncthreads();
  if (__shfl_sync(ALL_LANES, threadIdx.x / WARP, 0) >= WARPS) {
    if constexpr (USES_WGMMA) setmaxnreg_dec<32>();
    producer(p, shared);
  } else {
    if constexpr (USES_WGMMA) setmaxnreg_inc<112>();
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();
    consumer(p, shared);
  }
}
