// Weight-only (W4A16) GEMM with mma.sync, for a few dozen rows: Y = X W^T, with W in NVFP4 in the checkpoint's own
// layout and dequantised in registers.
//
// Codes, scales and activations pass through a multistage cp.async pipeline. The weights are the MMA's 16-row operand,
// so eight rows of activations fill the other one. The order along K is free if both sides agree: a lane takes one
// whole block of two outputs, which needs one scale each, and the 16 activations that match. Warps divide K (sliced-K),
// and add their accumulators through shared memory at the end. f32 activations are split exactly into three bf16 terms.
//
// Parameters: those of gemm.cuh, INPUT, OUTPUTS, ROWS, WARPS, STEPS (of 64 values, that a warp takes from a stage),
// STAGES, BLOCKS_PER_SM, LAUNCHES_DEPENDENTS (whether the next kernel may start early, by PDL).
#include "gemm.cuh"

constexpr bool SPLIT = SAME<INPUT, f32>;
using Half = Choose<SPLIT, bf16, INPUT>::Type;
constexpr int TERMS = SPLIT ? 3 : 1;

constexpr int THREADS = WARPS * WARP;
constexpr int STEP_BLOCKS = 4, MATRIX_ROWS = OUTPUTS / MATRICES;
constexpr int OUTPUT_TILES = OUTPUTS / TILE_OUTPUTS, ROW_TILES = ROWS / TILE_ROWS;
constexpr int STAGE_BLOCKS = WARPS * STEPS * STEP_BLOCKS, X_BLOCK_BYTES = BLOCK * sizeof(INPUT);

// The rows that a warp reads at once must lie in different banks. Those of activations have the halves of their
// blocks swapped in turn, since copies are slow into rows that are padded by less than 32 bytes.
constexpr int CODE_PITCH = STAGE_BLOCKS * BLOCK_BYTES + 32, SCALE_PITCH = STAGE_BLOCKS | 16;
constexpr int X_PITCH = STAGE_BLOCKS * X_BLOCK_BYTES;
DEVICE int x_swap(int matrix_row) { return matrix_row % 2 * X_BLOCK_BYTES / 2; }

struct alignas(128) Stage {
  char codes[OUTPUTS][CODE_PITCH], x[ROWS][X_PITCH], scales[OUTPUTS][SCALE_PITCH];
};

union Shared {
  Stage stages[STAGES];
  Partials<WARPS, ROWS, OUTPUTS> partials;
};

constexpr int smaller(int a, int b) { return a < b ? a : b; }

// A thread's share of copying TILE_HEIGHT rows, with BYTES_PER_BLOCK bytes for each block, in fragments of SIZE bytes.
// Past the end of K or of the rows it writes zeros.
template <int TILE_HEIGHT, int PITCH, int BYTES_PER_BLOCK, int SIZE, bool SWAPS = false>
struct TileLoader {
  static constexpr int ROW_BYTES = STAGE_BLOCKS * BYTES_PER_BLOCK, ROW_FRAGMENTS = ROW_BYTES / SIZE;
  // Threads cover as many rows as they can with 128 bytes of each, since a further row costs an address.
  static constexpr int COLUMNS = smaller(ROW_FRAGMENTS, THREADS / smaller(TILE_HEIGHT, THREADS / (128 / SIZE)));
  static constexpr int AT_ONCE = THREADS / COLUMNS, ACROSS = ROW_FRAGMENTS / COLUMNS;
  static constexpr int COPIES = (TILE_HEIGHT + AT_ONCE - 1) / AT_ONCE * ACROSS;
  const int matrix_row = threadIdx.x / COLUMNS, column = threadIdx.x % COLUMNS * SIZE;
  char *target, *source;
  int stride, rows_left, bytes_left;

  DEVICE TileLoader(char* first_stage, void* first_row, int stride, int weight_rows, int blocks)
      : target(pinned_shared(first_stage + matrix_row * PITCH + (SWAPS ? column ^ x_swap(matrix_row) : column))),
        source(advance(static_cast<char*>(first_row), matrix_row, stride) + column),
        stride(stride),
        rows_left(weight_rows - matrix_row),
        bytes_left(blocks * BYTES_PER_BLOCK - column) {}

  // Starts a part of the next stage's copies. Of several `loaders`, each has its `turn` among the parts.
  DEVICE void copy(int stage, int part, int parts, int turn = 0, int loaders = 1) {
#pragma unroll
    for (int n = 0; n < COPIES; ++n) {
      const int i = n / ACROSS * AT_ONCE, at = n % ACROSS * COLUMNS * SIZE;
      if ((turn * COPIES + n) * parts / (loaders * COPIES) != part ||
          (i + AT_ONCE > TILE_HEIGHT && matrix_row + i >= TILE_HEIGHT))
        continue;
      char *to = target + stage * int(sizeof(Stage)) + (i * PITCH + at), *from = advance(source, i, stride) + at;
      const bool exists = at < bytes_left && i < rows_left;
      if constexpr (SIZE == 1) *to = exists ? *from : 0;
      else cp_async<SIZE>(to, from, exists);
    }
    if (part == parts - 1) source += ROW_BYTES, bytes_left -= ROW_BYTES;
  }
};

struct MatrixLoader {
  TileLoader<MATRIX_ROWS, CODE_PITCH, BLOCK_BYTES, GRAIN == 1 ? BLOCK_BYTES : VECTOR_BYTES> codes;
  TileLoader<MATRIX_ROWS, SCALE_PITCH, 1, GRAIN> scales;

  DEVICE MatrixLoader(const GemmParams& p, Stage& stage, int i, int first)
      : codes(stage.codes[i * MATRIX_ROWS], p.matrices[i].codes.at<u8>(first), p.matrices[i].codes.stride[0],
              p.outputs - first, p.blocks),
        scales(stage.scales[i * MATRIX_ROWS], p.matrices[i].scales.at<u8>(first), p.matrices[i].scales.stride[0],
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

using Accumulators = float[OUTPUT_TILES][ROW_TILES][4];

// Calls `meanwhile(part)` after each of its parts. Copies that all start at once hold up the reads behind them.
template <class Meanwhile>
DEVICE void add_step(Accumulators& acc, const Operands& at, int stage, int step, Meanwhile meanwhile) {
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
      const int matrix_row = i * TILE_OUTPUTS + half * TILE_OUTPUTS / 2;
      codes[i][half] = *reinterpret_cast<const Codes*>(at.codes + skipped + step * STEP_BLOCKS * BLOCK_BYTES +
                                                       matrix_row * CODE_PITCH);
      scales[half] = *reinterpret_cast<const u32*>(at.scales + skipped + step * STEP_BLOCKS + matrix_row * SCALE_PITCH);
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
            mma<Half>(acc[i][j], a[k][0], a[k][1], a[k][2], a[k][3], x[j][term][2 * k], x[j][term][2 * k + 1]);
      meanwhile((2 * step + word) * OUTPUT_TILES + i);
    }
  }
}

KERNEL(THREADS, BLOCKS_PER_SM, GemmParams) {
  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / WARP, lane = lane_id();
  u32 tile = blockIdx.x;
  const int first_row = p.tiles.take(tile) * ROWS, first_output = tile * MATRIX_ROWS;
  const int rows = p.rows - first_row, blocks = p.blocks;

  Stage& stage = shared.stages[0];
  MatrixLoader first(p, stage, 0, first_output), last = MATRICES > 1 ? MatrixLoader(p, stage, 1, first_output) : first;
  TileLoader<ROWS, X_PITCH, X_BLOCK_BYTES, VECTOR_BYTES, true> x(stage.x[0], p.x.at<INPUT>(first_row),
                                                                 p.x.stride[0] * sizeof(INPUT), rows, blocks);
  const auto fill = [&](int index, int part, int parts) {
    first.copy(index, part, parts, 0);
    if constexpr (MATRICES > 1) last.copy(index, part, parts, 1);
    x.copy(index, part, parts);
    if (part == parts - 1) cp_async_commit();
  };
  const int matrix_row = lane / 4, warp_block = warp * STEPS * STEP_BLOCKS, own_block = warp_block + lane % STEP_BLOCKS;
  const auto own_x = [&](int word) {
    return pinned_shared(&stage.x[matrix_row][(2 * own_block + word) * X_BLOCK_BYTES / 2 ^ x_swap(matrix_row)]);
  };
  const Operands operands = {pinned_shared(&stage.codes[matrix_row][own_block * BLOCK_BYTES]),
                             pinned_shared(&stage.scales[matrix_row][warp_block]),
                             {own_x(0), own_x(1)}};
  griddepcontrol_wait();
  if (LAUNCHES_DEPENDENTS) griddepcontrol_launch_dependents();
#pragma unroll
  for (int i = 0; i < STAGES - 1; ++i) fill(i, 0, 1);
  const Storer<INPUT, OUTPUTS, THREADS> storer(p, first_output);

  Accumulators acc = {};
  for (int block = 0, full = 0, free = STAGES - 1; block < blocks; block += STAGE_BLOCKS) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    const auto refill = [&](int part) { fill(free, part, 2 * STEPS * OUTPUT_TILES); };
    Accumulators fresh = {};  // tensor cores truncate as they add, which f32 would show over a long sum
#pragma unroll
    for (int step = 0; step < STEPS; ++step) add_step(SPLIT ? fresh : acc, operands, full, step, refill);
#pragma unroll
    for (int n = 0; n < (SPLIT ? OUTPUT_TILES * ROW_TILES * 4 : 0); ++n) (&acc[0][0][0])[n] += (&fresh[0][0][0])[n];
    free = full, full = full == STAGES - 1 ? 0 : full + 1;
  }

  cp_async_wait<0>();  // the last ones write zeros
  __syncthreads();
#pragma unroll
  for (int i = 0; i < OUTPUT_TILES; ++i)
#pragma unroll
    for (int j = 0; j < ROW_TILES; ++j) shared.partials.put(acc[i][j], warp, j * TILE_ROWS, i * TILE_OUTPUTS);
  __syncthreads();
  storer.store(p, shared.partials, first_row);
}
