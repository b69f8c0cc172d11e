// Every inline PTX instruction that the kernels use, for sm_80 and newer.
// The test suite swaps this one file for a C++ twin to run the kernels on a CPU.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, resident_blocks, Params) \
  extern "C" __global__ void __launch_bounds__(threads, resident_blocks) kernel(const __grid_constant__ Params p)

template <class Layout>
DEVICE Layout& shared_memory() {
  static_assert(sizeof(Layout) <= SHARED_BYTES, "the route reserves too little shared memory");
  extern __shared__ __align__(128) char shared_bytes[];
  return *reinterpret_cast<Layout*>(shared_bytes);
}

// Hides a value's origin, so that work which depends on it stays in its rare branch. The compiler would
// otherwise lift that work out of the loop and hold the results in registers.
DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

DEVICE i64 opaque(i64 value) {
  asm volatile("" : "+l"(value));
  return value;
}

// pointer + count * bytes. Left to itself, the compiler turns a series of these into 64-bit additions, at twice the
// cost.
DEVICE char* advance(char* pointer, int count, int bytes) {
  i64 offset;
  asm("mul.wide.s32 %0, %1, %2;" : "=l"(offset) : "r"(count), "r"(bytes));
  return pointer + offset;
}

DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 pack_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 multiply_bf16(u32 a, u32 b) {
  constexpr u32 NEGATIVE_ZEROS = 0x80008000u;  // sm_80 has only the fused form
  u32 pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(NEGATIVE_ZEROS));
  return pair;
}

DEVICE float unpack_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// One special-function instruction each, good to about 2^-22. Subnormal values become zero.
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Reads `value` from the lane that is |OFFSET| below this one, or above if OFFSET is negative. Returns whether that
// lane exists, which the instruction tells for free.
template <int OFFSET>
DEVICE bool shift_lanes(float& shifted, float value) {
  int exists;
  if constexpr (OFFSET > 0)
    asm volatile("{.reg .pred p; shfl.sync.up.b32 %0|p, %2, %3, 0, -1; selp.b32 %1, 1, 0, p;}"
                 : "=f"(shifted), "=r"(exists)
                 : "f"(value), "n"(OFFSET));
  else
    asm volatile("{.reg .pred p; shfl.sync.down.b32 %0|p, %2, %3, 31, -1; selp.b32 %1, 1, 0, p;}"
                 : "=f"(shifted), "=r"(exists)
                 : "f"(value), "n"(-OFFSET));
  return exists;
}

// c += a (16x16) * b (16x8), with operands in the fragment layout of mma.m16n8k16.
DEVICE void mma_bf16(float& c0, float& c1, float& c2, float& c3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Starts to fill SIZE (4, 8 or 16) aligned bytes of shared memory: from global memory if `exists`, else with zeros.
// L2 fetches the whole line, which a neighbouring block is about to need.
template <int SIZE = 16>
DEVICE void copy_async(void* shared, const void* global, bool exists = true) {
  const u32 target = static_cast<u32>(__cvta_generic_to_shared(shared)), bytes = exists ? SIZE : 0;
  if constexpr (SIZE == 16)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(global), "r"(bytes)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;" ::"r"(target), "l"(global), "r"(bytes),
                 "n"(SIZE)
                 : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
