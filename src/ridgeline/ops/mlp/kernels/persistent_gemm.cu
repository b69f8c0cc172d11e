// Rows times one matrix, or gate and up at once, on Hopper's box copies and warpgroup products.
//
// Each block stays on its multiprocessor and works through tiles. One thread copies boxes into a ring of stages, and
// one or two warpgroups multiply 64 rows each. Gate and up come through a tensor map each and land one behind the
// other, so they form one wide operand wherever they lie in memory. Two blocks of a cluster share the weights.
// overlapped_epilogue.cuh finishes each tile during the next.
//
// Parameters: those of epilogue.cuh, ROWS, WIDTH (lines of weights, of all matrices together), SLABS (of 64 values of K,
// in a stage), STAGES, CLUSTER.
#include "overlapped_epilogue.cuh"
#include "tma.cuh"

constexpr int PRODUCT_VALUES = 16;
constexpr bool SHIFTS_REGISTERS = WARPS > GROUP_WARPS;
constexpr int THREADS = (WARPS + (SHIFTS_REGISTERS ? GROUP_WARPS : 1)) * WARP;
constexpr bool ACROSS = MODE == GRADIENT;  // the weights' lines run along the outputs
constexpr int PARTS = ACROSS ? WIDTH / BOX_VALUES : MATRICES > CLUSTER ? MATRICES : CLUSTER, PART_LINES = WIDTH / PARTS;

struct Params {
  TensorMap x, weights[MATRICES];
  Targets targets;
  i64 steps, row_tiles, output_tiles, band, clusters;  // a row tile is a whole cluster's
  // Boxes that reach past the last row are slow. So the last tile starts early, and repeats some results bit for bit,
  // and with fewer rows than a tile the box of activations is lower.
  i64 last_start, absent_rows;
};

// With under 64 rows, the products read on into the weights, and nothing stores those sums.
struct alignas(1024) Stage {
  char x[SLABS][ROWS][BOX_LINE_BYTES], weights[SLABS][WIDTH][BOX_LINE_BYTES];
};
static_assert(ROWS + SLABS * WIDTH >= GROUP_ROWS);

struct Shared {
  Stage stages[STAGES];
  Fetched fetched;
  Phases filled[STAGES], emptied[STAGES];
};

struct Ring {
  int stage = 0, round = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, ++round;
  }
};

// A block's tiles. All blocks together sweep the outputs for one band of rows at a time, which stays in L2.
struct Tiles {
  const Params& p;
  u32 index = blockIdx.x / CLUSTER;
  int row, output;

  DEVICE bool next() {
    if (index >= u32(p.row_tiles) * u32(p.output_tiles)) return false;
    const u32 first = index / (u32(p.band) * u32(p.output_tiles)) * u32(p.band);
    const u32 place = index - first * u32(p.output_tiles), height = min(u32(p.band), u32(p.row_tiles) - first);
    row = ((first + place % height) * CLUSTER + blockIdx.x % CLUSTER) * ROWS, output = place / height * OUTPUTS;
    row = min(row, int(p.last_start));
    index += u32(p.clusters);
    return true;
  }
};

DEVICE void copy_x(const Params& p, Shared& shared, int stage, int row, int step) {
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab)
    copy_box(shared.stages[stage].x[slab], p.x, row, (step * SLABS + slab) * BOX_VALUES, shared.filled[stage]);
}

DEVICE void copy_weights(const Params& p, Shared& shared, int stage, int first_output, int step) {
  Phases& filled = shared.filled[stage];
  filled.arrive_after(sizeof(Stage) - int(p.absent_rows) * SLABS * BOX_LINE_BYTES);
#pragma unroll
  for (int n = 0; n < SLABS * PARTS; ++n) {
    const int slab = n % SLABS, part = n / SLABS, first = part * PART_LINES;
    const int output = first_output + first % OUTPUTS, input = (step * SLABS + slab) * BOX_VALUES;
    const int line = ACROSS ? input : output, value = ACROSS ? output : input;
    void* target = shared.stages[stage].weights[slab][first];
    const TensorMap& map = p.weights[first / OUTPUTS];
    if constexpr (CLUSTER == 1) copy_box(target, map, line, value, filled);
    else share_box(target, map, line, value, filled, part % CLUSTER == blockIdx.x % CLUSTER);
  }
}

DEVICE void fill_stages(const Params& p, Shared& shared) {
  Tiles tiles = {p};
  Ring ring;
  tiles.next();
  // LINEAR follows a kernel that writes only the hidden values and has awaited the others, so weights need not wait.
  int early = MODE == LINEAR ? min(int(p.steps), STAGES) : 0;
  for (int step = 0; step < early; ++step) copy_weights(p, shared, step, tiles.output, step);
  await_earlier_kernels();
  admit_next_kernel();
  do {
    for (int step = 0; step < int(p.steps); ++step, ring.advance()) {
      if (ring.round > 0) shared.emptied[ring.stage].await(ring.round - 1);
      if (step >= early) copy_weights(p, shared, ring.stage, tiles.output, step);
      copy_x(p, shared, ring.stage, tiles.row, step);
    }
    early = 0;
  } while (tiles.next());
  // A block must outlast the other's arrivals at its barriers.
  for (int i = 0; CLUSTER > 1 && i < STAGES; ++i, ring.advance())
    if (ring.round > 0) shared.emptied[ring.stage].await(ring.round - 1);
}

DEVICE void multiply(const Params& p, Shared& shared, int warp) {
  constexpr int LINE_UNITS = BOX_LINE_BYTES / VECTOR_BYTES, PRODUCTS = BOX_VALUES / PRODUCT_VALUES;
  constexpr int ALONG = LINE_UNITS / PRODUCTS, WEIGHTS_ALONG = ACROSS ? PRODUCT_VALUES * LINE_UNITS : ALONG;
  const u32 x = place_of(shared.stages[0].x[0][warp / GROUP_WARPS * GROUP_ROWS]),
            weights = place_of(shared.stages[0].weights);
  const auto release = [&](int stage) {
    if constexpr (CLUSTER == 1) {
      if (lane_id() == 0) shared.emptied[stage].arrive();
    } else if (lane_id() < CLUSTER) shared.emptied[stage].arrive_in(lane_id());
  };
  // The warpgroups take turns at GRADIENT's long pieces, so that one of them keeps the tensor cores busy.
  const int steps = p.steps, spacing = max(steps / PIECES, 1);
  const int first_pause = MODE == GRADIENT && warp >= GROUP_WARPS ? (spacing + 1) / 2 : spacing;
  Tiles tiles = {p};
  Ring ring;
  Backlog backlog = {p.targets, shared.fetched};
  bool working = tiles.next();
  await_earlier_kernels();

  for (;; working = tiles.next()) {
    float sums[WIDTH / 2];
    if (working) {
      int previous = 0;
      for (int step = 0, pause = first_pause; step < steps; ++step, ring.advance()) {
        const u32 skipped = ring.stage * (sizeof(Stage) / VECTOR_BYTES);
        shared.filled[ring.stage].await(ring.round);
        begin_products();
#pragma unroll
        for (int n = 0; n < SLABS * PRODUCTS; ++n) {
          const u32 a = x + skipped + n / PRODUCTS * ROWS * LINE_UNITS + n % PRODUCTS * ALONG;
          const u32 b = weights + skipped + n / PRODUCTS * WIDTH * LINE_UNITS + n % PRODUCTS * WEIGHTS_ALONG;
          box_mma<SAME<INPUT, f16>, WIDTH, ACROSS>(sums, a, b, n > 0 || step > 0);
        }
        commit_products();
        await_products<1>();
        if (step > 0) release(previous);
        previous = ring.stage;
        if (--pause == 0 && !backlog.is_empty()) backlog.finish_piece(), pause = spacing;
      }
      await_products<0>();
#pragma unroll
      for (float& sum : sums) settle(sum);
      release(previous);
    }
#pragma unroll 1
    while (!backlog.is_empty()) backlog.finish_piece();
    if (!working) return;
    if (warp * WARP_ROWS < ROWS) backlog.take(sums, tiles.row + warp * WARP_ROWS, tiles.output);
  }
}

#if CLUSTER > 1
KERNEL(THREADS, 1, Params, IN_CLUSTERS_OF(CLUSTER)) {
#else
KERNEL(THREADS, 1, Params) {
#endif
  Shared& shared = shared_memory<Shared>();
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
  if (threadIdx.x < STAGES) shared.filled[threadIdx.x].set_up(1), shared.emptied[threadIdx.x].set_up(WARPS * CLUSTER);
  if (threadIdx.x == WARPS * WARP) p.x.prefetch(), p.weights[0].prefetch(), p.weights[MATRICES - 1].prefetch();
  __syncthreads();
  if constexpr (CLUSTER > 1) sync_cluster();
  if (warp >= WARPS) {
    if constexpr (SHIFTS_REGISTERS) shrink_registers<24>();
    if (threadIdx.x == WARPS * WARP) fill_stages(p, shared);
  } else {
    if constexpr (SHIFTS_REGISTERS) grow_registers<240>();
    multiply(p, shared, warp);
  }
}
