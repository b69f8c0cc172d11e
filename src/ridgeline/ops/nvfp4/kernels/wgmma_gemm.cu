// Weight-only (W4A16) sm_90 GEMM with WGMMA, for many rows: Y = X W^T, with W in NVFP4. It is computed as W X^T, since
// only WGMMA's A operand may come from registers.
//
// The weights go from the checkpoint's layout straight to registers, 16 bytes a lane, and are dequantised there while
// the last WGMMAs run. The tensor cores read the activations from shared memory, in the order that this gives K:
// arrange.cu has prepared that, so one bulk copy fills a stage. Warpgroups divide the outputs and K, and those that
// divide K add their accumulators through shared memory at the end.
//
// Parameters: those of gemm.cuh, INPUT, OUTPUTS and ROWS (multiples of 64), K_GROUPS, STAGES, PREFETCH_DISTANCE (steps
// of weights in flight).
#include "hopper.cuh"
#include "gemm.cuh"

constexpr int OUTPUT_WARPS = OUTPUTS / TILE_OUTPUTS, WARPS = OUTPUT_WARPS * K_GROUPS, THREADS = WARPS * WARP;
constexpr int STEP_BLOCKS = 4 * FRAGMENT_BLOCKS, STAGE_BLOCKS = K_GROUPS * STEP_BLOCKS;
constexpr int WGMMA_N = ROWS < 128 ? ROWS : 128;
// Four warpgroups with many accumulators have registers for one block's operands only, and cover each other's waits.
constexpr int PENDING = WARPS == 16 && ROWS == 128 ? 0 : 1;
static_assert(STAGES % PREFETCH_DISTANCE == 0 && STAGES <= WARPS);
constexpr int LAG = STAGES > 3 ? 2 : 1;  // turns after which a stage is filled again, by when few warps still need it

// For each warpgroup along K: 16 bytes for each pair of a lane's fragment, and each row.
constexpr int STEP_VECTORS = FRAGMENT_WORDS * WORD_PAIRS * ROWS, STAGE_VECTORS = K_GROUPS * STEP_VECTORS;
using Stage = Vector<INPUT, WORD_VALUES>[STAGE_VECTORS];

struct Shared {
  union {
    Stage stages[STAGES];
    Partials<K_GROUPS, ROWS, OUTPUTS> partials;
  };
  Mbarrier full[STAGES], empty[STAGES];
};

// Starts the WGMMAs of one block of each of a lane's outputs, after `ready()`.
template <class Ready>
DEVICE void start_block(float* acc, const Fragment (&fragments)[2], int block, u32 x, Ready ready) {
  const auto& [upper, lower] = fragments;
  const u32 factors = scale_factors<INPUT>(upper.scales, lower.scales, scale_selector(block, 4 + block));
  u32 operands[2][2][4];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    scaled_operands<INPUT>(operands[i], upper.codes[2 * block + i], lower.codes[2 * block + i], factors);
#pragma unroll
  for (int i = 0; i < 16; ++i) fence_operand(operands[i / 8][i / 4 % 2][i % 4]);
  ready();
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4; ++i)
#pragma unroll
    for (int row = 0; row < ROWS; row += WGMMA_N)
      wgmma_rs<SAME<INPUT, f16>, WGMMA_N, ROWS, TILE_ROWS>(acc + row / 2, operands[i / 2][i % 2],
                                                           x + (4 * block + i) * 2 * ROWS + row);
  wgmma_commit();
}

KERNEL(THREADS, 1, GemmParams) {
  Shared& shared = shared_memory<Shared>();
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), lane = lane_id();
  const int k_group = warp / OUTPUT_WARPS, warp_output = warp % OUTPUT_WARPS * (TILE_OUTPUTS / MATRICES);
  u32 tile = blockIdx.x;
  const int row_tile = p.tiles.take(tile), first_output = tile * (OUTPUTS / MATRICES);
  const u32 turns = (u32(p.blocks) + STAGE_BLOCKS - 1) / STAGE_BLOCKS;
  if (threadIdx.x < STAGES) shared.full[threadIdx.x].init(1), shared.empty[threadIdx.x].init(WARPS);
  const WeightRows<2> weight_rows(p, first_output + warp_output + lane / 4, TILE_OUTPUTS / 2, 0);
  __syncthreads();

  // arrange.cu has awaited whatever wrote the weights, so the first of them need not wait for it.
  const int first_block = k_group * STEP_BLOCKS + lane % 4 * FRAGMENT_BLOCKS;
  Fragment fragments[PREFETCH_DISTANCE][2];
#pragma unroll
  for (int i = 0; i < PREFETCH_DISTANCE; ++i) weight_rows.load(fragments[i], first_block + i * STAGE_BLOCKS);
  const Storer<INPUT, OUTPUTS, THREADS> storer(p, first_output);
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const Stage* arranged = reinterpret_cast<const Stage*>(p.x.data) + row_tile * turns;
  const auto fill = [&](u32 stage, u32 phase) {
    if (phase * STAGES + stage >= turns) return;
    if (phase > 0) shared.empty[stage].wait(phase - 1);
    if (lane == 0) shared.full[stage].bulk_copy(shared.stages[stage], arranged + phase * STAGES + stage, sizeof(Stage));
  };
  if (warp < STAGES) fill(warp, 0);

  float acc[ROWS / 2] = {};
  const u32 x = smem_descriptor_address(shared.stages) + k_group * STEP_VECTORS;
  for (u32 phase = 0, turn = 0; turn < turns; ++phase) {
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage, ++turn) {
      if (turn >= turns) break;
      Fragment(&own)[2] = fragments[stage % PREFETCH_DISTANCE];
      start_block(acc, own, 0, x + stage * STAGE_VECTORS, [&] { shared.full[stage].wait(phase); });
      wgmma_wait<PENDING>();
      if (turn > 0 && lane == 0) shared.empty[(stage + STAGES - 1) % STAGES].arrive();
      start_block(acc, own, 1, x + stage * STAGE_VECTORS, [] {});
      weight_rows.load(own, first_block + (turn + PREFETCH_DISTANCE) * STAGE_BLOCKS);
      if (warp == stage && turn >= LAG) fill((stage + STAGES - LAG) % STAGES, phase + (stage >= LAG));
      wgmma_wait<PENDING>();
    }
  }
  wgmma_wait<0>();
#pragma unroll
  for (float& sum : acc) fence_operand(sum);

  __syncthreads();
#pragma unroll
  for (int row = 0; row < ROWS; row += TILE_ROWS)
    shared.partials.put(acc + row / 2, k_group, row, warp_output, (MATRICES > 1 ? OUTPUTS : TILE_OUTPUTS) / 2);
  __syncthreads();
  storer.store(p, shared.partials, row_tile * ROWS);
}
