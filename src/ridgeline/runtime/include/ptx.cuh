// Every inline PTX instruction that the kernels use, for sm_80 and newer.
// The test suite swaps this one file for a C++ emulation to run the kernels on a CPU.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, blocks_per_sm, Params, ...)                    \
  extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm) \
      __VA_ARGS__ KERNEL_NAME(const __grid_constant__ Params p)

template <class Layout>
DEVICE Layout& shared_memory() {
  static_assert(sizeof(Layout) <= SHARED_BYTES, "the route reserves too little shared memory");
  extern __shared__ __align__(1024) char shared_bytes[];
  return *reinterpret_cast<Layout*>(shared_bytes);
}

// Hides a value's origin, so that work which depends on it stays in its rare branch. The compiler would
// otherwise lift that work out of the loop and hold the results in registers.
DEVICE int optimization_barrier(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

DEVICE i64 optimization_barrier(i64 value) {
  asm volatile("" : "+l"(value));
  return value;
}

// The same address, which then stays in registers. The compiler would otherwise work it out again at every use. All
// lanes of the warp must come here.
template <class T>
DEVICE T* pinned_shared(T* pointer) {
  const u32 address = __shfl_sync(0xffffffffu, static_cast<u32>(__cvta_generic_to_shared(pointer)), threadIdx.x);
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

template <class T>
DEVICE T* pinned_global(T* pointer) {
  pointer = reinterpret_cast<T*>(__shfl_sync(0xffffffffu, reinterpret_cast<i64>(pointer), threadIdx.x));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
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

DEVICE u32 multiply_add_bf16(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

DEVICE u32 multiply_add_f16(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// All ones in each half where a >= b, for numbers that are not negative.
template <bool F16>
DEVICE u32 compare_pairs(u32 a, u32 b) {
  u32 mask;
  if constexpr (F16) asm("set.ge.u32.f16x2 %0, %1, %2;" : "=r"(mask) : "r"(a), "r"(b));
#if __CUDA_ARCH__ >= 900
  else asm("set.ge.u32.bf16x2 %0, %1, %2;" : "=r"(mask) : "r"(a), "r"(b));
#else
  else mask = __vcmpgeu2(a, b);
#endif
  return mask;
}

// Both halves become the low one, or the high one. Written so, it folds into the multiplication that follows.
template <bool HIGH>
DEVICE u32 repeat_half(u32 pair) {
  if constexpr (HIGH) asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h};}" : "+r"(pair));
  else asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l};}" : "+r"(pair));
  return pair;
}

// The bits of `ones` where `mask` is set, and those of `zeros` elsewhere, in one instruction.
DEVICE u32 select_bits(u32 mask, u32 ones, u32 zeros) {
  u32 word;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(word) : "r"(mask), "r"(ones), "r"(zeros));
  return word;
}

// Like __byte_perm, but a selector digit with bit 3 set gives eight copies of its byte's sign.
DEVICE u32 permute_with_signs(u32 low, u32 high, u32 selector) {
  u32 word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selector));
  return word;
}

#if __CUDA_ARCH__ >= 890
#define HAS_E4M3
DEVICE u32 e4m3_to_f16(u16 bytes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  return pair;
}

// Rounds to nearest even, and saturates at 448.
DEVICE u16 pack_e4m3(float low, float high) {
  u16 bytes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  return bytes;
}
#endif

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

DEVICE float fast_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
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

DEVICE void mma_f16(float& c0, float& c1, float& c2, float& c3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Loads four 8x8 matrices of 16-bit values from shared memory as fragments. Lane 8j + i names row i of matrix j.
template <bool TRANSPOSE>
DEVICE void ldmatrix(u32* words, const void* row) {
#define LOAD(options)                                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" options ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
               : "r"(static_cast<u32>(__cvta_generic_to_shared(row)))                     \
               : "memory")
  if constexpr (TRANSPOSE) LOAD(".trans");
  else LOAD("");
#undef LOAD
}

// Transposes the 8x8 matrix of which `pair` is the lane's fragment.
DEVICE u32 movmatrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Reads 16 aligned bytes that are needed once, so they get no place in L1.
DEVICE void load_once(u32* words, const void* global) {
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(global));
}

// Reads 16 aligned bytes if they exist, without a branch, and else gives zeros. ONCE is as above.
template <bool ONCE>
DEVICE void load_or_zeros(u32* words, const void* global, bool exists) {
  words[0] = words[1] = words[2] = words[3] = 0;
#define LOAD(hints)                                                                                      \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global" hints ".v4.u32 {%0,%1,%2,%3}, [%4];}" \
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])                          \
               : "l"(global), "r"(int(exists)))
  if constexpr (ONCE) LOAD(".L1::no_allocate.L2::128B");
  else LOAD("");
#undef LOAD
}

// Reads 2 or 4 bytes if they exist, without a branch, and else leaves `bits` as they are.
template <int SIZE>
DEVICE void load_element(u32& bits, const void* global, bool exists) {
#define LOAD(type)                                                                     \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global." type " %0, [%1];}" \
               : "+r"(bits)                                                            \
               : "l"(global), "r"(int(exists)))
  if constexpr (SIZE == 4) LOAD("u32");
  else LOAD("u16");
#undef LOAD
}

// Starts to bring 128 bytes into L2.
DEVICE void prefetch_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// Writes 1, 2 or 4 aligned words in one instruction. The compiler may split the copy of a struct into single words.
template <int COUNT>
DEVICE void store_words(void* global, const u32* words) {
  if constexpr (COUNT == 1) asm volatile("st.global.u32 [%0], %1;" ::"l"(global), "r"(words[0]));
  else if constexpr (COUNT == 2)
    asm volatile("st.global.v2.u32 [%0], {%1,%2};" ::"l"(global), "r"(words[0]), "r"(words[1]));
  else
    asm volatile("st.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(global), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                 "r"(words[3]));
}

// Counts a CTA, and returns whether it is the last of `count`, which leaves the counter at zero again. One thread calls
// it between two barriers. The last CTA then sees what the others wrote before theirs.
DEVICE bool arrive_at_counter(u32* counter, u32 count) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(count - 1)
               : "memory");
  return before == count - 1;
}

// Programmatic dependent launch (PDL): returns when the kernels before this one have ended and their results are
// visible.
DEVICE void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, if it has PDL, once every block has come here.
DEVICE void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Starts to fill SIZE (4, 8 or 16) aligned bytes of shared memory: from global memory if `exists`, else with zeros.
// L2 fetches the whole line, which a neighbouring block is about to need.
template <int SIZE = 16>
DEVICE void cp_async(void* shared, const void* global, bool exists = true) {
  const u32 target = static_cast<u32>(__cvta_generic_to_shared(shared)), bytes = exists ? SIZE : 0;
  if constexpr (SIZE == 16)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(global), "r"(bytes)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;" ::"r"(target), "l"(global), "r"(bytes),
                 "n"(SIZE)
                 : "memory");
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
