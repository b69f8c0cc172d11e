// Persistent, warp-specialised W4A16 GEMM: Y = X W^T with W in NVFP4, computed as W X^T. With a table of `tiles` each
// group of rows has a matrix of its own, as experts do. Without, there is one matrix, and CTAs may split K.
//
// A work item is 256 rows of weights times up to ROWS rows of X. A producer warpgroup fills a STAGES-deep pipeline, 128
// values of K at a step, and sends each item's description along. X is as arrange.cu leaves it, in tiles of eight rows.
// Each of 16 consumer warps dequantises 16 rows of weights in registers. A consumer awaits its own MMAs before it
// dequantises again, since the other three on its scheduler keep the tensor core busy meanwhile. An item's mainloop is
// the narrowest that covers its rows, in multiples of 32.
//
// With ACTIVATES the result is an MLP's intermediate activations, already arranged for the next GEMM. Which rows of
// weights a warp takes is chosen so that its results lie side by side. K is a multiple of 64, and the outputs are even.
//
// Parameters: those of gemm.cuh, INPUT, OUTPUT, ACTIVATES, ROWS, STAGES, USES_WGMMA (on sm_90a; else mma.sync).
#include "gemm.cuh"
#include "hopper.cuh"

constexpr int WARPS = 16, PRODUCERS = 4 * WARP, THREADS = WARPS * WARP + PRODUCERS;
constexpr int WEIGHT_ROWS = WARPS * TILE_OUTPUTS, OUTPUTS = WEIGHT_ROWS / MATRICES;
constexpr int STEP = 128, STEP_BLOCKS = STEP / BLOCK, STEP_VECTORS = STEP / WORD_VALUES, ROW_MULTIPLE = 32;
constexpr int ROW_BYTES = STEP * sizeof(INPUT);  // of X, in a step
constexpr int SCALE_COPY = 4;                    // bytes
using Values = Vector<INPUT, WORD_VALUES>;

struct Params {
  Array x;      // (tile of eight rows, step, value)
  Array tiles;  // (1 + tile, 3): their number, and then each one's expert, first row and rows
  Matrix matrices[MATRICES];
  Array y;  // (row, output, part of K), or with ACTIVATES as `x`
  i64 rows, outputs, blocks, row_tiles, tile_rows, part_steps, ctas;
  Divisor output_tiles, parts;
};

struct Item {
  int expert, first_row, rows, first_output, part, steps;  // no steps mark the end
};

struct alignas(128) Stage {
  Values x[ROWS / TILE_ROWS][STEP_VECTORS][TILE_ROWS];
  Values code_rows[WEIGHT_ROWS][4];
  u16 scale_rows[WEIGHT_ROWS + WEIGHT_ROWS / 32][4];

  // Both layouts are against bank conflicts, for rows that lie two or four apart, and for those that lie 32 apart.
  DEVICE Values* codes(int row) { return code_rows[row ^ (row >> 1 ^ row >> 2) & 1]; }
  DEVICE u16* scales(int row) { return scale_rows[row + row / 32]; }
};

struct Shared {
  Stage stages[STAGES];
  Item items[STAGES];
  Mbarrier full[STAGES], empty[STAGES];
};

DEVICE Item item_at(const Params& p, u32 index) {
  Item item = {};
  item.first_output = p.output_tiles.take(index) * OUTPUTS, item.part = p.parts.take(index);
  if (index >= (p.tiles ? *p.tiles.at<int>(0) : int(p.row_tiles))) return item;
  const int steps = (int(p.blocks) + STEP_BLOCKS - 1) / STEP_BLOCKS;
  item.steps = min(steps - item.part * int(p.part_steps), int(p.part_steps));
  if (p.tiles) {
    const int* tile = p.tiles.at<int>(1 + index);
    item.expert = tile[0], item.first_row = tile[1], item.rows = tile[2];
  } else {
    item.first_row = index * int(p.tile_rows), item.rows = min(int(p.rows) - item.first_row, int(p.tile_rows));
  }
  return item;
}

// A producer thread's share of a step's codes or scales: SIZE bytes of every so many rows. Beyond them it writes zeros.
template <int SIZE, int BYTES_PER_BLOCK>
struct WeightLoader {
  static constexpr int COLUMNS = STEP_BLOCKS * BYTES_PER_BLOCK / SIZE, AT_ONCE = PRODUCERS / COLUMNS;
  static constexpr bool OF_CODES = BYTES_PER_BLOCK > 1;
  char* sources[MATRICES];

  DEVICE static int row() { return threadIdx.x % PRODUCERS / COLUMNS; }
  DEVICE static int column() { return threadIdx.x % COLUMNS * SIZE; }
  DEVICE static const Array& array(const Params& p, int i) {
    return OF_CODES ? p.matrices[i].codes : p.matrices[i].scales;
  }

  DEVICE WeightLoader(const Params& p, const Item& item, int block) {
#pragma unroll
    for (int i = 0; i < MATRICES; ++i)
      sources[i] = array(p, i).template at<char>(item.first_output + row(), 0, item.expert) + block * BYTES_PER_BLOCK + column();
  }

  DEVICE void copy(const Params& p, Stage& stage, int rows_left, int blocks_left) {
    char* first = OF_CODES ? reinterpret_cast<char*>(stage.codes(row())) : reinterpret_cast<char*>(stage.scales(row()));
    constexpr int APART = OF_CODES ? AT_ONCE * sizeof(Stage::code_rows[0]) : (AT_ONCE + AT_ONCE / 32) * STEP_BLOCKS;
    const int rows = column() < blocks_left * BYTES_PER_BLOCK ? rows_left - row() : 0;
#pragma unroll
    for (int n = 0; n < WEIGHT_ROWS / AT_ONCE; ++n) {
      const int i = n * AT_ONCE / OUTPUTS, skipped = n * AT_ONCE % OUTPUTS;
      cp_async<SIZE>(first + column() + n * APART, advance(sources[i], skipped, array(p, i).stride[0]), skipped < rows);
    }
#pragma unroll
    for (char*& source : sources) source += STEP_BLOCKS * BYTES_PER_BLOCK;
  }
};

DEVICE void producer(const Params& p, Shared& shared) {
  const int thread = threadIdx.x % PRODUCERS;
  u32 turn = 0;
  const auto await_room = [&] {
    if (turn >= STAGES) shared.empty[turn % STAGES].wait(turn / STAGES - 1);
  };
  for (u32 index = blockIdx.x;; index += u32(p.ctas)) {
    const Item item = item_at(p, index);
    await_room();
    if (thread == 0) shared.items[turn % STAGES] = item;
    if (item.steps == 0) {
      if (thread == 0) shared.full[turn % STAGES].arrive();
      shared.full[turn % STAGES].arrive_after_cp_async();
      return cp_async_commit(), cp_async_wait<0>();
    }
    const int first_step = item.part * int(p.part_steps), rows_left = int(p.outputs) - item.first_output;
    const int x_bytes = (item.rows + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS * ROW_BYTES;
    WeightLoader<VECTOR_BYTES, BLOCK_BYTES> codes(p, item, first_step * STEP_BLOCKS);
    WeightLoader<SCALE_COPY, 1> scales(p, item, first_step * STEP_BLOCKS);
    const INPUT* x = p.x.at<INPUT>(item.first_row / TILE_ROWS, first_step);
    int blocks_left = int(p.blocks) - first_step * STEP_BLOCKS;
#pragma unroll 1
    for (int steps = item.steps; steps > 0; --steps, ++turn, blocks_left -= STEP_BLOCKS, x += p.x.stride[1]) {
      await_room();
      Stage& stage = shared.stages[turn % STAGES];
      Mbarrier& full = shared.full[turn % STAGES];
      if constexpr (USES_WGMMA) {
        if (thread == 0) full.bulk_copy(stage.x, x, x_bytes);
      } else {
        for (int i = thread; i * VECTOR_BYTES < x_bytes; i += PRODUCERS) cp_async(stage.x[0][0] + i, x + i * WORD_VALUES);
        if (thread == 0) full.arrive();
      }
      codes.copy(p, stage, rows_left, blocks_left), scales.copy(p, stage, rows_left, blocks_left);
      full.arrive_after_cp_async();
    }
  }
}

// A lane's upper row of weights within the item. Its lower one is LOWER further.
constexpr int LOWER = ACTIVATES ? WEIGHT_ROWS / 2 : 1;
DEVICE int upper_row() {
  const int warp = threadIdx.x / WARP, group = lane_id() / 4;
  return ACTIVATES ? group / 2 * 32 + warp / 4 * 8 + warp % 4 + group % 2 * 4 : warp * TILE_OUTPUTS + 2 * group;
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
DEVICE void run_item(const Params& p, Shared& shared, const Item item, u32& turn) {
  if constexpr (N < ROWS)
    if (item.rows > N) return run_item<N + ROW_MULTIPLE>(p, shared, item, turn);
  float scales[2], acc[N / 2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int output = min(item.first_output + upper_row() + (MATRICES == 1 ? i * LOWER : 0), int(p.outputs) - 1);
    scales[i] = *p.matrices[i % MATRICES].global_scale.template at<float>(output, item.expert);
  }
  Stage& first = shared.stages[0];
  const Values* own_codes[] = {pinned_shared(first.codes(upper_row()) + lane_id() % 4),
                               pinned_shared(first.codes(upper_row() + LOWER) + lane_id() % 4)};
  const u16* own_scales = pinned_shared(first.scales(upper_row()) + lane_id() % 4);
#pragma unroll 1
  for (const u32 end = turn + item.steps; turn != end; ++turn) {
    Stage& stage = shared.stages[turn % STAGES];
    shared.full[turn % STAGES].wait(turn / STAGES);
    Fragment fragments[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 skipped = turn % STAGES * sizeof(Stage);
      const Values codes = own_codes[i][skipped / sizeof(Values)];
      fragments[i] = {{codes.word[0], codes.word[1], codes.word[2], codes.word[3]},
                      own_scales[skipped / sizeof(u16) + i * (LOWER + LOWER / 32) * 4]};
    }
    constexpr int BLOCKS = USES_WGMMA && N <= 64 ? FRAGMENT_BLOCKS : 1;  // as many as there are registers for
#pragma unroll
    for (int block = 0; block < FRAGMENT_BLOCKS; block += BLOCKS) multiply<N, BLOCKS>(acc, fragments, block, stage, item.rows);
    if constexpr (!USES_WGMMA) __syncwarp();
    if (lane_id() == 0) shared.empty[turn % STAGES].arrive();
  }
  scales[0] *= SCALED_UNIT, scales[1] *= SCALED_UNIT;
  if constexpr (ACTIVATES) store_activated<N>(p, item, acc, scales);
  else store_rows<N>(p, item, acc, scales);
}

DEVICE void consumer(const Params& p, Shared& shared) {
  for (u32 turn = 0;;) {
    shared.full[turn % STAGES].wait(turn / STAGES);
    Item item = shared.items[turn % STAGES];
    // The compiler has to know that these are the same in all lanes, or it serialises the WGMMAs.
    item.rows = __shfl_sync(ALL_LANES, item.rows, 0), item.steps = __shfl_sync(ALL_LANES, item.steps, 0);
    if (item.steps == 0) return;
    run_item<USES_WGMMA ? ROW_MULTIPLE : ROWS>(p, shared, item, turn);
  }
}

KERNEL(THREADS, 1, Params) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x < STAGES) shared.full[threadIdx.x].init(PRODUCERS + 1), shared.empty[threadIdx.x].init(WARPS);
  __syncthreads();
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (__shfl_sync(ALL_LANES, threadIdx.x / WARP, 0) >= WARPS) {
    if constexpr (USES_WGMMA) setmaxnreg_dec<32>();
    producer(p, shared);
  } else {
    if constexpr (USES_WGMMA) setmaxnreg_inc<112>();
    consumer(p, shared);
  }
}
