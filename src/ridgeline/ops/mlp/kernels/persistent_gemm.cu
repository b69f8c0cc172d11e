// Persistent, warp-specialised sm_90 GEMM: Y = X W^T, or act(X Wg^T) * (X Wu^T), or with BACKWARD dY Wd and from it the
// gradients of gate and up.
//
// One producer thread fills a STAGES-deep pipeline by TMA; one or two consumer warpgroups run WGMMA on 64 rows each.
// Gate and up have a tensor map each and form one B operand, wherever they lie in memory. With CLUSTER = 2 the weights
// are multicast. Tile i's epilogue (overlapped_epilogue.cuh) overlaps tile i + 1's mainloop.
//
// Parameters: those of epilogue.cuh, ROWS, WIDTH (rows of weights, of all matrices together), K_CHUNKS (of 64 values of
// K, in a stage), STAGES, CLUSTER.
#include "overlapped_epilogue.cuh"
#include "tma.cuh"

constexpr int WGMMA_K = 16;
constexpr bool SHIFTS_REGISTERS = WARPS > WARPGROUP_WARPS;
constexpr int THREADS = (WARPS + (SHIFTS_REGISTERS ? WARPGROUP_WARPS : 1)) * WARP;
constexpr bool TRANSPOSE_B = MODE == BACKWARD;  // the weights' rows run along the outputs
constexpr int PARTS = TRANSPOSE_B          ? WIDTH / BOX_COLUMNS
                      : MATRICES > CLUSTER ? MATRICES
                                           : CLUSTER,
              PART_ROWS = WIDTH / PARTS;

struct Params {
  TensorMap x, weights[MATRICES];
  EpilogueParams epilogue;
  i64 steps, row_tiles, output_tiles, raster_rows, clusters;  // a row tile is a whole cluster's
  // Boxes that reach past the last row are slow. So the last tile starts early, and repeats some results bit for bit,
  // and with fewer rows than a tile the box of activations is lower.
  i64 last_start, absent_rows;
};

// With under 64 rows, the WGMMAs read on into the weights, and nothing stores those accumulators.
struct alignas(1024) Stage {
  char x[K_CHUNKS][ROWS][BOX_ROW_BYTES], weights[K_CHUNKS][WIDTH][BOX_ROW_BYTES];
};
static_assert(ROWS + K_CHUNKS * WIDTH >= WARPGROUP_ROWS);

struct Shared {
  Stage stages[STAGES];
  Fetched fetched;
  Mbarrier full[STAGES], empty[STAGES];
};

struct PipelineState {
  int stage = 0, phase = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, ++phase;
  }
};

// Grouped rasterisation: all CTAs together sweep the outputs for one group of row tiles at a time, which stays in L2.
struct TileScheduler {
  const Params& p;
  u32 index = blockIdx.x / CLUSTER;
  int row, output;

  DEVICE bool next() {
    if (index >= u32(p.row_tiles) * u32(p.output_tiles)) return false;
    const u32 first = index / (u32(p.raster_rows) * u32(p.output_tiles)) * u32(p.raster_rows);
    const u32 in_group = index - first * u32(p.output_tiles),
              height = min(u32(p.raster_rows), u32(p.row_tiles) - first);
    row = ((first + in_group % height) * CLUSTER + blockIdx.x % CLUSTER) * ROWS, output = in_group / height * OUTPUTS;
    row = min(row, int(p.last_start));
    index += u32(p.clusters);
    return true;
  }
};

DEVICE void load_x(const Params& p, Shared& shared, int stage, int row, int step) {
#pragma unroll
  for (int chunk = 0; chunk < K_CHUNKS; ++chunk)
    tma_load(shared.stages[stage].x[chunk], p.x, row, (step * K_CHUNKS + chunk) * BOX_COLUMNS, shared.full[stage]);
}

DEVICE void load_weights(const Params& p, Shared& shared, int stage, int first_output, int step) {
  Mbarrier& full = shared.full[stage];
  full.arrive_expect_tx(sizeof(Stage) - int(p.absent_rows) * K_CHUNKS * BOX_ROW_BYTES);
#pragma unroll
  for (int n = 0; n < K_CHUNKS * PARTS; ++n) {
    const int chunk = n % K_CHUNKS, part = n / K_CHUNKS, first = part * PART_ROWS;
    const int output = first_output + first % OUTPUTS, input = (step * K_CHUNKS + chunk) * BOX_COLUMNS;
    const int matrix_row = TRANSPOSE_B ? input : output, value = TRANSPOSE_B ? output : input;
    void* target = shared.stages[stage].weights[chunk][first];
    const TensorMap& map = p.weights[first / OUTPUTS];
    if constexpr (CLUSTER == 1) tma_load(target, map, matrix_row, value, full);
    else tma_load_multicast(target, map, matrix_row, value, full, part % CLUSTER == blockIdx.x % CLUSTER);
  }
}

DEVICE void producer(const Params& p, Shared& shared) {
  TileScheduler scheduler = {p};
  PipelineState state;
  scheduler.next();
  // LINEAR follows a kernel that writes only the intermediate activations and has awaited the others, so weights need
  // not wait.
  int early = MODE == LINEAR ? min(int(p.steps), STAGES) : 0;
  for (int step = 0; step < early; ++step) load_weights(p, shared, step, scheduler.output, step);
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  do {
    for (int step = 0; step < int(p.steps); ++step, state.advance()) {
      if (state.phase > 0) shared.empty[state.stage].wait(state.phase - 1);
      if (step >= early) load_weights(p, shared, state.stage, scheduler.output, step);
      load_x(p, shared, state.stage, scheduler.row, step);
    }
    early = 0;
  } while (scheduler.next());
  // A block must outlast the other's arrivals at its barriers.
  for (int i = 0; CLUSTER > 1 && i < STAGES; ++i, state.advance())
    if (state.phase > 0) shared.empty[state.stage].wait(state.phase - 1);
}

DEVICE void consumer(const Params& p, Shared& shared, int warp) {
  constexpr int ROW_VECTORS = BOX_ROW_BYTES / VECTOR_BYTES, WGMMAS = BOX_COLUMNS / WGMMA_K;
  constexpr int ALONG = ROW_VECTORS / WGMMAS, WEIGHTS_ALONG = TRANSPOSE_B ? WGMMA_K * ROW_VECTORS : ALONG;
  const u32 x = smem_descriptor_address(shared.stages[0].x[0][warp / WARPGROUP_WARPS * WARPGROUP_ROWS]),
            weights = smem_descriptor_address(shared.stages[0].weights);
  const auto release = [&](int stage) {
    if constexpr (CLUSTER == 1) {
      if (lane_id() == 0) shared.empty[stage].arrive();
    } else if (lane_id() < CLUSTER) shared.empty[stage].arrive_cluster(lane_id());
  };
  // The warpgroups take turns at BACKWARD's long fragments, so that one of them keeps the tensor cores busy.
  const int steps = p.steps, spacing = max(steps / FRAGMENTS, 1);
  const int first_pause = MODE == BACKWARD && warp >= WARPGROUP_WARPS ? (spacing + 1) / 2 : spacing;
  TileScheduler scheduler = {p};
  PipelineState state;
  OverlappedEpilogue pending = {p.epilogue, shared.fetched};
  bool working = scheduler.next();
  griddepcontrol_wait();

  for (;; working = scheduler.next()) {
    float acc[WIDTH / 2];
    if (working) {
      int previous = 0;
      for (int step = 0, pause = first_pause; step < steps; ++step, state.advance()) {
        const u32 skipped = state.stage * (sizeof(Stage) / VECTOR_BYTES);
        shared.full[state.stage].wait(state.phase);
        wgmma_fence();
#pragma unroll
        for (int n = 0; n < K_CHUNKS * WGMMAS; ++n) {
          const u32 a = x + skipped + n / WGMMAS * ROWS * ROW_VECTORS + n % WGMMAS * ALONG;
          const u32 b = weights + skipped + n / WGMMAS * WIDTH * ROW_VECTORS + n % WGMMAS * WEIGHTS_ALONG;
          wgmma_ss<SAME<INPUT, f16>, WIDTH, TRANSPOSE_B>(acc, a, b, n > 0 || step > 0);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (step > 0) release(previous);
        previous = state.stage;
        if (--pause == 0 && !pending.is_empty()) pending.apply_fragment(), pause = spacing;
      }
      wgmma_wait<0>();
#pragma unroll
      for (float& value : acc) fence_operand(value);
      release(previous);
    }
#pragma unroll 1
    while (!pending.is_empty()) pending.apply_fragment();
    if (!working) return;
    if (warp * WARP_ROWS < ROWS) pending.take(acc, scheduler.row + warp * WARP_ROWS, scheduler.output);
  }
}

#if CLUSTER > 1
KERNEL(THREADS, 1, Params, CLUSTER_DIMS(CLUSTER)) {
#else
KERNEL(THREADS, 1, Params) {
#endif
  Shared& shared = shared_memory<Shared>();
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
  if (threadIdx.x < STAGES) shared.full[threadIdx.x].init(1), shared.empty[threadIdx.x].init(WARPS * CLUSTER);
  if (threadIdx.x == WARPS * WARP) p.x.prefetch(), p.weights[0].prefetch(), p.weights[MATRICES - 1].prefetch();
  __syncthreads();
  if constexpr (CLUSTER > 1) cluster_sync();
  if (warp >= WARPS) {
    if constexpr (SHIFTS_REGISTERS) setmaxnreg_dec<24>();
    if (threadIdx.x == WARPS * WARP) producer(p, shared);
  } else {
    if constexpr (SHIFTS_REGISTERS) setmaxnreg_inc<240>();
    consumer(p, shared, warp);
  }
}
