// Pre-shuffles activations into the order that wgmma_gemm.cu and grouped_gemm.cu want in shared memory, padded with
// zeros to whole tiles and stages. With `sources` it also gathers the rows; a negative source gives zeros.
//
// There a lane holds 32 adjacent values of each step of 128, so the 16 bytes that a tensor core reads for one row are
// one pair from each of four lanes. Within a tile of rows and a step, the order is (word of a lane, pair, row, lane).
//
// Parameters: THREADS.
#include "nvfp4.cuh"

constexpr int LANES = 4, LANE_WORDS = 4;
using Word = Vector<bf16, WORD_VALUES>;  // or f16: only bits move

struct Params {
  Array x, sources, arranged;  // the last is (tile of rows, step, value)
  i64 rows, words, threads;
  Divisor tile_rows, steps;
};

KERNEL(THREADS, 1, Params) {
  const u32 thread = blockIdx.x * THREADS + threadIdx.x, word = thread % LANE_WORDS;
  u32 tile = thread / LANE_WORDS;
  const u32 tile_row = p.tile_rows.take(tile), tile_rows = p.tile_rows.value;
  const u32 step = p.steps.take(tile), row = tile * tile_rows + tile_row;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (thread >= p.threads) return;

  const int source = row >= p.rows ? -1 : p.sources ? *p.sources.at<int>(row) : int(row);
  Word values[LANES] = {}, pairs[LANES];
#pragma unroll
  for (int lane = 0; lane < LANES; ++lane)
    if (const u32 own = (step * LANES + lane) * LANE_WORDS + word; source >= 0 && own < p.words)
      values[lane] = reinterpret_cast<const Word*>(p.x.at<bf16>(source))[own];
#pragma unroll
  for (int lane = 0; lane < LANES; ++lane) interleave(pairs[lane].word, values[lane].word);
  Word* target = reinterpret_cast<Word*>(p.arranged.at<bf16>(tile, step)) + word * WORD_PAIRS * tile_rows + tile_row;
#pragma unroll
  for (int i = 0; i < WORD_PAIRS; ++i)
    target[i * tile_rows] = {pairs[0].word[i], pairs[1].word[i], pairs[2].word[i], pairs[3].word[i]};
}
