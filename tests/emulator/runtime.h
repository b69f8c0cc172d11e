// The emulator's runtime, as a kernel sees it. runtime.cpp is compiled once and optimised. A kernel includes no
// standard header, since parsing and instantiating those would take longer than the kernel itself.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

struct Index {
  u32 x;
};
extern Index threadIdx, blockIdx;

namespace emulator {

struct Barrier {
  int arrived = 0, generation = 0;
};

// A WGMMA whose A operand is in registers, or else at the descriptor address a[0].
struct Wgmma {
  bool is_f16, a_in_registers;
  float* c;
  u32 a[4], b;
  int n;
  int half, group;               // or 0 if B is in swizzled boxes
  bool transpose_b, accumulate;  // only for those
};

// Runs a grid, and returns a fault or null.
const char* run(void (*kernel)(), int blocks, int threads, char* shared, int shared_bytes);
void report(const char* fault);
void sleep_until(const Barrier& barrier, int generation);

u32 shuffle(u32 value, int lane);
u32 multiply_add(bool is_f16, u32 a, u32 b, u32 c);
void mma(bool is_f16, float& c0, float& c1, float& c2, float& c3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1);
void ldmatrix(bool transpose, u32* words, const void* own_row);
void stmatrix_transposed(void* own_row, const u32* words);
void copy(void* target, const void* source, int bytes, const void* must_be_aligned);

void cp_async(void* shared, const void* global, int bytes, bool exists);
void cp_async_wait(int pending);

u32 shared_offset(const void* shared);
void wgmma(const Wgmma& wgmma);
void wgmma_wait(int pending);
void tma_load(void* shared, const char* data, i64 rows, i64 columns, i64 pitch, i64 box_rows, int row, int column);
void tma_store(const void* source, char* data, i64 rows, i64 columns, i64 pitch, i64 box_rows, int row, int column);

}  // namespace emulator

// CUDA's own functions, and those of ptx.cuh and hopper.cuh that are no templates.
void __syncwarp();
void __syncthreads();
u32 __ballot_sync(u32 mask, bool value);
u32 __reduce_max_sync(u32 mask, u32 value);
u32 __byte_perm(u32 low, u32 high, u32 selector);
u32 __brev(u32 value);
void sincospif(float x, float* sine, float* cosine);

u32 pack_bf16(float low, float high);
u32 pack_f16(float low, float high);
float unpack_f16(u16 bits);
u32 permute_with_signs(u32 low, u32 high, u32 selector);
float fast_exp2(float x);
u32 movmatrix(u32 pair);
void cp_async_commit();
void wgmma_commit();
