// What the kernels that multiply by a 4-bit matrix share.
//
// GRAIN is 16, 4 or 1: an output's blocks are a multiple of it, and its scales and codes are aligned to that many
// blocks, or to 16 bytes if that is less.
//
// With MATRICES = 2 the kernel multiplies by an MLP's gate and up. Half of a block's lines then come from each, and it
// stores ACTIVATION of the first sum times the second.
#pragma once
#include "decode.cuh"
#include "gating.cuh"

constexpr int TILE_OUTPUTS = 16, TILE_ROWS = 8;   // of one tensor-core product
constexpr int PIECE_BLOCKS = 2, PIECE_WORDS = 4;  // a piece is 16 bytes of codes

struct Matrix {
  Array codes, scales;       // (output, byte, batch) and (output, block, batch)
  Array global_scale, bias;  // (output), or absent
};

struct Product {
  Array x, x_scales;  // (row, byte or value) and, if x is 4-bit too, (row, block)
  Matrix matrices[MATRICES];
  Array y;  // (row, output)
  i64 rows, outputs, blocks;
  Divisor tiles;  // along the axis that varies fastest in the grid
};

// Turns an output's sums into its value. It is made early, so that its loads are not waited for.
struct Finisher {
  float global_scale[MATRICES] = {}, bias[MATRICES] = {};

  DEVICE void load(const Product& p, int output) {
#pragma unroll
    for (int i = 0; i < MATRICES; ++i)
      global_scale[i] = *p.matrices[i].global_scale.at<float>(output), bias[i] = p.matrices[i].bias.load_or(0, output);
  }

  DEVICE float operator()(const float (&sums)[MATRICES], float unit) const {
    const auto value = [&](int i) { return sums[i] * (global_scale[i] * unit) + bias[i]; };
    return MATRICES == 1 ? value(0) : activate<ACTIVATION>(value(0)).value * value(MATRICES - 1);
  }
};

struct Piece {
  u32 codes[PIECE_WORDS], scales;
};

// The outputs from which a lane reads pieces straight into registers. Outputs and blocks past the end repeat the last
// ones, so their sums must not be stored, or they must meet zeros.
template <int COUNT>
struct Lines {
  char *codes[COUNT], *scales[COUNT];
  int blocks;

  DEVICE Lines(const Product& p, int first_output, int spacing, int batch) : blocks(p.blocks) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const Matrix& matrix = p.matrices[i / (COUNT / MATRICES)];
      const int output = min(first_output + i % (COUNT / MATRICES) * spacing, int(p.outputs) - 1);
      codes[i] = pinned_global(advance(matrix.codes.at<char>(0, 0, batch), output, matrix.codes.stride[0]));
      scales[i] = pinned_global(advance(matrix.scales.at<char>(0, 0, batch), output, matrix.scales.stride[0]));
    }
  }

  DEVICE void load(Piece (&pieces)[COUNT], int block) const {
    constexpr int AT_ONCE = GRAIN > 1 ? PIECE_BLOCKS : 1;
#pragma unroll
    for (int part = 0; part < PIECE_BLOCKS; part += AT_ONCE) {
      const int index = min(block + part, blocks - AT_ONCE) / u32(AT_ONCE);
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        const char* own_codes = advance(codes[i], index, AT_ONCE * BLOCK_BYTES);
        const char* own_scales = advance(scales[i], index, AT_ONCE);
        if constexpr (AT_ONCE > 1) {
          load_once(pieces[i].codes, own_codes);
          pieces[i].scales = *reinterpret_cast<const u16*>(own_scales);
        } else {
          const auto words = *reinterpret_cast<const Vector<f32, 2>*>(own_codes);
          pieces[i].codes[2 * part] = words.word[0], pieces[i].codes[2 * part + 1] = words.word[1];
          pieces[i].scales = (part ? pieces[i].scales : 0) | *reinterpret_cast<const u8*>(own_scales) << 8 * part;
        }
      }
    }
  }
};

// A word of each of a lane's two outputs as the 16-row operands of two products, times `scale_factors`.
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

// A block's sums over each of PARTS parts of K, on their way to being added and stored in whole lines.
template <int PARTS, int ROW_COUNT, int OUTPUT_COUNT>
struct Partials {
  float sums[PARTS][ROW_COUNT][OUTPUT_COUNT + 4];  // padded against bank conflicts

  // Takes a lane's four sums of the tile that starts at `row` and `output`, and whose halves lie `apart`.
  DEVICE void put(const float* tile, int part, int row, int output, int apart = TILE_OUTPUTS / 2) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums[part][row + lane_id() % 4 * 2 + i % 2][output + lane_id() / 4 + i / 2 * apart] = tile[i];
  }
};

// A thread's part in storing `Partials`.
template <class T, int LINE_COUNT, int THREAD_COUNT>
struct Storer {
  static constexpr int OUTPUT_COUNT = LINE_COUNT / MATRICES, ROWS_AT_ONCE = THREAD_COUNT / OUTPUT_COUNT;
  int output;
  Finisher finish;

  DEVICE Storer(const Product& p, int first_output) : output(first_output + threadIdx.x % OUTPUT_COUNT) {
    if (output < p.outputs) finish.load(p, output);
  }

  template <int PARTS, int ROW_COUNT>
  DEVICE void store(const Product& p, const Partials<PARTS, ROW_COUNT, LINE_COUNT>& partials, int first_row) const {
    if (output >= p.outputs || threadIdx.x >= ROWS_AT_ONCE * OUTPUT_COUNT) return;
    const int first = threadIdx.x / OUTPUT_COUNT, rows = min(int(p.rows) - first_row, ROW_COUNT);
    T* y = p.y.at<T>(first_row + first, output);
#pragma unroll 4
    for (int row = first; row < rows; row += ROWS_AT_ONCE, y += ROWS_AT_ONCE * p.y.stride[0]) {
      float sums[MATRICES];
#pragma unroll
      for (int matrix = 0; matrix < MATRICES; ++matrix) {
        const int line = matrix * OUTPUT_COUNT + threadIdx.x % OUTPUT_COUNT;
        sums[matrix] = partials.sums[0][row][line];
#pragma unroll
        for (int i = 1; i < PARTS; ++i) sums[matrix] += partials.sums[i][row][line];
      }
      *y = narrow<T>(finish(sums, SCALED_UNIT));
    }
  }
};
