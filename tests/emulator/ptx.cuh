// The C++ emulation of runtime/include/ptx.cuh, with as much of CUDA as the kernels use.
#pragma once
#include "runtime.h"

#define DEVICE inline
#define KERNEL(threads, blocks_per_sm, Params, ...)                                           \
  static void kernel(const Params& p);                                                        \
  extern "C" const char* emulate(int blocks, const void* parameters, i64 bytes) {             \
    static Params p;                                                                          \
    if (bytes != sizeof(p)) return "the parameters have the wrong size";                      \
    __builtin_memcpy(&p, parameters, bytes);                                                  \
    return emulator::run([] { kernel(p); }, blocks, threads, emulator::shared, SHARED_BYTES); \
  }                                                                                           \
  static void kernel(const Params& p)

namespace emulator {
alignas(1024) static char shared[SHARED_BYTES + 128];
}

extern "C" {
float expf(float), expm1f(float), fabsf(float), rintf(float), sqrtf(float), tanhf(float);
float fmaxf(float, float), fminf(float, float), fmaf(float, float, float);
}

// Both arguments must have one type, since CUDA would convert between signed and unsigned without a word.
template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}

#define __uint_as_float(value) __builtin_bit_cast(float, u32(value))
#define __float_as_uint(value) __builtin_bit_cast(u32, float(value))

inline int __popc(u32 bits) { return bits ? 1 + __popc(bits & bits - 1) : 0; }
inline u32 __funnelshift_lc(u32 low, u32 high, u32 shift) {
  return (static_cast<unsigned long long>(high) << 32 | low) << (shift < 32 ? shift : 32) >> 32;
}
inline u32 __umulhi(u32 a, u32 b) { return static_cast<unsigned long long>(a) * b >> 32; }
inline u32 __vmaxu2(u32 a, u32 b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff); }
inline float __saturatef(float value) { return value > 0 ? min(value, 1.f) : 0; }

template <class Value>
inline Value __shfl_sync(u32, Value value, int lane) {
  return __builtin_bit_cast(Value, emulator::shuffle(__builtin_bit_cast(u32, value), lane));
}

template <class Value>
inline Value __shfl_xor_sync(u32 mask, Value value, int lanes) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ lanes);
}

template <class Value>
inline Value __shfl_up_sync(u32 mask, Value value, int distance) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane);
}

template <class Value>
inline Value __shfl_down_sync(u32 mask, Value value, int distance) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane + distance < 32 ? lane + distance : lane);
}

template <int OFFSET>
inline bool shift_lanes(float& shifted, float value) {
  const u32 lane = threadIdx.x % 32, source = lane - OFFSET;
  shifted = __shfl_sync(0, value, source < 32 ? source : lane);
  return source < 32;
}

template <class Layout>
inline Layout& shared_memory() {
  static_assert(sizeof(Layout) <= SHARED_BYTES, "the route reserves too little shared memory");
  return *reinterpret_cast<Layout*>(emulator::shared);
}

// These only steer the GPU's compiler or its caches, or order kernels, which here run one after the other.
#define optimization_barrier(value) (+(value))
#define pinned_shared(pointer) (+(pointer))
#define pinned_global(pointer) (+(pointer))
inline void prefetch_l2(const void*) {}
inline void griddepcontrol_wait() {}
inline void griddepcontrol_launch_dependents() {}

inline bool arrive_at_counter(u32* counter, u32 count) { return (*counter = (*counter + 1) % count) == 0; }
inline char* advance(char* pointer, int count, int bytes) { return pointer + i64(count) * bytes; }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_sqrt(float x) { return sqrtf(x); }
inline u32 select_bits(u32 mask, u32 ones, u32 zeros) { return (ones & mask) | (zeros & ~mask); }

template <bool F16>
inline u32 compare_pairs(u32 a, u32 b) {
  return (a >> 16 >= b >> 16 ? 0xffff0000u : 0) | (u16(a) >= u16(b) ? 0xffff : 0);
}

template <bool HIGH>
inline u32 repeat_half(u32 pair) {
  return (HIGH ? pair >> 16 : pair & 0xffff) * 0x10001;
}

inline u16 pack_e4m3(float low, float high) {
  const auto byte = [](float value) -> u32 {
    if (value != value) return 0x7f;
    const float size = min(fabsf(value), 448.f);
    const int exponent = max(int(__float_as_uint(size) >> 23) - 127, -6);
    const int steps = rintf(size / __uint_as_float((exponent - 3 + 127) << 23));  // 16 carries into the exponent
    return __float_as_uint(value) >> 31 << 7 | (exponent + 6) * 8 + steps;
  };
  return byte(high) << 8 | byte(low);
}

#define multiply_add_bf16(...) emulator::multiply_add(false, __VA_ARGS__)
#define multiply_add_f16(...) emulator::multiply_add(true, __VA_ARGS__)
#define mma_bf16(...) emulator::mma(false, __VA_ARGS__)
#define mma_f16(...) emulator::mma(true, __VA_ARGS__)

template <bool TRANSPOSE>
inline void ldmatrix(u32* words, const void* own_row) {
  emulator::ldmatrix(TRANSPOSE, words, own_row);
}

inline void load_once(u32* words, const void* global) { emulator::copy(words, global, 16, global); }

template <bool ONCE>
inline void load_or_zeros(u32* words, const void* global, bool exists) {
  exists ? load_once(words, global) : (void)__builtin_memset(words, 0, 16);
}

template <int SIZE>
inline void load_element(u32& bits, const void* global, bool exists) {
  if (exists) bits = SIZE == 4 ? *static_cast<const u32*>(global) : *static_cast<const u16*>(global);
}

template <int COUNT>
inline void store_words(void* global, const u32* words) {
  emulator::copy(global, words, 4 * COUNT, global);
}

template <int SIZE = 16>
inline void cp_async(void* shared, const void* global, bool exists = true) {
  emulator::cp_async(shared, global, SIZE, exists);
}

template <int PENDING>
inline void cp_async_wait() {
  emulator::cp_async_wait(PENDING);
}
