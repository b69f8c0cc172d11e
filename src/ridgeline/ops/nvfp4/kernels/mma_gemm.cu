// Several rows of activations times a 4-bit matrix, read in the checkpoint's own layout.
//
// Codes, scales and activations pass through a ring of stages in shared memory. The weights are the tensor core's
// 16-row operand, so eight rows of activations fill the other one. The order along K is free if both sides agree:
// a lane takes one whole block of two outputs, which needs one scale each, and the 16 activations that match. Warps
// divide K, and add their sums through shared memory at the end. f32 activations are split exactly into three bf16
// terms.
//
// Parameters: those of gemm.cuh, INPUT, OUTPUTS, ROWS, WARPS, STEPS (of 64 values, that a warp takes from a stage),
// STAGES, RESIDENT, ADMITS (whether the next kernel may start early).
#include "gemm.cuh"

constexpr bool SPLIT = SAME<INPUT, f32>;
using Half = Choose<SPLIT, bf16, INPUT>::Type;
constexpr int TERMS = SPLIT ? 3 : 1;

constexpr int THREADS = WARPS * WARP;
constexpr int STEP_BLOCKS = 4, MATRIX_LINES = OUTPUTS / MATRICES;
constexpr int OUTPUT_TILES = OUTPUTS / TILE_OUTPUTS, ROW_TILES = ROWS / TILE_ROWS;
constexpr int STAGE_BLOCKS = WARPS * STEPS * STEP_BLOCKS, X_BLOCK_BYTES = BLOCK * sizeof(INPUT);

// The lines that a warp reads at once must lie in different banks. Those of activations have the halves of their
// blocks swapped in turn, since copies are slow into lines that are padded by less than 32 bytes.
constexpr int CODE_PITCH = STAGE_BLOCKS * BLOCK_BYTES + 32, SCALE_PITCH = STAGE_BLOCKS | 16;
constexpr int X_PITCH = STAGE_BLOCKS * X_BLOCK_BYTES;
DEVICE int x_swap(int line) { return line % 2 * X_BLOCK_BYTES / 2; }

struct alignas(128) Stage {
  char codes[OUTPUTS][CODE_PITCH], x[ROWS][X_PITCH], scales[OUTPUTS][SCALE_PITCH];
};

union Shared {
  Stage stages[STAGES];
  Partials<WARPS, ROWS, OUTPUTS> partials;
};

constexpr int smaller(int a, int b) { return a < b ? a : b; }

// A thread's share of copying LINES lines, with UNIT bytes for each block, in pieces of SIZE bytes. Past the end of K
// or of the lines it writes zeros.
template <int LINES, int PITCH, int UNIT, int SIZE, bool SWAPS = false>
struct Copier {
  static constexpr int LINE_BYTES = STAGE_BLOCKS * UNIT, LINE_PIECES = LINE_BYTES / SIZE;
  // Threads cover as many lines as they can with 128 bytes of each, since a further line costs an address.
  static constexpr int COLUMNS = smaller(LINE_PIECES, THREADS / smaller(LINES, THREADS / (128 / SIZE)));
  static constexpr int AT_ONCE = THREADS / COLUMNS, ACROSS = LINE_PIECES / COLUMNS;
  static constexpr int COPIES = (LINES + AT_ONCE - 1) / AT_ONCE * ACROSS;
  const int line = threadIdx.x / COLUMNS, column = threadIdx.x % COLUMNS * SIZE;
  char *target, *source;
  int stride, lines_left, bytes_left;

  DEVICE Copier(char* first_stage, void* first_line, int stride, int lines, int blocks)
      : target(pinned_shared(first_stage + line * PITCH + (SWAPS ? column ^ x_swap(line) : column))),
        source(advance(static_cast<char*>(first_line), line, stride) + column),
        stride(stride),
        lines_left(lines - line),
        bytes_left(blocks * UNIT - column) {}

  // Starts a part of the next stage's copies. Of several `copiers`, each has its `turn` among the parts.
  DEVICE void copy(int stage, int part, int parts, int turn = 0, int copiers = 1) {
#pragma unroll
    for (int n = 0; n < COPIES; ++n) {
      const int i = n / ACROSS * AT_ONCE, at = n % ACROSS * COLUMNS * SIZE;
      if ((turn * COPIES + n) * parts / (copiers * COPIES) != part || (i + AT_ONCE > LINES && line + i >= LINES))
        continue;
      char *to = target + stage * int(sizeof(Stage)) + (i * PITCH + at), *from = advance(source, i, stride) + at;
      const bool exists = at < bytes_left && i < lines_left;
      if constexpr (SIZE == 1) *to = exists ? *from : 0;
      else copy_async<SIZE>(to, from, exists);
    }
    if (part == parts - 1) source += LINE_BYTES, bytes_left -= LINE_BYTES;
  }
};

struct MatrixCopier {
  Copier<MATRIX_LINES, CODE_PITCH, BLOCK_BYTES, GRAIN == 1 ? BLOCK_BYTES : VECTOR_BYTES> codes;
  Copier<MATRIX_LINES, SCALE_PITCH, 1, GRAIN> scales;

  DEVICE MatrixCopier(const Product& p, Stage& stage, int i, int first)
      : codes(stage.codes[i * MATRIX_LINES], p.matrices[i].codes.at<u8>(first), p.matrices[i].codes.stride[0],
              p.outputs - first, p.blocks),
        scales(stage.scales[i * MATRIX_LINES], p.matrices[i].scales.at<u8>(first), p.matrices[i].scales.stride[0],
               p.outputs - first, p.blocks) {}

  DEVICE void copy(int stage, int part, int parts, int turn) {
    codes.copy(stage, part, parts, turn, MATRICES), scales.copy(stage, part, parts, turn, MATRICES);
  }
};

// Where a lane's first operands lie in the first stage.
struct Operands {
  const char *codes, *scales, *x[2];
};

// Eight activations in the order of `spread`.
DEVICE void load_terms(u32 (&terms)[TERMS][WORD_PAIRS], const char* source) {
  if constexpr (SPLIT) {
    float rest[WORD_VALUES];
    load_vector<WORD_VALUES>(rest, reinterpret_cast<const f32*>(source));
#pragma unroll
    for (auto& term : terms) {
#pragma unroll
      for (int i = 0; i < WORD_PAIRS; ++i) term[i] = take_bf16(rest[i], rest[i + WORD_PAIRS]);
    }
  } else {
    const auto values = *reinterpret_cast<const Vector<Half, WORD_VALUES>*>(source);
    interleave(terms[0], values.word);
  }
}

using Sums = float[OUTPUT_TILES][ROW_TILES][4];

// Calls `meanwhile(part)` after each of its parts. Copies that all start at once hold up the reads behind them.
template <class Meanwhile>
DEVICE void add_step(Sums& sums, const Operands& at, int stage, int step, Meanwhile meanwhile) {
  const int skipped = stage * int(sizeof(Stage));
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
      codes[i][half] =
          *reinterpret_cast<const Codes*>(at.codes + skipped + step * STEP_BLOCKS * BLOCK_BYTES + line * CODE_PITCH);
      scales[half] = *reinterpret_cast<const u32*>(at.scales + skipped + step * STEP_BLOCKS + line * SCALE_PITCH);
    }
    factors[i] = scale_factors<Half>(scales[0], scales[1], selector);
  }
#pragma unroll
  for (int word = 0; word < 2; ++word) {
    u32 x[ROW_TILES][TERMS][WORD_PAIRS];
#pragma unroll
    for (int j = 0; j < ROW_TILES; ++j)
      load_terms(x[j], at.x[word] + skipped + step * STEP_BLOCKS * X_BLOCK_BYTES + j * TILE_ROWS * X_PITCH);
#pragma unroll
    for (int i = 0; i < OUTPUT_TILES; ++i) {
      u32 a[2][4];
      scaled_operands<Half>(a, codes[i][0].word[word], codes[i][1].word[word], factors[i]);
#pragma unroll
      for (int term = TERMS - 1; term >= 0; --term)
#pragma unroll
        for (int k = 0; k < 2; ++k)
#pragma unroll
          for (int j = 0; j < ROW_TILES; ++j)
            mma<Half>(sums[i][j], a[k][0], a[k][1], a[k][2], a[k][3], x[j][term][2 * k], x[j][term][2 * k + 1]);
      meanwhile((2 * step + word) * OUTPUT_TILES + i);
    }
  }
}

KERNEL(THREADS, RESIDENT, Product) {
  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / WARP, lane = lane_id();
  u32 tile = blockIdx.x;
  const int first_row = p.tiles.take(tile) * ROWS, first_output = tile * MATRIX_LINES;
  const int rows = p.rows - first_row, blocks = p.blocks;

  Stage& stage = shared.stages[0];
  MatrixCopier first(p, stage, 0, first_output), last = MATRICES > 1 ? MatrixCopier(p, stage, 1, first_output) : first;
  Copier<ROWS, X_PITCH, X_BLOCK_BYTES, VECTOR_BYTES, true> x(stage.x[0], p.x.at<INPUT>(first_row),
                                                             p.x.stride[0] * sizeof(INPUT), rows, blocks);
  const auto fill = [&](int index, int part, int parts) {
    first.copy(index, part, parts, 0);
    if constexpr (MATRICES > 1) last.copy(index, part, parts, 1);
    x.copy(index, part, parts);
    if (part == parts - 1) commit_copies();
  };
  const int line = lane / 4, warp_block = warp * STEPS * STEP_BLOCKS, own_block = warp_block + lane % STEP_BLOCKS;
  const auto own_x = [&](int word) {
    return pinned_shared(&stage.x[line][(2 * own_block + word) * X_BLOCK_BYTES / 2 ^ x_swap(line)]);
  };
  const Operands operands = {pinned_shared(&stage.codes[line][own_block * BLOCK_BYTES]),
                             pinned_shared(&stage.scales[line][warp_block]),
                             {own_x(0), own_x(1)}};
  await_earlier_kernels();
  if (ADMITS) admit_next_kernel();
#pragma unroll
  for (int i = 0; i < STAGES - 1; ++i) fill(i, 0, 1);
  const Storer<INPUT, OUTPUTS, THREADS> storer(p, first_output);

  Sums sums = {};
  for (int block = 0, full = 0, free = STAGES - 1; block < blocks; block += STAGE_BLOCKS) {
    await_copies<STAGES - 2>();
    __syncthreads();
    const auto refill = [&](int part) { fill(free, part, 2 * STEPS * OUTPUT_TILES); };
    Sums fresh = {};  // tensor cores truncate as they add, which f32 would show over a long sum
#pragma unroll
    for (int step = 0; step < STEPS; ++step) add_step(SPLIT ? fresh : sums, operands, full, step, refill);
#pragma unroll
    for (int n = 0; n < SPLIT * OUTPUT_TILES * ROW_TILES * 4; ++n) (&sums[0][0][0])[n] += (&fresh[0][0][0])[n];
    free = full, full = full == STAGES - 1 ? 0 : full + 1;
  }

  await_copies<0>();  // the last ones write zeros
  __syncthreads();
#pragma unroll
  for (int i = 0; i < OUTPUT_TILES; ++i)
#pragma unroll
    for (int j = 0; j < ROW_TILES; ++j) shared.partials.put(sums[i][j], warp, j * TILE_ROWS, i * TILE_OUTPUTS);
  __syncthreads();
  storer.store(p, shared.partials, first_row);
}
