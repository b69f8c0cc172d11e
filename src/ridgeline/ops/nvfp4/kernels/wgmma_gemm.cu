// Many rows of activations times a 4-bit matrix, on Hopper's warpgroup products.
//
// The weights go from the checkpoint's layout straight to registers, 16 bytes a lane, and are decoded there while the
// last products run. The tensor cores read the activations from shared memory, in the order that this gives K:
// arrange.cu has prepared that, so one bulk copy fills a stage. Warpgroups divide the outputs and K, and those that
// divide K add their sums through shared memory at the end.
//
// Parameters: those of gemm.cuh, INPUT, OUTPUTS and ROWS (multiples of 64), K_GROUPS, STAGES, DEPTH (steps of
// weights in flight).
#include "hopper.cuh"
#include "gemm.cuh"

constexpr int OUTPUT_WARPS = OUTPUTS / TILE_OUTPUTS, WARPS = OUTPUT_WARPS * K_GROUPS, THREADS = WARPS * WARP;
constexpr int STEP_BLOCKS = 4 * PIECE_BLOCKS, STAGE_BLOCKS = K_GROUPS * STEP_BLOCKS;
constexpr int PRODUCT_ROWS = 64;
static_assert(STAGES % DEPTH == 0 && STAGES <= WARPS);
constexpr int LAG = STAGES > 3 ? 2 : 1;  // turns after which a stage is filled again, by when few warps still need it

// For each warpgroup along K: 16 bytes for each pair of a lane's piece, and each row.
constexpr int STEP_UNITS = PIECE_WORDS * WORD_PAIRS * ROWS, STAGE_UNITS = K_GROUPS * STEP_UNITS;
using Stage = Vector<INPUT, WORD_VALUES>[STAGE_UNITS];

struct Shared {
  union {
    Stage stages[STAGES];
    Partials<K_GROUPS, ROWS, OUTPUTS> partials;
  };
  Phases filled[STAGES], emptied[STAGES];
};

// Starts the products of one block of each of a lane's outputs, after `ready()`.
template <class Ready>
DEVICE void start_block(float* sums, const Piece (&pieces)[2], int block, u32 x, Ready ready) {
  const auto& [upper, lower] = pieces;
  const u32 factors = scale_factors<INPUT>(upper.scales, lower.scales, scale_selector(block, 4 + block));
  u32 operands[2][2][4];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    scaled_operands<INPUT>(operands[i], upper.codes[2 * block + i], lower.codes[2 * block + i], factors);
#pragma unroll
  for (int i = 0; i < 16; ++i) settle(operands[i / 8][i / 4 % 2][i % 4]);
  ready();
  begin_products();
#pragma unroll
  for (int i = 0; i < 4; ++i)
#pragma unroll
    for (int row = 0; row < ROWS; row += PRODUCT_ROWS)
      group_mma<SAME<INPUT, f16>, ROWS>(sums + row / 2, operands[i / 2][i % 2], x + (4 * block + i) * 2 * ROWS + row);
  commit_products();
}

KERNEL(THREADS, 1, Product) {
  Shared& shared = shared_memory<Shared>();
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), lane = lane_id();
  const int k_group = warp / OUTPUT_WARPS, warp_output = warp % OUTPUT_WARPS * (TILE_OUTPUTS / MATRICES);
  u32 tile = blockIdx.x;
  const int row_tile = p.tiles.take(tile), first_output = tile * (OUTPUTS / MATRICES);
  const u32 turns = (u32(p.blocks) + STAGE_BLOCKS - 1) / STAGE_BLOCKS;
  if (threadIdx.x < STAGES) shared.filled[threadIdx.x].set_up(1), shared.emptied[threadIdx.x].set_up(WARPS);
  const Lines<2> lines(p, first_output + warp_output + lane / 4, TILE_OUTPUTS / 2, 0);
  __syncthreads();
  await_earlier_kernels();
  admit_next_kernel();

  const int first_block = k_group * STEP_BLOCKS + lane % 4 * PIECE_BLOCKS;
  Piece pieces[DEPTH][2];
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) lines.load(pieces[i], first_block + i * STAGE_BLOCKS);
  const Stage* arranged = reinterpret_cast<const Stage*>(p.x.data) + row_tile * turns;
  const auto fill = [&](u32 stage, u32 round) {
    if (round * STAGES + stage >= turns) return;
    if (round > 0) shared.emptied[stage].await(round - 1);
    if (lane == 0)
      shared.filled[stage].arrive_after_copy(shared.stages[stage], arranged + round * STAGES + stage, sizeof(Stage));
  };
  if (warp < STAGES) fill(warp, 0);
  const Storer<INPUT, OUTPUTS, THREADS> storer(p, first_output);

  float sums[ROWS / 2] = {};
  const u32 x = place_of(shared.stages) + k_group * STEP_UNITS;
  for (u32 round = 0, turn = 0; turn < turns; ++round) {
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage, ++turn) {
      if (turn >= turns) break;
      Piece(&own)[2] = pieces[stage % DEPTH];
      start_block(sums, own, 0, x + stage * STAGE_UNITS, [&] { shared.filled[stage].await(round); });
      await_products<1>();
      if (turn > 0 && lane == 0) shared.emptied[(stage + STAGES - 1) % STAGES].arrive();
      start_block(sums, own, 1, x + stage * STAGE_UNITS, [] {});
      lines.load(own, first_block + (turn + DEPTH) * STAGE_BLOCKS);
      if (warp == stage && turn >= LAG) fill((stage + STAGES - LAG) % STAGES, round + (stage >= LAG));
      await_products<1>();
    }
  }
  await_products<0>();
#pragma unroll
  for (float& sum : sums) settle(sum);

  __syncthreads();
#pragma unroll
  for (int row = 0; row < ROWS; row += TILE_ROWS)
    shared.partials.put(sums + row / 2, k_group, row, warp_output, (MATRICES > 1 ? OUTPUTS : TILE_OUTPUTS) / 2);
  __syncthreads();
  storer.store(p, shared.partials, row_tile * ROWS);
}
