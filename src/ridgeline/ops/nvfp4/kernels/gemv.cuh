// A warp's part of a GEMV on tensor cores, with NVFP4 weights that go straight to registers and are dequantised there.
//
// A warp takes 16 rows of weights, 256 values of K at a step. Eight lanes cover that much of one row with 16 bytes
// each. The weights are the MMA's 16-row operand. One row of activations would leave seven of the other operand's eight
// columns idle, so column j gets only the activations of fragment j, and zeros elsewhere. Each lane then receives the
// sum over a block of its own, and the block's scale costs one multiply-add instead of eight multiplications.
//
// With FP4_HARDWARE the weights become f16 by one instruction a pair. bf16 activations are then scaled into f16, which
// is exact for all but those 2^32 times smaller than the largest.
//
// Parameters: INPUT (bf16, f16 or fp4), FP4_HARDWARE, WARPS, PREFETCH_DISTANCE (steps in flight), and those of
// gemm.cuh.
#pragma once
#include "magnitudes.cuh"
#include "gemm.cuh"

struct fp4;
constexpr bool PACKED = SAME<INPUT, fp4>;
using Half = Choose<PACKED, f16, INPUT>::Type;
using Operand = Choose<FP4_HARDWARE, f16, Half>::Type;  // of the MMA

constexpr int THREADS = WARPS * WARP;
constexpr int FRAGMENTS = 8, STEP_BLOCKS = FRAGMENTS * FRAGMENT_BLOCKS;
constexpr int OUTPUTS = 16, LOAD_OUTPUTS = WARP / FRAGMENTS, LOADS = OUTPUTS / LOAD_OUTPUTS;
constexpr int STORED = OUTPUTS / MATRICES;
constexpr int ZEROS = FRAGMENTS,
              X_COLUMNS = FRAGMENTS + 2;  // idle lanes read zeros, and the last column avoids bank conflicts

using Word = Vector<Half, WORD_VALUES>;  // the activations that meet one word of codes

struct Shared {
  Word x[WARPS][FRAGMENT_WORDS][X_COLUMNS];
  float acc[WARPS][OUTPUTS];
};

struct Step {
  Fragment fragments[LOADS];
  Word x;  // if PACKED: a word of codes, and its scale
};

struct Source {
  WeightRows<LOADS> weight_rows;
  char *x, *x_scales;

  DEVICE Source(const GemmParams& p, int first, int batch, char* x)
      : weight_rows(p, first + lane_id() / FRAGMENTS, LOAD_OUTPUTS, batch),
        x(x),
        x_scales(PACKED ? pinned_global(p.x_scales.at<char>(batch)) : nullptr) {}

  DEVICE void load_x(Step& step, int first_block) const {
    const u32 word = 2 * first_block + lane_id();
    step.x = {};
    if (word < 2 * weight_rows.blocks) {
      if constexpr (PACKED) step.x = {reinterpret_cast<u32*>(x)[word], reinterpret_cast<u8*>(x_scales)[word / 2]};
      else step.x = reinterpret_cast<Word*>(x)[word];
    }
  }

  DEVICE void load_weights(Step& step, int first_block) const {
    weight_rows.load(step.fragments, first_block + lane_id() % FRAGMENTS * FRAGMENT_BLOCKS);
  }
};

DEVICE float power_of_two(int exponent) { return __uint_as_float((127 + exponent) << 23); }

DEVICE void unpack_weights(u32* pairs, u32 word) {
  if constexpr (FP4_HARDWARE) e2m1_to_f16(pairs, word);
  else spread<Half>(pairs, word);
}

// A lane's accumulators. It gets two columns for each output, and only one of them is its own.
struct Accumulators {
  float column[LOADS][2] = {};
  // bf16 activations are multiplied by 2^boost, as much as `Operand` can bear. bf16 weights are 2^-126 of their size.
  int boost = 126;

  DEVICE void lower_boost(const Word& x) {
    constexpr int TOP_EXPONENT = FP4_HARDWARE ? 127 + 14 : 254;
    const int bearable = TOP_EXPONENT - min(int(__reduce_max_sync(ALL_LANES, largest_magnitude(x)) >> 23), 254);
    if (bearable >= boost) return;
#pragma unroll
    for (int i = 0; i < 2 * LOADS; ++i) column[i / 2][i % 2] *= power_of_two(max(bearable - boost, -127));
    boost = bearable;
  }

  // Returns the activations as `Operand`, in the order of `unpack_weights`.
  DEVICE Word prepare(const Word& x) {
    Word pairs = x;
    if constexpr (SAME<INPUT, bf16>) lower_boost(x);
    if constexpr (PACKED && FP4_HARDWARE) e2m1_to_f16(pairs.word, x.word[0]);
    else if constexpr (PACKED) values_as_f16(pairs.word, x.word[0]);
    else if constexpr (!FP4_HARDWARE) interleave(pairs.word, x.word);

    const float factor = power_of_two(boost);
#pragma unroll
    for (u32& pair : pairs.word) {
      if constexpr (PACKED) pair = multiply_pairs<f16>(pair, repeat_half<false>(scales_as_f16(x.word[1])));
      else if constexpr (!SAME<Operand, Half>) pair = pack_f16(low_bf16(pair) * factor, high_bf16(pair) * factor);
      else if constexpr (SAME<Half, bf16>)
        pair = multiply_pairs<bf16>(pair, repeat_half<true>(__float_as_uint(factor)));
    }
    return pairs;
  }

  // The lanes exchange their activations through `written` and `read`.
  DEVICE void add(const Step& step, Word* written, const Word* read) {
    const Word own = prepare(step.x);
    __syncwarp();
    *written = own;
    __syncwarp();
#pragma unroll
    for (int block = 0; block < FRAGMENT_BLOCKS; ++block) {
      const Word x[] = {read[2 * block * X_COLUMNS], read[(2 * block + 1) * X_COLUMNS]};
#pragma unroll
      for (int i = 0; i < LOADS; i += 2) {
        float c[4] = {};
#pragma unroll
        for (int word = 0; word < 2; ++word) {
          u32 upper[WORD_PAIRS], lower[WORD_PAIRS];
          unpack_weights(upper, step.fragments[i].codes[2 * block + word]);
          unpack_weights(lower, step.fragments[i + 1].codes[2 * block + word]);
#pragma unroll
          for (int j = 0; j < WORD_PAIRS; j += 2)
            mma<Operand>(c, upper[j], lower[j], upper[j + 1], lower[j + 1], x[word].word[j], x[word].word[j + 1]);
        }
#pragma unroll
        for (int j = 0; j < 4; ++j)
          column[i + j / 2][j % 2] += c[j] * unpack_f16(scales_as_f16(step.fragments[i + j / 2].scales) >> 16 * block);
      }
    }
  }

  DEVICE float of_warp(int i) const {
    float sum = lane_id() / 4 % 2 ? column[i][1] : column[i][0];
#pragma unroll
    for (int distance = 1; distance < FRAGMENTS; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    if constexpr (FP4_HARDWARE) return SAME<INPUT, bf16> ? sum * power_of_two(-boost) : sum;
    else return sum * (SAME<INPUT, bf16> ? power_of_two(126 - boost) : SPREAD_UNIT<f16>);
  }
};

// Where a warp's lanes exchange their activations.
struct Exchange {
  Word* written;
  const Word* read;

  DEVICE Exchange(Shared& shared, int warp) {
    const int lane = lane_id();
    if (lane < FRAGMENT_WORDS) shared.x[warp][lane][ZEROS] = {};
    written = pinned_shared(&shared.x[warp][lane % FRAGMENT_WORDS][lane / FRAGMENT_WORDS]);
    read = pinned_shared(&shared.x[warp][0][lane / FRAGMENTS == lane % 4 ? lane % FRAGMENTS : ZEROS]);
  }
};

// Sums over every PARTS-th step from `part` on. `meanwhile` runs once the first weights are on their way, and
// before x is read.
template <int PARTS, class Meanwhile>
DEVICE Accumulators accumulate(const Source& source, const Exchange& exchange, int part, Meanwhile meanwhile) {
  constexpr int TURN = PARTS * STEP_BLOCKS;
  const int blocks = source.weight_rows.blocks;
  Step steps[PREFETCH_DISTANCE];
  int block = part * STEP_BLOCKS;
#pragma unroll
  for (int i = 0; i < PREFETCH_DISTANCE; ++i)
    if (block + i * TURN < blocks) source.load_weights(steps[i], block + i * TURN);
  meanwhile();
#pragma unroll
  for (int i = 0; i < PREFETCH_DISTANCE; ++i) source.load_x(steps[i], block + i * TURN);

  Accumulators acc;
  while (block < blocks) {
#pragma unroll
    for (int i = 0; i < PREFETCH_DISTANCE; ++i, block += TURN) {
      if (block >= blocks) break;
      acc.add(steps[i], exchange.written, exchange.read);
      if (const int next = block + PREFETCH_DISTANCE * TURN; next < blocks)
        source.load_x(steps[i], next), source.load_weights(steps[i], next);
    }
  }
  return acc;
}

// Adds the warps' results for the thread's output, of each matrix.
DEVICE void add_warps(float (&totals)[MATRICES], const Shared& shared) {
#pragma unroll
  for (int i = 0; i < MATRICES * WARPS; ++i)
    totals[i / WARPS] += shared.acc[i % WARPS][i / WARPS * STORED + threadIdx.x];
}
