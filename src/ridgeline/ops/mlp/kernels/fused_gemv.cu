// The GEMV of a decoding step, for up to eight rows: y = residual + W rms_norm(x) + bias. W is dense or NVFP4. It is up
// to three matrices end to end, as q, k and v are, or with GATED an MLP's gate and up, for act(gate) * up.
//
// CTAs are persistent, and take tiles of 16 weight rows. Warps take turns along K, 128 bytes of each row at a step, and
// each has a cp.async pipeline of its own that runs on across tiles. The normalised x stays in shared memory.
//
// A CTA takes half of an SM, so the next launch is resident too. Under PDL it fills its pipelines before it waits,
// which keeps the memory busy between launches. So no kernel that is still running may write the weights.
//
// Parameters: ELEMENT, STREAM (of x), OUTPUT (of the residual and y), PACKED, GATED, ACTIVATION, WARPS, STAGES.
#include "gating.cuh"
#include "nvfp4.cuh"

constexpr int THREADS = WARPS * WARP, TILE_ROWS = 16, TILE_OUTPUTS = GATED ? TILE_ROWS / 2 : TILE_ROWS;
constexpr int LINE_BYTES = 128, LINE_VECTORS = LINE_BYTES / VECTOR_BYTES;
constexpr int COPY_ROWS = WARP / LINE_VECTORS, COPIES = TILE_ROWS / COPY_ROWS;
constexpr int N = 8;                        // values of x in a vector
constexpr int LANE_VECTORS = PACKED ? 8 : 2;  // of x, for one of four lanes at a step
constexpr int STEP_VECTORS = 4 * LANE_VECTORS;
constexpr int BURST = 1024 / THREADS;  // vectors of x that a thread holds. A row that is normalised is one burst.
using Values = Vector<ELEMENT, N>;

struct Matrix {
  Array weight, scales, global_scale, bias;
  i64 first_tile, first_output, outputs;
};

struct Params {
  Array x, norm, residual, y;
  Matrix matrices[3];
  i64 rows, inputs, tiles, ctas, eps_outside;
  double eps;
};

struct Stage {
  // Odd rows swap neighbouring vectors, against bank conflicts. Two more rows hold the scales, a word for each lane.
  Values weights[TILE_ROWS + 2 * PACKED][LINE_VECTORS];

  DEVICE u32& scales(int i) { return reinterpret_cast<u32*>(weights[TILE_ROWS + i])[lane_id()]; }
};

// Behind it are two sets of partial sums, as (row, warp, weight row), and then the rows of x.
struct Shared {
  Stage stages[WARPS][STAGES];
  float squares[2][WARPS];
};

// Where one of a tile's weight rows comes from. Rows past the end repeat the last one.
struct WeightRow {
  const Matrix& matrix;
  int wanted;

  DEVICE WeightRow(const Params& p, int tile, int row)
      : matrix(p.matrices[GATED ? row / TILE_OUTPUTS
                                : (tile >= p.matrices[1].first_tile) + (tile >= p.matrices[2].first_tile)]),
        wanted((tile - int(matrix.first_tile)) * TILE_OUTPUTS + row % TILE_OUTPUTS) {}

  DEVICE int index() const { return min(wanted, int(matrix.outputs) - 1); }
};

struct Producer {
  const char *weights[COPIES], *scales[2];
  int tile, turn = 0;

  DEVICE void start_tile(const Params& p) {
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      const WeightRow row(p, tile, i * COPY_ROWS + lane_id() / LINE_VECTORS);
      weights[i] = row.matrix.weight.data + row.index() * row.matrix.weight.stride[0] * (PACKED ? 1 : 2);
    }
#pragma unroll
    for (int i = 0; i < (PACKED ? 2 : 0); ++i) {
      const WeightRow row(p, tile, 8 * i + lane_id() / 4);
      scales[i] = row.matrix.scales.at<char>(row.index());
    }
  }

  // Every call commits a group, even an empty one, so that a fixed number of them is pending.
  DEVICE void fill(const Params& p, Stage& stage, int warp, int turns) {
    const int step = turn * WARPS + warp, bytes = PACKED ? int(p.inputs) / 2 : int(p.inputs) * 2;
    if (tile < int(p.tiles) && turn == 0) start_tile(p);
    if (tile < int(p.tiles) && step * LINE_BYTES < bytes) {
      const int row = lane_id() / LINE_VECTORS, vector = lane_id() % LINE_VECTORS;
      const int at = step * LINE_BYTES + vector * VECTOR_BYTES, scale = 4 * (4 * step + lane_id() % 4);
#pragma unroll
      for (int i = 0; i < COPIES; ++i)
        cp_async(&stage.weights[i * COPY_ROWS + row][vector ^ row % 2], weights[i] + (at < bytes ? at : 0), at < bytes);
      const bool has_scales = scale * BLOCK_BYTES < bytes;
#pragma unroll
      for (int i = 0; i < (PACKED ? 2 : 0); ++i)
        cp_async<4>(&stage.scales(i), scales[i] + (has_scales ? scale : 0), has_scales);
    }
    cp_async_commit();
    if (++turn == turns) turn = 0, tile += int(p.ctas);
  }
};

// A lane's part of a step: 32 bytes of weight rows lane / 4 and lane / 4 + 8.
struct Operand {
  Values weights[2][2];
  u32 scales[2];

  DEVICE explicit Operand(Stage& stage) {
    const int row = lane_id() / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) weights[i / 2][i % 2] = stage.weights[i / 2 * 8 + row][lane_id() % 4 * 2 + (i ^ row) % 2];
#pragma unroll
    for (int i = 0; i < (PACKED ? 2 : 0); ++i) scales[i] = stage.scales(i);
  }

  // The order along K is free, if both sides agree.
  DEVICE void multiply(float (&acc)[2][4], const Values* x) const {
#pragma unroll
    for (int i = 0; i < LANE_VECTORS; ++i) {
      const Values right = x[4 * i];
      u32 left[2][4];
      if constexpr (PACKED) {
        const u32 factors = scale_factors<ELEMENT>(scales[0], scales[1], scale_selector(i / 2, i / 2 + 4));
        scaled_operands<ELEMENT>(left, weights[0][i / 4].word[i % 4], weights[1][i / 4].word[i % 4], factors);
      } else {
#pragma unroll
        for (int j = 0; j < 8; ++j) left[j / 4][j % 4] = weights[j % 2][i].word[j / 2];
      }
#pragma unroll
      for (int j = 0; j < 2; ++j)
        mma<ELEMENT>(acc[j], left[j][0], left[j][1], left[j][2], left[j][3], right.word[2 * j], right.word[2 * j + 1]);
    }
  }
};

// A thread's output of a tile. Its operands are loaded a tile ahead, and not touched until they are needed.
struct Epilogue {
  float global_scale[1 + GATED];
  ELEMENT bias[1 + GATED];
  OUTPUT residual;
  int column;  // of y, or -1

  DEVICE static int row() { return threadIdx.x / TILE_OUTPUTS; }

  DEVICE void load(const Params& p, int tile) {
    column = -1;
    if (row() >= int(p.rows) || tile >= int(p.tiles)) return;
#pragma unroll
    for (int i = 0; i <= GATED; ++i) {
      const WeightRow own(p, tile, i * TILE_OUTPUTS + threadIdx.x % TILE_OUTPUTS);
      if (own.wanted >= int(own.matrix.outputs)) return;
      column = own.matrix.first_output + own.wanted;
      if (PACKED) global_scale[i] = *own.matrix.global_scale.at<float>(own.wanted);
      bias[i] = own.matrix.bias ? *own.matrix.bias.at<ELEMENT>(own.wanted) : ELEMENT{};
    }
    residual = p.residual ? *p.residual.at<OUTPUT>(row(), column) : OUTPUT{};
  }

  DEVICE void store(const Params& p, const float* partials) const {
    if (column < 0) return;
    float values[1 + GATED] = {};
#pragma unroll
    for (int i = 0; i <= GATED; ++i) {
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp)
        values[i] += partials[(row() * WARPS + warp) * TILE_ROWS + i * TILE_OUTPUTS + threadIdx.x % TILE_OUTPUTS];
      values[i] = values[i] * (PACKED ? global_scale[i] * SCALED_UNIT : 1.f) + widen(bias[i]);
    }
    const float value = GATED ? activate<ACTIVATION>(values[0]).value * values[GATED] : values[0];
    *p.y.at<OUTPUT>(row(), column) = narrow<OUTPUT>(value + widen(residual));
  }
};

template <class T>
DEVICE void load_burst(Vector<T, N> (&burst)[BURST], const T* row, int first, int inputs) {
#pragma unroll
  for (int i = 0; i < BURST; ++i) {
    const int vector = first + i * THREADS + threadIdx.x;
    burst[i] = {};
    if (vector * N < inputs) burst[i] = reinterpret_cast<const Vector<T, N>*>(row)[vector];
  }
}

DEVICE void normalise(const Params& p, Values (&burst)[BURST], const Values (&norm)[BURST], float (&squares)[WARPS]) {
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < BURST * N; ++i) sum = fmaf(burst[i / N][i % N], burst[i / N][i % N], sum);
#pragma unroll
  for (int lanes = 1; lanes < WARP; lanes *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, lanes);
  if (lane_id() == 0) squares[threadIdx.x / WARP] = sum;
  __syncthreads();
  sum = 0.f;
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) sum += squares[warp];
  const float eps = p.eps;
  const float scale = 1.f / (sqrtf(sum / int(p.inputs) + (p.eps_outside ? 0.f : eps)) + (p.eps_outside ? eps : 0.f));
#pragma unroll
  for (int i = 0; i < BURST; ++i) {
    if (i * THREADS * N >= int(p.inputs)) break;
    float values[N];
#pragma unroll
    for (int j = 0; j < N; ++j) values[j] = burst[i][j] * scale * norm[i][j];
    burst[i] = to_vector<ELEMENT, N>(values);
  }
}

// Puts a row of x into shared memory in the order that the lanes read it, with zeros up to a whole step.
DEVICE void stage_row(const Params& p, int row, Values* x, int vectors, const Values (&norm)[BURST], Shared& shared) {
  for (int first = 0; first < vectors; first += BURST * THREADS) {
    Vector<STREAM, N> loaded[BURST];
    Values burst[BURST];
    load_burst(loaded, p.x.at<STREAM>(row), first, p.inputs);
#pragma unroll
    for (int i = 0; i < BURST * N / 2; ++i) {
      const auto& own = loaded[i / 4];
      burst[i / 4].word[i % 4] =
          SAME<STREAM, ELEMENT> ? own.word[i % 4] : pack_pair<ELEMENT>(own[i % 4 * 2], own[i % 4 * 2 + 1]);
    }
    if (p.norm) normalise(p, burst, norm, shared.squares[row % 2]);
#pragma unroll
    for (int i = 0; i < BURST; ++i) {
      const int vector = first + i * THREADS + threadIdx.x, within = vector % STEP_VECTORS;
      Values ordered = burst[i];
      if (PACKED) interleave(ordered.word, burst[i].word);
      if (vector < vectors) x[vector - within + within % LANE_VECTORS * 4 + within / LANE_VECTORS] = ordered;
    }
  }
}

KERNEL(THREADS, 2, Params) {
  Shared& shared = shared_memory<Shared>();
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), rows = p.rows;
  const int steps = (int(p.inputs) + STEP_VECTORS * N - 1) / (STEP_VECTORS * N), turns = (steps + WARPS - 1) / WARPS;
  const int pitch = steps * STEP_VECTORS + 4, sums = rows * WARPS * TILE_ROWS;  // the 4 is against bank conflicts
  float* partials = reinterpret_cast<float*>(&shared + 1);
  Values* x = reinterpret_cast<Values*>(partials + 2 * sums);

  if (TRIGGER == 0) griddepcontrol_launch_dependents();
  Values norm[BURST];
  load_burst(norm, p.norm.at<ELEMENT>(0), 0, p.norm ? p.inputs : 0);
  Producer producer;
  producer.tile = blockIdx.x;
#pragma unroll 1
  for (Stage& stage : shared.stages[warp]) producer.fill(p, stage, warp, turns);
  griddepcontrol_wait();
  if (TRIGGER == 1) griddepcontrol_launch_dependents();

  Epilogue epilogue;
  epilogue.load(p, blockIdx.x);
  for (int row = 0; row < rows; ++row) stage_row(p, row, x + row * pitch, steps * STEP_VECTORS, norm, shared);
  __syncthreads();
  if (TRIGGER == 2) griddepcontrol_launch_dependents();

  const Values* own_x = x + min(lane_id() / 4, rows - 1) * pitch + lane_id() % 4;
  for (int tile = blockIdx.x, slot = 0, buffer = 0; tile < int(p.tiles); buffer ^= 1) {
    float acc[2][4] = {};
    if (TRIGGER == 3 && tile + p.ctas >= p.tiles) griddepcontrol_launch_dependents();
#pragma unroll 1
    for (int step = warp; step < turns * WARPS; step += WARPS, slot = slot + 1 < STAGES ? slot + 1 : 0) {
      cp_async_wait<STAGES - 1>();
      __syncwarp();
      const Operand operand(shared.stages[warp][slot]);
      __syncwarp();
      producer.fill(p, shared.stages[warp][slot], warp, turns);
      if (step < steps) operand.multiply(acc, own_x + step * STEP_VECTORS);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = lane_id() % 4 * 2 + i % 2, weight_row = lane_id() / 4 + i / 2 * 8;
      if (row < rows) partials[buffer * sums + (row * WARPS + warp) * TILE_ROWS + weight_row] = acc[0][i] + acc[1][i];
    }
    __syncthreads();
    epilogue.store(p, partials + buffer * sums);
    epilogue.load(p, tile += int(p.ctas));
  }
}
