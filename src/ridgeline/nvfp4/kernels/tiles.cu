// Several rows of activations times a 4-bit matrix, read in the checkpoint's own layout.
//
// Codes, scales and activations pass through a ring of stages in shared memory. The weights are the tensor core's
// 16-row operand, so eight rows of activations fill the other one. The order along K is free if both sides agree:
// a lane takes one whole block of two outputs, which needs one scale each, and the 16 activations that match. Warps
// divide the outputs, the rows and K, and those that divide K add their sums through shared memory at the end.
// f32 activations are split exactly into three bf16 terms.
//
// Parameters: INPUT, GRAIN, STAGES, STEPS (of 64 values, that a warp takes from a stage), OUTPUT_TILES (of 16) and
// ROW_TILES (of 8) for each warp, and OUTPUT_WARPS, ROW_WARPS and K_WARPS.
#include "product.cuh"

constexpr bool SPLIT = SAME<INPUT, f32>;
using Half = Choose<SPLIT, bf16, INPUT>::Type;
constexpr int TERMS = SPLIT ? 3 : 1;

constexpr int THREADS = OUTPUT_WARPS * ROW_WARPS * K_WARPS * WARP;
constexpr int TILE_OUTPUTS = 16, TILE_ROWS = 8, STEP_BLOCKS = 4;
constexpr int OUTPUTS = OUTPUT_WARPS * OUTPUT_TILES * TILE_OUTPUTS, ROWS = ROW_WARPS * ROW_TILES * TILE_ROWS;
constexpr int STAGE_BLOCKS = K_WARPS * STEPS * STEP_BLOCKS, X_BLOCK_BYTES = BLOCK * sizeof(INPUT);

// The padding spreads the lines that a warp reads at once over the banks.
constexpr int CODE_PITCH = STAGE_BLOCKS * BLOCK_BYTES + 32, SCALE_PITCH = STAGE_BLOCKS | 16;
constexpr int X_PITCH = STAGE_BLOCKS * X_BLOCK_BYTES + 16;

struct alignas(VECTOR_BYTES) Stage {
  char codes[OUTPUTS][CODE_PITCH], scales[OUTPUTS][SCALE_PITCH], x[ROWS][X_PITCH];
};

union Shared {
  Stage stages[STAGES];
  float sums[K_WARPS][ROWS][OUTPUTS + 4];
};

// A thread's share of copying LINES lines, with UNIT bytes for each block, in pieces of SIZE bytes. Past the end of K
// or of the lines it writes zeros.
template <int LINES, int UNIT, int SIZE, int PITCH>
struct Copier {
  static constexpr int LINE_BYTES = STAGE_BLOCKS * UNIT;
  static constexpr int COLUMNS = LINE_BYTES / SIZE < THREADS ? LINE_BYTES / SIZE : THREADS, AT_ONCE = THREADS / COLUMNS;
  const int line = threadIdx.x / COLUMNS, column = threadIdx.x % COLUMNS * SIZE;
  char *target, *source;
  int stride, lines_left, bytes_left;

  DEVICE Copier(char (*first_stage)[PITCH], void* first_line, int stride, int lines, int blocks)
      : target(pinned_shared(&first_stage[line][column])),
        source(advance(static_cast<char*>(first_line), line, stride) + column),
        stride(stride),
        lines_left(lines - line),
        bytes_left(blocks * UNIT - column) {}

  DEVICE void copy_next(int stage) {
#pragma unroll
    for (int at = 0; at < LINE_BYTES; at += COLUMNS * SIZE) {
      const int existing = at < bytes_left ? lines_left : 0;
#pragma unroll
      for (int i = 0; i < LINES; i += AT_ONCE) {
        if (i + AT_ONCE > LINES && line + i >= LINES) break;
        char *to = target + stage * int(sizeof(Stage)) + (i * PITCH + at), *from = advance(source, i, stride) + at;
        if constexpr (SIZE == 1) *to = i < existing ? *from : 0;
        else copy_async<SIZE>(to, from, i < existing);
      }
    }
    source += LINE_BYTES, bytes_left -= LINE_BYTES;
  }
};

// Where a lane's first operands lie in a stage.
struct Operands {
  const char *codes, *scales, *x;

  DEVICE Operands after(int stages, int steps) const {
    const int skipped = stages * int(sizeof(Stage)), blocks = steps * STEP_BLOCKS;
    return {codes + skipped + blocks * BLOCK_BYTES, scales + skipped + blocks, x + skipped + blocks * X_BLOCK_BYTES};
  }
};

// Eight activations in the order of `spread`.
DEVICE void load_terms(u32 (&terms)[TERMS][WORD_PAIRS], const char* source) {
  if constexpr (SPLIT) {
    float rest[WORD_VALUES];
    load_vector<WORD_VALUES>(rest, reinterpret_cast<const f32*>(source));
#pragma unroll
    for (auto& term : terms) {
#pragma unroll
      for (int i = 0; i < WORD_PAIRS; ++i) {
        float &low = rest[i], &high = rest[i + WORD_PAIRS];
        term[i] = __byte_perm(__float_as_uint(low), __float_as_uint(high), HIGH_HALVES);
        low -= low_bf16(term[i]), high -= high_bf16(term[i]);
      }
    }
  } else {
    const auto values = *reinterpret_cast<const Vector<Half, WORD_VALUES>*>(source);
    interleave(terms[0], values.word);
  }
}

using Sums = float[OUTPUT_TILES][ROW_TILES][4];

DEVICE void add_step(Sums& sums, const Operands& at) {
  using Codes = Vector<f32, 2>;
  const u32 selector = scale_selector(lane_id() % STEP_BLOCKS, 4 + lane_id() % STEP_BLOCKS);
  Codes codes[OUTPUT_TILES][2];
  u32 factors[OUTPUT_TILES];
#pragma unroll
  for (int i = 0; i < OUTPUT_TILES; ++i) {
    u32 scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int line = i * TILE_OUTPUTS + half * TILE_OUTPUTS / 2;
      codes[i][half] = *reinterpret_cast<const Codes*>(at.codes + line * CODE_PITCH);
      scales[half] = *reinterpret_cast<const u32*>(at.scales + line * SCALE_PITCH);
    }
    factors[i] = scale_factors<Half>(scales[0], scales[1], selector);
  }
#pragma unroll
  for (int word = 0; word < 2; ++word) {
    u32 x[ROW_TILES][TERMS][WORD_PAIRS];
#pragma unroll
    for (int j = 0; j < ROW_TILES; ++j)
      load_terms(x[j], at.x + j * TILE_ROWS * X_PITCH + word * X_BLOCK_BYTES / 2);
#pragma unroll
    for (int i = 0; i < OUTPUT_TILES; ++i) {
      u32 upper[WORD_PAIRS], lower[WORD_PAIRS];
      spread<Half>(upper, codes[i][0].word[word]);
      spread<Half>(lower, codes[i][1].word[word]);
#pragma unroll
      for (int k = 0; k < WORD_PAIRS; ++k) {
        upper[k] = multiply_pairs<Half>(upper[k], repeat_half<false>(factors[i]));
        lower[k] = multiply_pairs<Half>(lower[k], repeat_half<true>(factors[i]));
      }
#pragma unroll
      for (int term = TERMS - 1; term >= 0; --term)
#pragma unroll
        for (int k = 0; k < WORD_PAIRS; k += 2)
#pragma unroll
          for (int j = 0; j < ROW_TILES; ++j)
            mma<Half>(sums[i][j], upper[k], lower[k], upper[k + 1], lower[k + 1], x[j][term][k], x[j][term][k + 1]);
    }
  }
}

template <class Visit>
DEVICE void for_each_sum(Visit visit) {
#pragma unroll
  for (int n = 0; n < OUTPUT_TILES * ROW_TILES * 4; ++n) visit(n / 4 / ROW_TILES, n / 4 % ROW_TILES, n % 4);
}

KERNEL(THREADS, RESIDENT, Product) {
  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / WARP, lane = lane_id(), k_warp = warp % K_WARPS;
  const int own_output = warp / K_WARPS % OUTPUT_WARPS * OUTPUT_TILES * TILE_OUTPUTS + lane / 4;
  const int warp_row = warp / K_WARPS / OUTPUT_WARPS * ROW_TILES * TILE_ROWS;
  u32 tile = blockIdx.x;
  const int first_row = p.tiles.take(tile) * ROWS, first_output = tile * OUTPUTS;
  const int rows = p.rows - first_row, outputs = p.outputs - first_output, blocks = p.blocks;

  Stage& stage = shared.stages[0];
  Copier<OUTPUTS, BLOCK_BYTES, GRAIN == 1 ? BLOCK_BYTES : VECTOR_BYTES, CODE_PITCH> codes(
      stage.codes, p.codes.at<u8>(first_output), p.codes.stride[0], outputs, blocks);
  Copier<OUTPUTS, 1, GRAIN, SCALE_PITCH> scales(stage.scales, p.scales.at<u8>(first_output), p.scales.stride[0], outputs, blocks);
  Copier<ROWS, X_BLOCK_BYTES, VECTOR_BYTES, X_PITCH> x(stage.x, p.x.at<INPUT>(first_row), p.x.stride[0] * sizeof(INPUT), rows, blocks);
  const auto fill = [&](int index, int first_block) {
    if (first_block < blocks) codes.copy_next(index), scales.copy_next(index), x.copy_next(index);
    commit_copies();
  };
  const int warp_block = k_warp * STEPS * STEP_BLOCKS, own_block = warp_block + lane % STEP_BLOCKS;
  const Operands operands = {pinned_shared(&stage.codes[own_output][own_block * BLOCK_BYTES]),
                             pinned_shared(&stage.scales[own_output][warp_block]),
                             pinned_shared(&stage.x[warp_row + lane / 4][own_block * X_BLOCK_BYTES])};
  start(p, first_output, first_row == 0 ? OUTPUTS : 0, 0);
#pragma unroll
  for (int i = 0; i < STAGES - 1; ++i) fill(i, i * STAGE_BLOCKS);
  const int output = threadIdx.x % OUTPUTS;  // that this thread stores
  float global_scale = 0, bias = 0;
  if (output < outputs) {
    global_scale = *p.global_scale.at<float>(first_output + output) * SCALED_UNIT;
    bias = p.bias.load_or(0, first_output + output);
  }

  Sums sums = {};
  for (int block = 0, full = 0, free = STAGES - 1; block < blocks; block += STAGE_BLOCKS) {
    await_copies<STAGES - 2>();
    __syncthreads();
    fill(free, block + (STAGES - 1) * STAGE_BLOCKS);
    Sums fresh = {};  // tensor cores truncate as they add, which f32 would show over a long sum
#pragma unroll
    for (int step = 0; step < STEPS; ++step) add_step(SPLIT ? fresh : sums, operands.after(full, step));
    if constexpr (SPLIT) for_each_sum([&](int i, int j, int k) { sums[i][j][k] += fresh[i][j][k]; });
    free = full, full = full == STAGES - 1 ? 0 : full + 1;
  }

  __syncthreads();
  for_each_sum([&](int i, int j, int k) {
    const int row = warp_row + j * TILE_ROWS + lane % 4 * 2 + k % 2;
    shared.sums[k_warp][row][own_output + i * TILE_OUTPUTS + k / 2 * TILE_OUTPUTS / 2] = sums[i][j][k];
  });
  __syncthreads();
  constexpr int ROWS_AT_ONCE = THREADS / OUTPUTS;
  if (output >= outputs || threadIdx.x >= ROWS_AT_ONCE * OUTPUTS) return;
#pragma unroll 4
  for (int row = threadIdx.x / OUTPUTS; row < min(rows, ROWS); row += ROWS_AT_ONCE) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < K_WARPS; ++i) sum += shared.sums[i][row][output];
    *p.y.at<INPUT>(first_row + row, first_output + output) = narrow<INPUT>(sum * global_scale + bias);
  }
}
