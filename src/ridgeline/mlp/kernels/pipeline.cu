// Rows times one matrix, or gate and up at once, on Hopper's box copies and warpgroup products.
//
// Each block stays on its multiprocessor and works through tiles. One thread copies boxes into a ring of stages, and
// one or two warpgroups multiply 64 rows each. Gate and up come through a tensor map each and land one behind the
// other, so they form one wide operand wherever they lie in memory. Two blocks of a cluster share the weights.
//
// A finished tile is rounded to 16 bits, which halves its registers, and is finished piece by piece while the next
// tile's products run. So the tensor cores never wait for the activation or for memory.
//
// Parameters: those of finish.cuh, ROWS, WIDTH (lines of weights, of all matrices together), SLABS (of 64 values of K,
// in a stage), STAGES, CLUSTER.
#include "boxes.cuh"
#include "finish.cuh"

constexpr int GROUP_ROWS = 64, GROUP_WARPS = 4, WARP_ROWS = 16, PRODUCT_VALUES = 16;
constexpr int WARPS = (ROWS + GROUP_ROWS - 1) / GROUP_ROWS * GROUP_WARPS;  // that multiply
constexpr bool SHIFTS_REGISTERS = WARPS > GROUP_WARPS;
constexpr int THREADS = (WARPS + (SHIFTS_REGISTERS ? GROUP_WARPS : 1)) * WARP;
constexpr int OUTPUTS = WIDTH / MATRICES;
constexpr bool ACROSS = MODE == GRADIENT;  // the weights' lines run along the outputs
constexpr int PARTS = ACROSS ? WIDTH / BOX_VALUES : MATRICES > CLUSTER ? MATRICES : CLUSTER, PART_LINES = WIDTH / PARTS;

struct Params {
  TensorMap x, weights[MATRICES];
  Targets targets;
  i64 steps, row_tiles, output_tiles, band, clusters;  // a row tile is a whole cluster's
};

// With under 64 rows, the products read on into the weights, and nothing stores those sums.
struct alignas(1024) Stage {
  char x[SLABS][ROWS][BOX_LINE_BYTES], weights[SLABS][WIDTH][BOX_LINE_BYTES];
};
static_assert(ROWS + SLABS * WIDTH >= GROUP_ROWS);

// A piece is 8 rows by 32 outputs of a warp's tile, of which each lane finishes 8 adjacent outputs.
constexpr int PIECE_OUTPUTS = 32, LANE_OUTPUTS = 8;
constexpr int ROW_PIECES = (OUTPUTS + PIECE_OUTPUTS - 1) / PIECE_OUTPUTS, PIECES = (ROWS > 8 ? 2 : 1) * ROW_PIECES;
using Unit = Vector<INPUT, LANE_OUTPUTS>;

// GRADIENT fetches gate and up so many pieces ahead. Loads into registers would be awaited before the next product.
constexpr int AHEAD = 3;
using Fetched = Unit[AHEAD][2][MODE == GRADIENT ? WARPS * WARP : 1];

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
  filled.arrive_after(sizeof(Stage));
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

// With BIT 1 and then 2, word j of lane i becomes word i of lane j, among each four lanes.
template <int BIT>
DEVICE void exchange(Unit& unit) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i & BIT) continue;
    u32 &low = unit.word[i], &high = unit.word[i + BIT];
    const bool upper = lane_id() & BIT;
    const u32 received = __shfl_xor_sync(ALL_LANES, upper ? low : high, BIT);
    low = upper ? received : low, high = upper ? high : received;
  }
}

// The tile that is being finished.
struct Backlog {
  const Targets& targets;
  Fetched& fetched;
  Unit units[PIECES][MATRICES];
  int row, output;  // the warp's first
  u32 piece = PIECES;

  DEVICE bool is_empty() const { return piece == PIECES; }

  struct Place {
    Span<LANE_OUTPUTS> span;
    bool exists;
  };

  DEVICE Place place(u32 own) const {
    const u32 lane = opaque(lane_id());
    const int own_row = row + own / ROW_PIECES * 8 + lane / 4;
    const int in_tile = own % ROW_PIECES * PIECE_OUTPUTS + lane % 4 * LANE_OUTPUTS;
    const bool inside = (own_row < int(targets.rows)) & (output + in_tile < int(targets.outputs));
    return {{targets, own_row, output + in_tile}, inside && (OUTPUTS % PIECE_OUTPUTS == 0 || in_tile < OUTPUTS)};
  }

  DEVICE void fetch(u32 own) {
    if constexpr (MODE == GRADIENT) {
      const auto [span, exists] = place(own);
      if (own < PIECES) {
#pragma unroll
        for (int i = 0; i < 2; ++i) copy_async(&fetched[own % AHEAD][i][threadIdx.x], span.in(targets.kept[i]), exists);
      }
      commit_copies();
    }
  }

  // Registers have no run-time index, so this searches for the piece. The shuffles keep its branches apart.
  template <int FIRST = 0, int END = PIECES>
  DEVICE void find(Unit (&own)[MATRICES]) const {
    if constexpr (END - FIRST == 1) {
#pragma unroll
      for (int matrix = 0; matrix < MATRICES; ++matrix) exchange<1>(own[matrix] = units[FIRST][matrix]);
    } else if (piece < (FIRST + END) / 2) find<FIRST, (FIRST + END) / 2>(own);
    else find<(FIRST + END) / 2, END>(own);
  }

  DEVICE void take(const float* sums, int first_row, int first_output) {
#pragma unroll
    for (int n = 0; n < PIECES * MATRICES * 4; ++n) {
      const int own = n / 4 / MATRICES, matrix = n / 4 % MATRICES, first = own % ROW_PIECES * PIECE_OUTPUTS + n % 4 * 8;
      const float* pair = sums + (matrix * OUTPUTS + first) / 2 + own / ROW_PIECES * 2;
      units[own][matrix].word[n % 4] = first < OUTPUTS ? pack_pair<INPUT>(pair[0], pair[1]) : 0;
    }
    row = first_row, output = first_output, piece = 0;
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) fetch(i);
  }

  DEVICE void finish_piece() {
    Unit own[MATRICES];
    float sums[MATRICES][LANE_OUTPUTS];
    find(own);
#pragma unroll
    for (int matrix = 0; matrix < MATRICES; ++matrix) {
      exchange<2>(own[matrix]);
      widen_all(sums[matrix], own[matrix]);
      if (MODE != GRADIENT && targets.bias[matrix]) {
        const int lane = opaque(lane_id());
        const float bias = targets.bias[matrix].load(
            min(int(output + piece % ROW_PIECES * PIECE_OUTPUTS + lane), int(targets.outputs) - 1));
#pragma unroll
        for (int i = 0; i < LANE_OUTPUTS; ++i)
          sums[matrix][i] += __shfl_sync(ALL_LANES, bias, lane % 4 * LANE_OUTPUTS + i);
      }
    }
    const auto [span, exists] = place(piece);
    if constexpr (MODE == GRADIENT) {
      await_copies<AHEAD - 1>();
      const Unit gate = fetched[piece % AHEAD][0][threadIdx.x], up = fetched[piece % AHEAD][1][threadIdx.x];
      if (exists) span.finish(own[0], gate, up);
    } else if (exists) span.finish(sums);
    __syncwarp();
    fetch(piece + AHEAD);
    ++piece;
  }
};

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
