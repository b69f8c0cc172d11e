// Few rows times one matrix, or gate and up at once, on any card. Both operands go straight to registers.
//
// The weights are the tensor core's 16-row operand. The order along K is free if both sides agree, so a lane reads 16
// adjacent bytes of a line, and the same of a row of activations. Warps take turns along K, 128 bytes at a time, and
// add their sums through shared memory at the end. f32 values are split exactly into three bf16 terms.
//
// Parameters: those of epilogue.cuh, ROWS, WIDTH (lines of weights, of all matrices together), WARPS, DEPTH (turns in
// flight), RESIDENT, and ALIGNED: all lines consist of whole, aligned vectors.
#include "epilogue.cuh"

constexpr bool SPLIT = SAME<INPUT, f32>;
constexpr int THREADS = WARPS * WARP, OUTPUTS = WIDTH / MATRICES;
constexpr int N = VECTOR_BYTES / sizeof(INPUT), LOADS = 2, STEP = LOADS * 4 * N, TURN = WARPS * STEP;
constexpr int WEIGHT_LINES = WIDTH / 8, X_LINES = ROWS / 8;  // of a lane
using Unit = Vector<INPUT, N>;
using Sums = float[WEIGHT_LINES / 2][X_LINES][4];

struct Params {
  Array x, weights[2];  // (line, value), with contiguous values
  Targets targets;
  i64 inputs;
  Divisor row_tiles;
};

struct Shared {
  float sums[WARPS][ROWS][WIDTH + 4];  // padded against bank conflicts
};

// Lines past the end repeat the last one, and values past the end are zeros.
template <int COUNT, bool ONCE>
struct Lines {
  INPUT* start[COUNT];

  DEVICE void load(Unit (&units)[LOADS][COUNT], int first, int inputs) const {
    if (!ALIGNED && first >= N && first + STEP <= inputs) {  // with a vector to spare at each end
#pragma unroll
      for (int n = 0; n < COUNT * LOADS; ++n)
        load_shifted(units[n % LOADS][n / LOADS].word, start[n / LOADS] + first + n % LOADS * 4 * N);
      return;
    }
#pragma unroll
    for (int n = 0; n < COUNT * LOADS; ++n) {
      const int at = first + n % LOADS * 4 * N;
      const INPUT* source = start[n / LOADS] + at;
      Unit& unit = units[n % LOADS][n / LOADS];
      if constexpr (!ALIGNED) {
        float values[N];
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = at + i < inputs ? widen(source[i]) : 0;
        unit = to_vector<INPUT, N>(values);
      } else load_or_zeros<ONCE>(unit.word, source, at < inputs);
    }
  }
};

struct Step {
  Unit weights[LOADS][WEIGHT_LINES], x[LOADS][X_LINES];
};

struct Terms {
  u32 pairs[3][2];

  DEVICE explicit Terms(const Unit& unit) {
    float rest[N];
    widen_all(rest, unit);
#pragma unroll
    for (auto& term : pairs) term[0] = take_bf16(rest[0], rest[1]), term[1] = take_bf16(rest[2], rest[3]);
  }
};

DEVICE void add(float* c, const Unit& upper, const Unit& lower, const Unit& x) {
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

DEVICE void add(Sums& sums, const Step& step) {
#pragma unroll
  for (int n = 0; n < LOADS; ++n)
#pragma unroll
    for (int i = 0; i < WEIGHT_LINES; i += 2)
#pragma unroll
      for (int j = 0; j < X_LINES; ++j) add(sums[i / 2][j], step.weights[n][i], step.weights[n][i + 1], step.x[n][j]);
}

KERNEL(THREADS, RESIDENT, Params) {
  Shared& shared = shared_memory<Shared>();
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), line = lane_id() / 4, part = lane_id() % 4;
  u32 tile = blockIdx.x;
  const int first_row = p.row_tiles.take(tile) * ROWS, first_output = tile * OUTPUTS;
  const int rows = p.targets.rows, outputs = p.targets.outputs, inputs = p.inputs;
  Lines<WEIGHT_LINES, true> weights;
  Lines<X_LINES, false> x;
#pragma unroll
  for (int i = 0; i < WEIGHT_LINES; ++i) {
    const int output = min(first_output + 8 * i % OUTPUTS + line, outputs - 1);
    weights.start[i] = pinned_global(p.weights[8 * i / OUTPUTS].at<INPUT>(output));
  }
#pragma unroll
  for (int i = 0; i < X_LINES; ++i) x.start[i] = pinned_global(p.x.at<INPUT>(min(first_row + 8 * i + line, rows - 1)));

  // LINEAR follows a kernel that writes only the hidden values and has awaited the others, so weights need not wait.
  if (MODE != LINEAR) await_earlier_kernels();
  Step steps[DEPTH];
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) weights.load(steps[i].weights, warp * STEP + i * TURN + part * N, inputs);
  if (MODE == LINEAR) await_earlier_kernels();
  admit_next_kernel();
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) x.load(steps[i].x, warp * STEP + i * TURN + part * N, inputs);

  Sums sums = {};
  for (int first = warp * STEP; first < inputs;) {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i, first += TURN) {
      if (first >= inputs) break;
      add(sums, steps[i]);
      if (first + DEPTH * TURN >= inputs) continue;
      weights.load(steps[i].weights, first + DEPTH * TURN + part * N, inputs);
      x.load(steps[i].x, first + DEPTH * TURN + part * N, inputs);
    }
  }

#pragma unroll
  for (int n = 0; n < WEIGHT_LINES / 2 * X_LINES * 4; ++n) {
    const int i = n / 4 / X_LINES, j = n / 4 % X_LINES;
    shared.sums[warp][8 * j + 2 * part + n % 2][16 * i + n / 2 % 2 * 8 + line] = sums[i][j][n % 4];
  }
  __syncthreads();
  for (int n = threadIdx.x; n < min(rows - first_row, ROWS) * OUTPUTS; n += THREADS) {
    const int row = n / OUTPUTS, output = n % OUTPUTS;
    if (first_output + output >= outputs) continue;
    float totals[MATRICES][1];
#pragma unroll
    for (int matrix = 0; matrix < MATRICES; ++matrix) {
      float total = p.targets.bias[matrix].load_or(0, first_output + output);
#pragma unroll
      for (int i = 0; i < WARPS; ++i) total += shared.sums[i][row][matrix * OUTPUTS + output];
      totals[matrix][0] = rounded(total);
    }
    Span<1>(p.targets, first_row + row, first_output + output).finish(totals);
  }
}
