// Skinny GEMM with mma.sync, for few rows on any GPU: Y = X W^T, or act(X Wg^T) * (X Wu^T). Both operands go straight
// to registers, and K is split among the warps of a CTA (sliced-K).
//
// The weights are the MMA's 16-row operand. The order along K is free if both sides agree, so a lane reads 16 adjacent
// bytes of a row of weights, and the same of a row of activations. Warps take turns along K, 128 bytes at a time, and
// add their accumulators through shared memory at the end. f32 values are split exactly into three bf16 terms.
//
// Parameters: those of epilogue.cuh, ROWS, WIDTH (rows of weights, of all matrices together), WARPS, PREFETCH_DISTANCE
// (turns in flight), BLOCKS_PER_SM, and ALIGNED: all rows consist of whole, aligned vectors.
#include "epilogue.cuh"

constexpr bool SPLIT = SAME<INPUT, f32>;
constexpr int THREADS = WARPS * WARP, OUTPUTS = WIDTH / MATRICES;
constexpr int N = VECTOR_BYTES / sizeof(INPUT), LOADS = 2, STEP = LOADS * 4 * N, TURN = WARPS * STEP;
constexpr int WEIGHT_ROWS = WIDTH / 8, X_ROWS = ROWS / 8;  // of a lane
using Fragment = Vector<INPUT, N>;
using Accumulators = float[WEIGHT_ROWS / 2][X_ROWS][4];

struct Params {
  Array x, weights[2];  // (row, value), with contiguous values
  EpilogueParams epilogue;
  i64 inputs;
  Divisor row_tiles;
};

struct Shared {
  float acc[WARPS][ROWS][WIDTH + 4];  // padded against bank conflicts
};

// Rows past the end repeat the last one, and values past the end are zeros.
template <int COUNT, bool ONCE>
struct RowPointers {
  INPUT* start[COUNT];

  DEVICE void load(Fragment (&fragments)[LOADS][COUNT], int first, int inputs) const {
    if (!ALIGNED && first >= N && first + STEP <= inputs) {  // with a vector to spare at each end
#pragma unroll
      for (int n = 0; n < COUNT * LOADS; ++n)
        load_shifted(fragments[n % LOADS][n / LOADS].word, start[n / LOADS] + first + n % LOADS * 4 * N);
      return;
    }
#pragma unroll
    for (int n = 0; n < COUNT * LOADS; ++n) {
      const int at = first + n % LOADS * 4 * N;
      const INPUT* source = start[n / LOADS] + at;
      Fragment& fragment = fragments[n % LOADS][n / LOADS];
      if constexpr (!ALIGNED) {
        float values[N];
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = at + i < inputs ? widen(source[i]) : 0;
        fragment = to_vector<INPUT, N>(values);
      } else load_or_zeros<ONCE>(fragment.word, source, at < inputs);
    }
  }
};

struct Step {
  Fragment weights[LOADS][WEIGHT_ROWS], x[LOADS][X_ROWS];
};

struct Terms {
  u32 pairs[3][2];

  DEVICE explicit Terms(const Fragment& fragment) {
    float rest[N];
    widen_all(rest, fragment);
#pragma unroll
    for (auto& term : pairs) term[0] = take_bf16(rest[0], rest[1]), term[1] = take_bf16(rest[2], rest[3]);
  }
};

DEVICE void add(float* c, const Fragment& upper, const Fragment& lower, const Fragment& x) {
  if constexpr (SPLIT) {
    const Terms a(upper), b(lower), right(x);
    float fresh[4] = {};  // tensor cores truncate as they add, which f32 would show over a long sum
#pragma unroll
    for (int order = 2; order >= 0; --order)
#pragma unroll
      for (int i = 0; i <= order; ++i) {
        const u32 *u = a.pairs[i], *l = b.pairs[i], *r = right.pairs[order - i];
        mma<bf16>(fresh, u[0], l[0], u[1], l[1], r[0], r[1]);
      }
#pragma unroll
    for (int i = 0; i < 4; ++i) c[i] += fresh[i];
  } else {
#pragma unroll
    for (int i = 0; i < 4; i += 2)
      mma<INPUT>(c, upper.word[i], lower.word[i], upper.word[i + 1], lower.word[i + 1], x.word[i], x.word[i + 1]);
  }
}

DEVICE void add(Accumulators& acc, const Step& step) {
#pragma unroll
  for (int n = 0; n < LOADS; ++n)
#pragma unroll
    for (int i = 0; i < WEIGHT_ROWS; i += 2)
#pragma unroll
      for (int j = 0; j < X_ROWS; ++j) add(acc[i / 2][j], step.weights[n][i], step.weights[n][i + 1], step.x[n][j]);
}

KERNEL(THREADS, BLOCKS_PER_SM, Params) {
  Shared& shared = shared_memory<Shared>();
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), matrix_row = lane_id() / 4, part = lane_id() % 4;
  u32 tile = blockIdx.x;
  const int first_row = p.row_tiles.take(tile) * ROWS, first_output = tile * OUTPUTS;
  const int rows = p.epilogue.rows, outputs = p.epilogue.outputs, inputs = p.inputs;
  RowPointers<WEIGHT_ROWS, true> weights;
  RowPointers<X_ROWS, false> x;
#pragma unroll
  for (int i = 0; i < WEIGHT_ROWS; ++i) {
    const int output = min(first_output + 8 * i % OUTPUTS + matrix_row, outputs - 1);
    weights.start[i] = pinned_global(p.weights[8 * i / OUTPUTS].at<INPUT>(output));
  }
#pragma unroll
  for (int i = 0; i < X_ROWS; ++i)
    x.start[i] = pinned_global(p.x.at<INPUT>(min(first_row + 8 * i + matrix_row, rows - 1)));

  // LINEAR follows a kernel that writes only the intermediate activations and has awaited the others, so weights need
  // not wait.
  if (MODE != LINEAR) griddepcontrol_wait();
  Step steps[PREFETCH_DISTANCE];
#pragma unroll
  for (int i = 0; i < PREFETCH_DISTANCE; ++i) weights.load(steps[i].weights, warp * STEP + i * TURN + part * N, inputs);
  if (MODE == LINEAR) griddepcontrol_wait();
  griddepcontrol_launch_dependents();
#pragma unroll
  for (int i = 0; i < PREFETCH_DISTANCE; ++i) x.load(steps[i].x, warp * STEP + i * TURN + part * N, inputs);

  Accumulators acc = {};
  for (int first = warp * STEP; first < inputs;) {
#pragma unroll
    for (int i = 0; i < PREFETCH_DISTANCE; ++i, first += TURN) {
      if (first >= inputs) break;
      add(acc, steps[i]);
      if (first + PREFETCH_DISTANCE * TURN >= inputs) continue;
      weights.load(steps[i].weights, first + PREFETCH_DISTANCE * TURN + part * N, inputs);
      x.load(steps[i].x, first + PREFETCH_DISTANCE * TURN + part * N, inputs);
    }
  }

#pragma unroll
  for (int n = 0; n < WEIGHT_ROWS / 2 * X_ROWS * 4; ++n) {
    const int i = n / 4 / X_ROWS, j = n / 4 % X_ROWS;
    shared.acc[warp][8 * j + 2 * part + n % 2][16 * i + n / 2 % 2 * 8 + matrix_row] = acc[i][j][n % 4];
  }
  __syncthreads();
  for (int n = threadIdx.x; n < min(rows - first_row, ROWS) * OUTPUTS; n += THREADS) {
    const int row = n / OUTPUTS, output = n % OUTPUTS;
    if (first_output + output >= outputs) continue;
    float totals[MATRICES][1];
#pragma unroll
    for (int matrix = 0; matrix < MATRICES; ++matrix) {
      float total = p.epilogue.bias[matrix].load_or(0, first_output + output);
#pragma unroll
      for (int i = 0; i < WARPS; ++i) total += shared.acc[i][row][matrix * OUTPUTS + output];
      totals[matrix][0] = rounded(total);
    }
    OutputVector<1>(p.epilogue, first_row + row, first_output + output).apply(totals);
  }
}
