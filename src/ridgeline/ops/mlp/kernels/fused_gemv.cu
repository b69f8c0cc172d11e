// The GEMV of a decoding step, for a few rows: y = residual + W rms_norm(x) + bias. W is dense, FP8 or NVFP4. It is
// up to three matrices end to end, as q, k and v are, or with GATED an MLP's gate and up, for act(gate) * up.
//
// CTAs are persistent, and take tiles of 16 weight rows. Warps take turns along K, 128 bytes of each row at a step, and
// each has a cp.async pipeline of its own that runs on across tiles. x stays in shared memory. Warps meet only after
// a group of tiles, when each thread finishes one output.
//
// The memory idles while x is staged, so that takes as few instructions as it can. bf16 has the range to hold x times
// the norm's weight, and the division by the RMS is then deferred to the outputs.
//
// With PACKED, one or two rows of x fill the MMA's eight columns so that each lane receives the sum over an
// NVFP4 block of its own. The block's scale then costs one multiply-add instead of eight multiplications.
//
// Under PDL a CTA fills its pipelines before it waits, so no kernel that is still running may write the weights.
//
// Parameters: ELEMENT, STREAM (of x), OUTPUT (of the residual and y), PACKED, FP8, GATED, ACTIVATION, NORMALISES,
// STORES_NORMED, BURST (vectors of x that a thread holds; a row that is normalised is one burst), WARPS, STAGES,
// BLOCKS_PER_SM.
#include "gating.cuh"
#include "nvfp4.cuh"

constexpr int THREADS = WARPS * WARP, TILE_ROWS = 16, TILE_OUTPUTS = GATED ? TILE_ROWS / 2 : TILE_ROWS;
constexpr int LINE_BYTES = 128, LINE_VECTORS = LINE_BYTES / VECTOR_BYTES, COPY_ROWS = WARP / LINE_VECTORS;
constexpr int N = 8;                                    // values of x in a vector
constexpr int LANE_VECTORS = PACKED ? 8 : FP8 ? 4 : 2;  // of x, for one of four lanes at a step
constexpr int STEP_VECTORS = 4 * LANE_VECTORS;
constexpr bool DEFERS_RMS = NORMALISES && !STORES_NORMED && SAME<ELEMENT, bf16>;
constexpr int MOST_ROWS = 8, GROUP = 16;  // a group is so many tiles, times the rows of x
// Unscaled bf16 weights are 2^-126 or 2^-120 of their size, so x takes half of the way back. It overflows from 2^64 on.
constexpr bool SCALED = PACKED || FP8, BOOSTS = SCALED && SAME<ELEMENT, bf16>;
constexpr u32 TWO_TO_64 = 0x5f805f80u;
constexpr float UNIT =
    (FP8 ? E4M3_UNIT<ELEMENT> : SPREAD_UNIT<ELEMENT>)*(BOOSTS ? 0x1p-64f : 1.f);  // of the accumulators
using Values = Vector<ELEMENT, N>;

struct Matrix {
  Array weight, scales, global_scale, bias;  // the first two are contiguous
  i64 first_tile, first_output, outputs;
};

struct Params {
  Array x, norm, residual, y, normed;
  Matrix matrices[3];
  Divisor rows;
  i64 inputs, tiles, ctas, eps_outside;
  double eps;
};

struct Stage {
  // Odd rows swap neighbouring vectors, against bank conflicts. Two more rows hold the scales, a word for each lane.
  Values weights[TILE_ROWS + 2 * PACKED][LINE_VECTORS];

  DEVICE u32& scales(int half) { return reinterpret_cast<u32*>(weights[TILE_ROWS + half])[lane_id()]; }
};

// Behind it are the rows of x.
struct Shared {
  Stage stages[WARPS][STAGES];
  float partials[GROUP][WARPS][TILE_ROWS];
  Values zeros[STEP_VECTORS];
  alignas(VECTOR_BYTES) float squares[MOST_ROWS][WARPS];

  DEVICE float inverse_rms(const Params& p, int row) const {
    float sum = 0.f;
#pragma unroll
    for (const float part : squares[row]) sum += part;
    const float mean = sum * fast_reciprocal(int(p.inputs)), eps = p.eps;
    return fast_reciprocal(fast_sqrt(mean + (p.eps_outside ? 0.f : eps)) + (p.eps_outside ? eps : 0.f));
  }
};

// Eight of a tile's weight rows. A matrix's last tile moves back to end with it, so no row lies beyond.
struct Half {
  const Matrix& matrix;
  int wanted, first;

  DEVICE Half(const Params& p, int tile, int half)
      : matrix(p.matrices[GATED ? half
                                : (tile >= int(p.matrices[1].first_tile)) + (tile >= int(p.matrices[2].first_tile))]),
        wanted((tile - int(matrix.first_tile)) * TILE_OUTPUTS),
        first(min(wanted, int(matrix.outputs) - TILE_OUTPUTS) + (GATED ? 0 : 8 * half)) {}
};

struct Producer {
  char *weights[2], *scales[2];  // of the lane's first row in each half, at the warp's next step
  int tile, left;                // bytes from that step to the end of the row
  const int bytes, start, end;   // of a row; and `left` at the warp's first step, and after its last

  DEVICE Producer(const Params& p, int warp, int turns)
      : tile(blockIdx.x),
        bytes(PACKED ? int(p.inputs) / 2 : int(p.inputs) * (FP8 ? 1 : 2)),
        start(bytes - warp * LINE_BYTES),
        end(start - turns * WARPS * LINE_BYTES) {
    start_tile(p);
  }

  DEVICE void start_tile(const Params& p) {
    left = tile < int(p.tiles) ? start : end;
    const int at = bytes - start, lane = lane_id();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Half half(p, tile, GATED ? i : 0);
      const int first = half.first + (GATED ? 0 : 8 * i);
      weights[i] = advance(half.matrix.weight.data + at + lane % LINE_VECTORS * VECTOR_BYTES,
                           first + lane / LINE_VECTORS, bytes);
      if (PACKED)
        scales[i] =
            advance(half.matrix.scales.data + at / BLOCK_BYTES + lane % 4 * 4, first + lane / 4, bytes / BLOCK_BYTES);
    }
  }

  // Every call commits a group, so that a fixed number of them is pending. What lies beyond a row becomes zeros.
  DEVICE void fill(const Params& p, Stage& stage) {
    const int row = lane_id() / LINE_VECTORS, vector = lane_id() % LINE_VECTORS;
    if (left > 0) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Values* target = &stage.weights[8 * i + row][vector ^ row % 2];
        cp_async(target, weights[i], vector * VECTOR_BYTES < left);
        cp_async(target + COPY_ROWS * LINE_VECTORS, advance(weights[i], COPY_ROWS, bytes),
                 vector * VECTOR_BYTES < left);
        if (PACKED) cp_async<4>(&stage.scales(i), scales[i], lane_id() % 4 * 4 * BLOCK_BYTES < left);
        weights[i] += WARPS * LINE_BYTES;
        if (PACKED) scales[i] += WARPS * LINE_BYTES / BLOCK_BYTES;
      }
    }
    cp_async_commit();
    if ((left -= WARPS * LINE_BYTES) == end) tile += int(p.ctas), start_tile(p);
  }
};

// A lane's part of a step: 32 bytes of weight rows lane / 4 and lane / 4 + 8.
struct Operand {
  Values weights[2][2];
  u32 scales[2];

  DEVICE explicit Operand(Stage& stage) {
    const int row = lane_id() / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      weights[i / 2][i % 2] = stage.weights[i / 2 * 8 + row][lane_id() % 4 * 2 + (i ^ row) % 2];
#pragma unroll
    for (int i = 0; i < (PACKED ? 2 : 0); ++i) scales[i] = stage.scales(i);
  }

  // The order along K is free, if both sides agree.
  DEVICE void multiply(float (&acc)[4], int vector, const Values right) const {
    u32 left[2][4];
    if constexpr (PACKED) {
      const u32 upper = weights[0][vector / 4].word[vector % 4], lower = weights[1][vector / 4].word[vector % 4];
      u32 pairs[2][WORD_PAIRS];
      spread<ELEMENT>(pairs[0], upper), spread<ELEMENT>(pairs[1], lower);
#pragma unroll
      for (int j = 0; j < 8; ++j) left[j / 4][j % 4] = pairs[j % 2][j / 2];
    } else if constexpr (FP8) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const u32 word = weights[j % 2][vector / 2].word[vector % 2 * 2 + j / 4];
        left[j / 4][j % 4] = spread_e4m3<ELEMENT>(word, 0, scale_selector(j & 2, (j & 2) + 1));
      }
    } else {
#pragma unroll
      for (int j = 0; j < 8; ++j) left[j / 4][j % 4] = weights[j % 2][vector].word[j / 2];
    }
#pragma unroll
    for (int j = 0; j < 2; ++j)
      mma<ELEMENT>(acc, left[j][0], left[j][1], left[j][2], left[j][3], right.word[2 * j], right.word[2 * j + 1]);
  }

  DEVICE void accumulate(float (&acc)[4], const Values* x) const {
#pragma unroll
    for (int block = 0; block < LANE_VECTORS / 2; ++block) {
      float sums[4] = {};
#pragma unroll
      for (int i = 2 * block; i < 2 * block + 2; ++i) multiply(PACKED ? sums : acc, i, x[4 * i]);
#pragma unroll
      for (int i = 0; i < (PACKED ? 4 : 0); ++i)
        acc[i] = fmaf(sums[i], unpack_f16(scales_as_f16(scales[i / 2] >> block / 2 * 16) >> block % 2 * 16), acc[i]);
    }
  }
};

// A thread's output of a group of tiles. Its operands are loaded before the group, and not touched until its end.
struct Epilogue {
  const float* global_scale_at[1 + GATED] = {};
  const ELEMENT* bias_at[1 + GATED] = {};
  const OUTPUT* residual_at = nullptr;
  OUTPUT* y = nullptr;
  Prefetched<f32> global_scale[1 + GATED];
  Prefetched<ELEMENT> bias[1 + GATED];
  Prefetched<OUTPUT> residual;

  DEVICE static int slot() { return threadIdx.x / TILE_OUTPUTS; }
  DEVICE static int output() { return threadIdx.x % TILE_OUTPUTS; }

  DEVICE Epilogue(const Params& p, int tile, int row) {
    if (tile >= int(p.tiles)) return;
    int column;
#pragma unroll
    for (int i = 0; i <= GATED; ++i) {
      const Half half(p, tile, i);
      const int own = half.first + output();
      if (own < half.wanted) return;  // the tile before has it
      column = half.matrix.first_output + own;
      global_scale_at[i] = half.matrix.global_scale.at<float>(own), bias_at[i] = half.matrix.bias.at<ELEMENT>(own);
    }
    residual_at = p.residual.at<OUTPUT>(row, column), y = p.y.at<OUTPUT>(row, column);
  }

  // This comes after x is staged, or the wait for x would be one for these too. An absent array has only null
  // addresses.
  DEVICE void load() {
#pragma unroll
    for (int i = 0; i <= GATED; ++i) {
      if (SCALED) global_scale[i].load(global_scale_at[i], y);
      bias[i].load(bias_at[i], y && bias_at[i]);
    }
    residual.load(residual_at, y && residual_at);
  }

  DEVICE void store(const Params& p, const Shared& shared, int row) const {
    if (y == nullptr) return;
    const float scale = DEFERS_RMS ? shared.inverse_rms(p, row) : 1.f;
    float values[1 + GATED] = {};
#pragma unroll
    for (int i = 0; i <= GATED; ++i) {
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) values[i] += shared.partials[slot()][warp][i * TILE_OUTPUTS + output()];
      values[i] = (SCALED ? values[i] * UNIT * global_scale[i].value() : values[i]) * scale + bias[i].value();
    }
    const float value = GATED ? activate<ACTIVATION>(values[0]).value * values[GATED] : values[0];
    *y = narrow<OUTPUT>(value + residual.value());
  }
};

// A thread's part of a row as ELEMENT, from the vector `first` on, with zeros beyond its end.
struct Burst {
  Values held[BURST];

  DEVICE static int vector(int i) { return i * THREADS + threadIdx.x; }

  template <class T>
  DEVICE Burst(const T* row, int first, int inputs) {
    const auto* own = reinterpret_cast<const Vector<T, N>*>(row) + first + vector(0);
    Vector<T, N> loaded[BURST] = {};
#pragma unroll
    for (int i = 0; i < BURST; ++i)
      if ((first + vector(i)) * N < inputs) loaded[i] = own[i * THREADS];
#pragma unroll
    for (int i = 0; i < BURST * N / 2; ++i) {
      const auto& wide = loaded[i / 4];
      held[i / 4].word[i % 4] =
          SAME<T, ELEMENT> ? wide.word[i % 4] : pack_pair<ELEMENT>(wide[i % 4 * 2], wide[i % 4 * 2 + 1]);
    }
  }
};

// Each warp's part of a row's sum of squares.
DEVICE void put_squares(Shared& shared, int row, const Burst& inputs) {
  float sums[2] = {};
#pragma unroll
  for (const Values& values : inputs.held)
#pragma unroll
    for (int j = 0; j < N; ++j) sums[j % 2] = fmaf(values[j], values[j], sums[j % 2]);
  float sum = sums[0] + sums[1];
#pragma unroll
  for (int lanes = 1; lanes < WARP; lanes *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, lanes);
  if (lane_id() == 0) shared.squares[row][threadIdx.x / WARP] = sum;
}

DEVICE Values normalised(Values values, const Values weights, float inverse_rms) {
#pragma unroll
  for (int j = 0; j < N; j += 2)
    values.word[j / 2] = DEFERS_RMS ? multiply_pairs<ELEMENT>(values.word[j / 2], weights.word[j / 2])
                                    : pack_pair<ELEMENT>(values[j] * inverse_rms * weights[j],
                                                         values[j + 1] * inverse_rms * weights[j + 1]);
  return values;
}

// Puts a burst into shared memory in the order that the lanes read it, as far as there is room for `vectors`.
DEVICE void put_burst(const Params& p, Shared& shared, int row, Values* x, int vectors, const Burst& inputs,
                      const Burst& norm) {
  float inverse_rms = 1.f;
  if (NORMALISES) put_squares(shared, row, inputs);
  if (NORMALISES && !DEFERS_RMS) __syncthreads(), inverse_rms = shared.inverse_rms(p, row);
  const int within = threadIdx.x % STEP_VECTORS, stored = blockIdx.x == 0 ? p.inputs : 0;
  Values* normed = reinterpret_cast<Values*>(p.normed.at<ELEMENT>(row)) + Burst::vector(0);
  x += within % LANE_VECTORS * 4 + within / LANE_VECTORS - within;
#pragma unroll
  for (int i = 0; i < BURST; ++i) {
    const int vector = Burst::vector(i);
    const Values values = NORMALISES ? normalised(inputs.held[i], norm.held[i], inverse_rms) : inputs.held[i];
    Values ordered = values;
    if (PACKED) interleave(ordered.word, values.word);
#pragma unroll
    for (u32& pair : ordered.word) pair = BOOSTS ? multiply_pairs<bf16>(pair, TWO_TO_64) : pair;
    if (vector < vectors) x[vector] = ordered;
    if (STORES_NORMED && vector * N < stored) store_words<4>(normed + i * THREADS, values.word);
  }
}

DEVICE void put_partials(Shared& shared, float (&acc)[4], int first_slot, int warp, int rows) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = lane_id() % 4 * 2 + i % 2;
#pragma unroll
    for (int lanes = 1; PACKED && lanes < 4; lanes *= 2) acc[i] += __shfl_xor_sync(ALL_LANES, acc[i], lanes);
    if (row < rows) shared.partials[first_slot + row][warp][lane_id() / 4 + i / 2 * 8] = acc[i];
  }
}

KERNEL(THREADS, BLOCKS_PER_SM, Params) {
  Shared& shared = shared_memory<Shared>();
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), rows = p.rows.value, ctas = p.ctas;
  const int steps = (int(p.inputs) + STEP_VECTORS * N - 1) / (STEP_VECTORS * N), turns = (steps + WARPS - 1) / WARPS;
  const int vectors = steps * STEP_VECTORS, pitch = vectors + 4;  // the 4 is against bank conflicts
  Values* x = reinterpret_cast<Values*>(&shared + 1);

  griddepcontrol_launch_dependents();
  const Burst norm(p.norm.at<ELEMENT>(0), 0, NORMALISES ? int(p.inputs) : 0);
  Producer producer(p, warp, turns);
#pragma unroll 1
  for (Stage& stage : shared.stages[warp]) producer.fill(p, stage);
  if (threadIdx.x < STEP_VECTORS) shared.zeros[threadIdx.x] = {};
  const int column = lane_id() / 4, quarter = lane_id() % 4;  // of the MMA's operand, and of its K
  const bool is_idle = PACKED && column / 2 != quarter;
  const int own_row = min(PACKED ? column % 2 : column, rows - 1);
  const Values* own_x = is_idle ? shared.zeros + (column / 2 + 1) % 4 : x + own_row * pitch + quarter;
  u32 group_tiles = GROUP, own_tile = Epilogue::slot();
  p.rows.take(group_tiles);
  const int stored_row = p.rows.take(own_tile);
  const auto epilogue_of = [&](int first) {
    return Epilogue(p, own_tile < group_tiles ? first + own_tile * ctas : int(p.tiles), stored_row);
  };
  Epilogue epilogue = epilogue_of(blockIdx.x);
  griddepcontrol_wait();

  // The first burst is nearly always the only one, and should not wait for what the compiler lifts out of the loop.
  put_burst(p, shared, 0, x, vectors, {p.x.at<STREAM>(0), 0, int(p.inputs)}, norm);
#pragma unroll 1
  for (int row = 0, first = BURST * THREADS;; first += BURST * THREADS) {
    if (NORMALISES || first >= vectors) first = 0, ++row;
    if (row == rows) break;
    put_burst(p, shared, row, x + row * pitch + first, vectors - first, {p.x.at<STREAM>(row), first, int(p.inputs)},
              norm);
  }
  for (int tile = blockIdx.x, stage = 0;; epilogue = epilogue_of(tile)) {
    epilogue.load();
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < group_tiles && tile < int(p.tiles); ++i, tile += ctas) {
      float acc[4] = {};
#pragma unroll 1
      for (int step = warp; step < turns * WARPS; step += WARPS, stage = stage + 1 < STAGES ? stage + 1 : 0) {
        cp_async_wait<STAGES - 1>();
        __syncwarp();
        const Operand operand(shared.stages[warp][stage]);
        __syncwarp();
        producer.fill(p, shared.stages[warp][stage]);
        if (step < steps) operand.accumulate(acc, own_x + step * (is_idle ? 0 : STEP_VECTORS));
      }
      put_partials(shared, acc, i * rows, warp, rows);
    }
    __syncthreads();
    epilogue.store(p, shared, stored_row);
    if (tile >= int(p.tiles)) return;
  }
}
