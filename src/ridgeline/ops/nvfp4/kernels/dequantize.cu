// NVFP4 dequantisation: value = code * block scale * global scale. A thread takes words of codes that lie a CTA's
// threads apart, so stores coalesce.
//
// Parameters: OUTPUT, THREADS, WORDS (for each thread).
#include "nvfp4.cuh"

struct Params {
  Array codes, scales, global_scale, w;
  i64 words;
  Divisor row_words;
};

KERNEL(THREADS, 1, Params) {
  const i64 start = i64(blockIdx.x) * THREADS * WORDS, first = start + threadIdx.x;
  const int left = min(p.words - start, i64(THREADS * WORDS)) - threadIdx.x;
  griddepcontrol_wait();
  u32 codes[WORDS] = {}, scales[WORDS] = {};
  float global_scales[WORDS];
#pragma unroll
  for (int i = 0; i < WORDS; ++i) {
    global_scales[i] = *p.global_scale.at<float>(0);
    if (i * THREADS >= left) continue;
    codes[i] = reinterpret_cast<const u32*>(p.codes.data)[first + i * THREADS];
    scales[i] = reinterpret_cast<const u8*>(p.scales.data)[first / 2 + i * THREADS / 2];
  }
  if (p.global_scale.stride[0]) {
    const i64 first_row = start / p.row_words.value;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      u32 row = first - first_row * p.row_words.value + i * THREADS;
      p.row_words.take(row);
      if (i * THREADS < left) global_scales[i] = *p.global_scale.at<float>(first_row + row);
    }
  }
#pragma unroll
  for (int i = 0; i < WORDS; ++i) {
    const float unit = unpack_f16(scales_as_f16(scales[i])) * global_scales[i];
    u32 pairs[WORD_PAIRS];
    float values[WORD_VALUES];
    values_as_f16(pairs, codes[i]);
#pragma unroll
    for (int j = 0; j < WORD_VALUES; ++j) values[j] = unpack_f16(pairs[j % WORD_PAIRS] >> j / WORD_PAIRS * 16) * unit;
    if (i * THREADS < left)
      store_vector<WORD_VALUES>(reinterpret_cast<OUTPUT*>(p.w.data) + (first + i * THREADS) * WORD_VALUES, values);
  }
}
