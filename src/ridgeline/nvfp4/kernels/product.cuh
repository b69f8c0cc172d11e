// What the kernels that multiply by a 4-bit matrix share.
//
// GRAIN is 16, 4 or 1: a row's blocks are a multiple of it, and its scales and codes are aligned to that many blocks,
// or to 16 bytes if that is less.
#pragma once
#include "decode.cuh"

struct Product {
  Array x, x_scales;         // (row, byte or value) and, if x is 4-bit too, (row, block)
  Array codes, scales;       // (output, byte, matrix) and (output, block, matrix)
  Array global_scale, bias;  // (output), or absent
  Array y;                   // (row, output)
  i64 rows, outputs, blocks;
  i64 early_blocks;  // of each output, to ask L2 for while the kernel before this one still runs
  Divisor tiles;     // along the axis that varies fastest in the grid
};

template <class T>
DEVICE void mma(float* c, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  if constexpr (SAME<T, f16>) mma_f16(c[0], c[1], c[2], c[3], a0, a1, a2, a3, b0, b1);
  else mma_bf16(c[0], c[1], c[2], c[3], a0, a1, a2, a3, b0, b1);
}

// Keeps the memory busy between kernels: weights come into L2 before this kernel may read anything.
DEVICE void start(const Product& p, int first_output, int count, int matrix) {
  const int output = first_output + threadIdx.x;
  if (GRAIN > 1 && threadIdx.x < count && output < p.outputs && p.early_blocks) {
    prefetch(p.codes.at<u8>(output, 0, matrix), p.early_blocks * BLOCK_BYTES);
    if (GRAIN == 16) prefetch(p.scales.at<u8>(output, 0, matrix), p.early_blocks);
  }
  if (ADMIT == 0) admit_next_kernel();
  await_earlier_kernels();
  if (ADMIT == 1) admit_next_kernel();
}
