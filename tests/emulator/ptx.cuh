// The C++ emulation of runtime/include/ptx.cuh, with as much of CUDA as the kernels use. Threads are fibers.
//
// It is strict where a GPU may forgive: shared memory starts as NaN, an asynchronous copy lands only when it
// is awaited, and each warp runs as far ahead of the others as the barriers allow.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <vector>

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using std::max;
using std::min;

#define DEVICE inline
#define KERNEL(threads, blocks_per_sm, Params, ...)                                  \
  static void kernel(const Params& p);                                               \
  extern "C" const char* emulate(int blocks, const void* parameters, size_t bytes) { \
    static Params p;                                                                 \
    if (bytes != sizeof(p)) return "the parameters have the wrong size";             \
    memcpy(&p, parameters, bytes);                                                   \
    return emulator::run([] { kernel(p); }, blocks, threads);                        \
  }                                                                                  \
  static void kernel(const Params& p)

static struct {
  u32 x;
} threadIdx, blockIdx;

namespace emulator {

constexpr size_t STACK_BYTES = 1 << 16;

struct Copy {
  void* target;
  int size;
  char bytes[16];
};

struct Barrier {
  int arrived = 0, generation = 0;
};

struct Warp {
  Barrier barrier;
  u32 exchange[2][32][6];  // double-buffered, so that one barrier serves each collective
};

struct Thread {
  ucontext_t start;
  jmp_buf resume;
  bool started = false, done = false;
  const Barrier* waits_at = nullptr;
  int waits_for = 0;
  std::vector<Copy> open;
  std::deque<std::vector<Copy>> committed;
};

static std::vector<Thread> threads;
static std::vector<Warp> warps;
static Barrier block_barrier;
static jmp_buf scheduler;
static void (*body)();
static const char* fault;
alignas(1024) static char shared[SHARED_BYTES + 128];

inline void sleep_until(const Barrier& barrier, int generation) {
  Thread& thread = threads[threadIdx.x];
  thread.waits_at = &barrier;
  thread.waits_for = generation;
  if (!_setjmp(thread.resume)) _longjmp(scheduler, 1);
}

inline void wait(Barrier& barrier, int parties) {
  const int next = barrier.generation + 1;
  if (++barrier.arrived == parties) barrier.arrived = 0, barrier.generation = next;
  sleep_until(barrier, next);
}

inline void enter() {
  body();
  threads[threadIdx.x].done = true;
  _longjmp(scheduler, 1);
}

__attribute__((noinline)) static bool advance(u32 index) {
  Thread& thread = threads[index];
  if (thread.done || (thread.waits_at && thread.waits_at->generation < thread.waits_for)) return false;
  threadIdx.x = index;
  if (_setjmp(scheduler)) return true;
  if (thread.started) _longjmp(thread.resume, 1);
  thread.started = true;
  return setcontext(&thread.start);
}

inline const char* run(void (*kernel)(), int blocks, int count) {
  static std::vector<char> stacks(count * STACK_BYTES);
  body = kernel;
  fault = blocks > 0 ? nullptr : "the grid is empty";
  for (int block = blocks - 1; block >= 0 && !fault; --block) {
    blockIdx.x = block;
    memset(shared, 0xff, sizeof(shared));
    threads.assign(count, {});
    warps.assign(count / 32, {});
    block_barrier = {};
    for (int i = 0; i < count; ++i) {
      getcontext(&threads[i].start);
      threads[i].start.uc_stack.ss_sp = &stacks[i * STACK_BYTES];
      threads[i].start.uc_stack.ss_size = STACK_BYTES;
      makecontext(&threads[i].start, enter, 0);
    }
    for (bool any = true; any;) {
      any = false;
      for (int warp = 0; warp < count / 32; ++warp)
        for (bool moved = true; moved; any |= moved) {
          moved = false;
          for (int lane = 0; lane < 32; ++lane) moved |= advance(warp * 32 + lane);
        }
    }
    for (const Thread& thread : threads) {
      for (const auto& group : thread.committed)
        if (!group.empty()) fault = "an asynchronous copy was never awaited";
      if (!thread.done) fault = "a barrier was not reached by all of its threads";
    }
  }
  return fault;
}

// Publishes this lane's words and returns those of the whole warp.
template <class... Words>
inline auto& exchange(Words... words) {
  Warp& warp = warps[threadIdx.x / 32];
  auto& lanes = warp.exchange[warp.barrier.generation % 2];
  const u32 values[] = {words...};
  memcpy(lanes[threadIdx.x % 32], values, sizeof(values));
  wait(warp.barrier, 32);
  return lanes;
}

template <class To, class From>
inline To bits(From value) {
  To result;
  memcpy(&result, &value, sizeof(result));
  return result;
}

}  // namespace emulator

inline float __uint_as_float(u32 value) { return emulator::bits<float>(value); }
inline u32 __float_as_uint(float value) { return emulator::bits<u32>(value); }
inline void sincospif(float x, float* sine, float* cosine) { *sine = sin(M_PI * x), *cosine = cos(M_PI * x); }
inline u32 __umulhi(u32 a, u32 b) { return static_cast<unsigned long long>(a) * b >> 32; }
inline u32 __brev(u32 value) {
  u32 mirrored = 0;
  for (; value; value &= value - 1) mirrored |= 0x80000000u >> __builtin_ctz(value);
  return mirrored;
}
template <bool F16>
inline u32 compare_pairs(u32 a, u32 b) {
  return (a >> 16 >= b >> 16 ? 0xffff0000u : 0) | (u16(a) >= u16(b) ? 0xffff : 0);
}
inline u32 __vmaxu2(u32 a, u32 b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff); }
inline float __saturatef(float value) { return value > 0 ? min(value, 1.f) : 0; }
inline void __syncwarp() { emulator::exchange(0u); }
inline void __syncthreads() { emulator::wait(emulator::block_barrier, emulator::threads.size()); }

template <class Value>
inline Value __shfl_sync(u32, Value value, int lane) {
  return emulator::bits<Value>(emulator::exchange(emulator::bits<u32>(value))[lane % 32][0]);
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

inline u32 __ballot_sync(u32, bool value) {
  const auto& lanes = emulator::exchange(u32(value));
  u32 votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= lanes[lane][0] << lane;
  return votes;
}

inline u32 __reduce_max_sync(u32, u32 value) {
  for (const auto& lane : emulator::exchange(value)) value = max(value, lane[0]);
  return value;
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

template <class Value>
inline Value optimization_barrier(Value value) {
  return value;
}

constexpr auto pinned_shared = [](auto* pointer) { return pointer; };
constexpr auto pinned_global = pinned_shared;

inline char* advance(char* pointer, int count, int bytes) { return pointer + i64(count) * bytes; }

inline u32 pack_bf16(float low, float high) {
  const auto round = [](float value) -> u32 {
    const u32 bits = __float_as_uint(value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

// Written out, since older compilers have no _Float16.
inline u32 pack_f16(float low, float high) {
  const auto round = [](float value) -> u32 {
    const float size = std::fabs(value);
    const u32 sign = std::signbit(value) << 15;
    if (!(size < 65520)) return sign | (std::isnan(value) ? 0x7fff : 0x7c00);
    const int exponent = max(std::ilogb(size), -14);
    return sign | (((exponent + 14) << 10) + u32(std::nearbyint(std::ldexp(size, 10 - exponent))));
  };
  return round(low) | round(high) << 16;
}

inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= u32((i64(high) << 32 | low) >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

inline float unpack_f16(u16 bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float finite = exponent ? std::ldexp(1024.f + fraction, exponent - 25) : std::ldexp(float(fraction), -24);
  return (bits >> 15 ? -1 : 1) * (exponent < 31 ? finite : fraction ? NAN : INFINITY);
}

namespace emulator {

template <bool F16>
inline float half(u32 pair, int which) {
  return F16 ? unpack_f16(pair >> 16 * which) : __uint_as_float(pair >> 16 * which << 16);
}

template <bool F16>
inline u32 multiply_add(u32 a, u32 b, u32 c) {
  const auto one = [=](int i) { return std::fma(half<F16>(a, i), half<F16>(b, i), half<F16>(c, i)); };
  return (F16 ? pack_f16 : pack_bf16)(one(0), one(1));
}

// The tests spend most of their time here, so it is optimised, and calls nothing for bf16.
template <bool F16>
__attribute__((optimize("O2"))) inline float dot(const u32 (*a)[6], int a_word, const u32 (*b)[6]) {
  union {
    u32 bits;
    float value;
  } x, y;
  float sum = 0;
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) {  // along the inner axis
    x.bits = a[i / 2 % 4][i / 8 * 2 + a_word] >> i % 2 * 16 << 16;
    y.bits = b[i / 2 % 4][4 + i / 8] >> i % 2 * 16 << 16;
    sum += F16 ? unpack_f16(x.bits >> 16) * unpack_f16(y.bits >> 16) : x.value * y.value;
  }
  return sum;
}

template <bool F16>
inline void mma(float& c0, float& c1, float& c2, float& c3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  const auto& lanes = exchange(a0, a1, a2, a3, b0, b1);
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  float* results[] = {&c0, &c1, &c2, &c3};
  for (int i = 0; i < 4; ++i) *results[i] += dot<F16>(lanes + 4 * row, i / 2, lanes + 4 * (column + i % 2));
}

}  // namespace emulator

constexpr auto multiply_add_bf16 = emulator::multiply_add<false>, multiply_add_f16 = emulator::multiply_add<true>;
constexpr auto mma_bf16 = emulator::mma<false>, mma_f16 = emulator::mma<true>;

inline u32 movmatrix(u32 pair) {
  const auto& lanes = emulator::exchange(pair);
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  const auto element = [&](int i) { return lanes[4 * (column + i) + row / 2][0] >> row % 2 * 16 & 0xffff; };
  return element(0) | element(1) << 16;
}

template <bool TRANSPOSE>
inline void ldmatrix(u32* words, const void* own_row) {
  if (reinterpret_cast<i64>(own_row) % 16) emulator::fault = "a matrix's row is misaligned";
  const u32* own = static_cast<const u32*>(own_row);
  const auto& rows = emulator::exchange(own[0], own[1], own[2], own[3]);
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  for (int j = 0; j < 4; ++j) {
    const auto element = [&](int i) { return rows[8 * j + column + i][row / 2] >> row % 2 * 16 & 0xffff; };
    words[j] = TRANSPOSE ? element(0) | element(1) << 16 : rows[8 * j + row][column / 2];
  }
}

template <bool HIGH>
inline u32 repeat_half(u32 pair) {
  return (pair >> 16 * HIGH & 0xffff) * 0x10001;
}

inline u32 select_bits(u32 mask, u32 ones, u32 zeros) { return (ones & mask) | (zeros & ~mask); }

inline u32 permute_with_signs(u32 low, u32 high, u32 selector) {
  u32 word = __byte_perm(low, high, selector);
  for (int i = 0; i < 4; ++i)
    if (selector >> 4 * i & 8) word = select_bits(0xffu << 8 * i, -(word >> (8 * i + 7) & 1), word);
  return word;
}

inline void load_once(u32* words, const void* global) {
  if (reinterpret_cast<i64>(global) % 16) emulator::fault = "a load is misaligned";
  memcpy(words, global, 16);
}

template <bool ONCE>
inline void load_or_zeros(u32* words, const void* global, bool exists) {
  exists ? load_once(words, global) : (void)memset(words, 0, 16);
}

template <int COUNT>
inline void store_words(void* global, const u32* words) {
  if (reinterpret_cast<i64>(global) % (4 * COUNT)) emulator::fault = "a store is misaligned";
  memcpy(global, words, 4 * COUNT);
}

inline void prefetch_l2(const void*) {}
inline void griddepcontrol_wait() {}
inline void griddepcontrol_launch_dependents() {}

inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float fast_reciprocal(float x) { return 1 / x; }

template <int SIZE = 16>
inline void cp_async(void* shared, const void* global, bool exists = true) {
  using namespace emulator;
  const i64 offset = static_cast<char*>(shared) - emulator::shared;
  if (offset < 0 || offset + SIZE > SHARED_BYTES || offset % SIZE || reinterpret_cast<i64>(global) % SIZE) {
    fault = "an asynchronous copy is misaligned or out of bounds";
    return;
  }
  Copy copy{shared, SIZE, {}};
  if (exists) memcpy(copy.bytes, global, SIZE);
  memset(shared, 0xff, SIZE);
  threads[threadIdx.x].open.push_back(copy);
}

inline void cp_async_commit() {
  emulator::Thread& thread = emulator::threads[threadIdx.x];
  thread.committed.push_back(std::move(thread.open));
  thread.open.clear();
}

template <int PENDING>
inline void cp_async_wait() {
  auto& groups = emulator::threads[threadIdx.x].committed;
  for (; groups.size() > PENDING; groups.pop_front())
    for (const emulator::Copy& copy : groups.front()) memcpy(copy.target, copy.bytes, copy.size);
}
