// What the GEMM and GEMV kernels on 4-bit weights share.
//
// GRAIN is 16, 4 or 1: an output's blocks are a multiple of it, and its scales and codes are aligned to that many
// blocks, or to 16 bytes if that is less.
//
// With MATRICES = 2 the kernel multiplies by an MLP's gate and up. Half of a CTA's rows of weights then come from each,
// and its epilogue stores ACTIVATION of the first result times the second.
#pragma once
#include "nvfp4.cuh"
#include "gating.cuh"

constexpr int TILE_OUTPUTS = 16, TILE_ROWS = 8;         // of one MMA
constexpr int FRAGMENT_BLOCKS = 2, FRAGMENT_WORDS = 4;  // a fragment is 16 bytes of codes

struct Matrix {
  Array codes, scales;       // (output, byte, batch) and (output, block, batch)
  Array global_scale, bias;  // (output, batch) and (output), or absent
};

struct GemmParams {
  Array x, x_scales;  // (row, byte or value) and, if x is 4-bit too, (row, block)
  Matrix matrices[MATRICES];
  Array y;  // (row, output)
  i64 rows, outputs, blocks;
  Divisor tiles;  // along the axis that varies fastest in the grid
};

// Turns an output's accumulators into its value. It is made early, so that its loads are not waited for.
struct Epilogue {
  float global_scale[MATRICES] = {}, bias[MATRICES] = {};

  DEVICE void load(const GemmParams& p, int output) {
#pragma unroll
    for (int i = 0; i < MATRICES; ++i)
      global_scale[i] = *p.matrices[i].global_scale.at<float>(output), bias[i] = p.matrices[i].bias.load_or(0, output);
  }

  DEVICE float operator()(const float (&acc)[MATRICES], float unit) const {
    const auto value = [&](int i) { return acc[i] * (global_scale[i] * unit) + bias[i]; };
    return MATRICES == 1 ? value(0) : activate<ACTIVATION>(value(0)).value * value(MATRICES - 1);
  }
};

struct Fragment {
  u32 codes[FRAGMENT_WORDS], scales;
};

// The outputs from which a lane reads fragments straight into registers. Outputs and blocks past the end repeat the
// last ones, so their accumulators must not be stored, or they must meet zeros.
template <int COUNT>
struct WeightRows {
  char *codes[COUNT], *scales[COUNT];
  int blocks;

  DEVICE WeightRows(const GemmParams& p, int first_output, int spacing, int batch) : blocks(p.blocks) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const Matrix& matrix = p.matrices[i / (COUNT / MATRICES)];
      const int output = min(first_output + i % (COUNT / MATRICES) * spacing, int(p.outputs) - 1);
      codes[i] = pinned_global(advance(matrix.codes.at<char>(0, 0, batch), output, matrix.codes.stride[0]));
      scales[i] = pinned_global(advance(matrix.scales.at<char>(0, 0, batch), output, matrix.scales.stride[0]));
    }
  }

  DEVICE void load(Fragment (&fragments)[COUNT], int block) const {
    constexpr int AT_ONCE = GRAIN > 1 ? FRAGMENT_BLOCKS : 1;
#pragma unroll
    for (int part = 0; part < FRAGMENT_BLOCKS; part += AT_ONCE) {
      const int index = min(block + part, blocks - AT_ONCE) / u32(AT_ONCE);
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        const char* own_codes = advance(codes[i], index, AT_ONCE * BLOCK_BYTES);
        const char* own_scales = advance(scales[i], index, AT_ONCE);
        if constexpr (AT_ONCE > 1) {
          load_once(fragments[i].codes, own_codes);
          fragments[i].scales = *reinterpret_cast<const u16*>(own_scales);
        } else {
          const auto words = *reinterpret_cast<const Vector<f32, 2>*>(own_codes);
          fragments[i].codes[2 * part] = words.word[0], fragments[i].codes[2 * part + 1] = words.word[1];
          fragments[i].scales = (part ? fragments[i].scales : 0) | *reinterpret_cast<const u8*>(own_scales) << 8 * part;
        }
      }
    }
  }
};

// What an expert's first matrix gives, or its gate and up.
DEVICE float activated(const float (&values)[MATRICES]) {
  return activate<ACTIVATION>(values[0]).value * (MATRICES == 1 ? 1.f : values[MATRICES - 1]);
}

// A word of each of a lane's two outputs as the 16-row operands of two MMAs, times `scale_factors`.
template <class T>
DEVICE void scaled_operands(u32 (&operands)[2][4], u32 upper_word, u32 lower_word, u32 factors) {
  u32 upper[WORD_PAIRS], lower[WORD_PAIRS];
  spread<T>(upper, upper_word);
  spread<T>(lower, lower_word);
#pragma unroll
  for (int i = 0; i < WORD_PAIRS; ++i) {
    operands[i / 2][i % 2 * 2] = multiply_pairs<T>(upper[i], repeat_half<false>(factors));
    operands[i / 2][i % 2 * 2 + 1] = multiply_pairs<T>(lower[i], repeat_half<true>(factors));
  }
}

// A CTA's partial sums over each of PARTS parts of K, on their way to being added and stored in whole rows.
template <int PARTS, int ROW_COUNT, int OUTPUT_COUNT>
struct Partials {
  float acc[PARTS][ROW_COUNT][OUTPUT_COUNT + 4];  // padded against bank conflicts

  // Takes a lane's four accumulators of the tile that starts at `row` and `output`, and whose halves lie `apart`.
  DEVICE void put(const float* tile, int part, int row, int output, int apart = TILE_OUTPUTS / 2) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      acc[part][row + lane_id() % 4 * 2 + i % 2][output + lane_id() / 4 + i / 2 * apart] = tile[i];
  }
};

// A thread's part in storing `Partials`.
template <class T, int WEIGHT_ROWS, int THREAD_COUNT>
struct Storer {
  static constexpr int OUTPUT_COUNT = WEIGHT_ROWS / MATRICES, ROWS_AT_ONCE = THREAD_COUNT / OUTPUT_COUNT;
  int output;
  Epilogue epilogue;

  DEVICE Storer(const GemmParams& p, int first_output) : output(first_output + threadIdx.x % OUTPUT_COUNT) {
    if (output < p.outputs) epilogue.load(p, output);
  }

  template <int PARTS, int ROW_COUNT>
  DEVICE void store(const GemmParams& p, const Partials<PARTS, ROW_COUNT, WEIGHT_ROWS>& partials, int first_row) const {
    if (output >= p.outputs || threadIdx.x >= ROWS_AT_ONCE * OUTPUT_COUNT) return;
    const int first = threadIdx.x / OUTPUT_COUNT, rows = min(int(p.rows) - first_row, ROW_COUNT);
    T* y = p.y.at<T>(first_row + first, output);
#pragma unroll 4
    for (int row = first; row < rows; row += ROWS_AT_ONCE, y += ROWS_AT_ONCE * p.y.stride[0]) {
      float acc[MATRICES];
#pragma unroll
      for (int matrix = 0; matrix < MATRICES; ++matrix) {
        const int matrix_row = matrix * OUTPUT_COUNT + threadIdx.x % OUTPUT_COUNT;
        acc[matrix] = partials.acc[0][row][matrix_row];
#pragma unroll
        for (int i = 1; i < PARTS; ++i) acc[matrix] += partials.acc[i][row][matrix_row];
      }
      *y = narrow<T>(epilogue(acc, SCALED_UNIT));
    }
  }
};
