// Runs a kernel's threads as fibers, one block at a time.
//
// It is strict where a GPU may forgive: shared memory starts as NaN, an asynchronous copy lands and a WGMMA reads its
// operands only when awaited, and each warp runs as far ahead of the others as the barriers allow.
#include "runtime.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

Index threadIdx, blockIdx;

namespace emulator {
namespace {

constexpr int WARP = 32, MOST_THREADS = 1024, STACK_BYTES = 1 << 16;
constexpr int BOX_COLUMNS = 64, BOX_ROW_BYTES = 128;

template <class To, class From>
To bits(From value) {
  To result;
  memcpy(&result, &value, sizeof(result));
  return result;
}

struct Copy {
  void* target;
  int size;
  char bytes[16];
};

// Asynchronous work, in the groups that it was committed in.
template <class Item>
struct Queue {
  std::vector<Item> items;
  std::vector<size_t> ends;

  void clear() { items.clear(), ends.clear(); }
  void commit() { ends.push_back(items.size()); }
  bool has_committed_items() const { return !ends.empty() && ends.back() > 0; }

  template <class Complete>
  void wait(size_t pending, Complete complete) {
    if (ends.size() <= pending) return;
    const size_t done = ends[ends.size() - pending - 1];
    for (size_t i = 0; i < done; ++i) complete(items[i]);
    items.erase(items.begin(), items.begin() + done);
    ends.erase(ends.begin(), ends.end() - pending);
    for (size_t& end : ends) end -= done;
  }
};

// What the lanes publish for one collective.
struct Exchange {
  u32 words[WARP][6];
  bool is_multiplied;
  float product[16][8];
};

struct Warp {
  Barrier barrier;
  Exchange exchanges[2];  // double-buffered, so that one barrier serves each collective
};

struct Thread {
  jmp_buf start, resume;
  bool exists, started, done;
  const Barrier* waits_at;
  int waits_for;
  Queue<Copy> copies;
  Queue<Wgmma> wgmmas;
};

Thread threads[MOST_THREADS];
char stacks[MOST_THREADS][STACK_BYTES];
Warp warps[MOST_THREADS / WARP];
Barrier block_barrier;
jmp_buf scheduler;
void (*body)();
const char* fault;
char* shared;
int thread_count, shared_bytes;

int lane_id() { return threadIdx.x % WARP; }

// A fiber is made once, since that takes system calls. Every block's thread then starts from its `start`.
void fiber() {
  if (_setjmp(threads[threadIdx.x].start)) body(), threads[threadIdx.x].done = true;
  _longjmp(scheduler, 1);
}

__attribute__((noinline)) void make_fiber(u32 index) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[index], context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber, 0);
  threadIdx.x = index, threads[index].exists = true;
  if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) void switch_to(Thread& thread) {
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.resume, 1);
  thread.started = true;
  _longjmp(thread.start, 1);
}

bool advance(u32 index) {
  Thread& thread = threads[index];
  if (thread.done || (thread.waits_at && thread.waits_at->generation < thread.waits_for)) return false;
  threadIdx.x = index;
  switch_to(thread);
  return true;
}

void run_block() {
  block_barrier = {};
  for (int i = 0; i < thread_count; ++i) {
    Thread& thread = threads[i];
    if (!thread.exists) make_fiber(i);
    thread.started = thread.done = false, thread.waits_at = nullptr;
    thread.copies.clear(), thread.wgmmas.clear();
    warps[i / WARP].barrier = {};
  }
  for (bool any = true; any;) {
    any = false;
    for (int warp = 0; warp < thread_count / WARP; ++warp)
      for (bool moved = true; moved; any |= moved) {
        moved = false;
        for (int lane = 0; lane < WARP; ++lane) moved |= advance(warp * WARP + lane);
      }
  }
  for (int i = 0; i < thread_count; ++i) {
    if (threads[i].copies.has_committed_items()) fault = "an asynchronous copy was never awaited";
    if (!threads[i].done) fault = "a barrier was not reached by all of its threads";
  }
}

void arrive_and_wait(Barrier& barrier, int parties) {
  const int next = barrier.generation + 1;
  if (++barrier.arrived == parties) barrier.arrived = 0, barrier.generation = next;
  sleep_until(barrier, next);
}

// Publishes this lane's words and returns those of the whole warp.
template <class... Words>
Exchange& exchange(Words... words) {
  Warp& warp = warps[threadIdx.x / WARP];
  Exchange& found = warp.exchanges[warp.barrier.generation % 2];
  const u32 values[] = {words...};
  memcpy(found.words[lane_id()], values, sizeof(values));
  found.is_multiplied = false;
  arrive_and_wait(warp.barrier, WARP);
  return found;
}

float half(bool is_f16, u32 pair, int which) {
  return is_f16 ? unpack_f16(pair >> 16 * which) : bits<float>(pair >> 16 * which << 16);
}

// Lane 4g + q holds columns 2q and 2q + 1, and those 8 further, of A's rows g and g + 8 and of B's column g.
void multiply(bool is_f16, Exchange& lanes) {
  float b[16][8];
  for (int k = 0; k < 16; ++k)
    for (int n = 0; n < 8; ++n) b[k][n] = half(is_f16, lanes.words[4 * n + k / 2 % 4][4 + k / 8], k % 2);
  for (int m = 0; m < 16; ++m) {
    float sums[8] = {};
    for (int k = 0; k < 16; ++k) {
      const float a = half(is_f16, lanes.words[4 * (m % 8) + k / 2 % 4][k / 8 * 2 + m / 8], k % 2);
      for (int n = 0; n < 8; ++n) sums[n] += a * b[k][n];
    }
    memcpy(lanes.product[m], sums, sizeof(sums));
  }
  lanes.is_multiplied = true;
}

u16& swizzled(i64 offset) {
  if (offset < 0 || offset >= shared_bytes) fault = "a box is out of bounds", offset = 0;
  return *reinterpret_cast<u16*>(shared + (offset ^ (offset >> 3 & 0x70)));
}

void multiply_from_registers(const Wgmma& w) {
  for (int i = 0; i < w.n / 2; i += 4) {
    u32 b[2] = {};
    for (int j = 0; j < 4; ++j) {
      const int column = 2 * i + lane_id() / 4, k = j / 2 * 8 + lane_id() % 4 * 2 + j % 2;
      const int row = w.transpose_b ? column / BOX_COLUMNS * BOX_COLUMNS + k : column;
      const u16* plain =
          reinterpret_cast<const u16*>(shared) + 8 * (w.b + column / 8 * w.group + column % 8 + k / 8 * w.half);
      const u16 value = w.half
                            ? plain[k % 8]
                            : swizzled(16 * w.b + row * BOX_ROW_BYTES + 2 * (w.transpose_b ? column % BOX_COLUMNS : k));
      b[j / 2] |= u32(value) << j % 2 * 16;
    }
    float* c = w.c + i;
    mma(w.is_f16, c[0], c[1], c[2], c[3], w.a[0], w.a[1], w.a[2], w.a[3], b[0], b[1]);
  }
}

void multiply_from_boxes(const Wgmma& w) {
  const auto read = [&](u32 address, int row, int column) {
    return half(w.is_f16, swizzled(16 * address + row * BOX_ROW_BYTES + 2 * column), 0);
  };
  const int row = threadIdx.x % 128 / WARP * 16 + lane_id() / 4;
  float rows[2][16];
  for (int i = 0; i < 32; ++i) rows[i / 16][i % 16] = read(w.a[0], row + i / 16 * 8, i % 16);
  for (int i = 0; i < w.n / 4; ++i) {
    const int column = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
    float &upper = w.c[i / 2 * 4 + i % 2], &lower = w.c[i / 2 * 4 + i % 2 + 2];
    if (!w.accumulate) upper = lower = 0;
    for (int k = 0; k < 16; ++k) {
      const float factor = w.transpose_b ? read(w.b, column / BOX_COLUMNS * BOX_COLUMNS + k, column % BOX_COLUMNS)
                                         : read(w.b, column, k);
      upper += rows[0][k] * factor, lower += rows[1][k] * factor;
    }
  }
}

}  // namespace

const char* run(void (*kernel)(), int blocks, int count, char* memory, int bytes) {
  body = kernel, thread_count = count, shared = memory, shared_bytes = bytes;
  fault = blocks <= 0 ? "the grid is empty" : count > MOST_THREADS ? "a block has too many threads" : nullptr;
  for (int block = blocks - 1; block >= 0 && !fault; --block) {
    blockIdx.x = block;
    memset(shared, 0xff, shared_bytes + 128);
    run_block();
  }
  return fault;
}

void report(const char* found) { fault = found; }

void sleep_until(const Barrier& barrier, int generation) {
  Thread& thread = threads[threadIdx.x];
  thread.waits_at = &barrier, thread.waits_for = generation;
  if (!_setjmp(thread.resume)) _longjmp(scheduler, 1);
}

u32 shuffle(u32 value, int lane) { return exchange(value).words[lane % WARP][0]; }

u32 multiply_add(bool is_f16, u32 a, u32 b, u32 c) {
  const auto one = [=](int i) { return std::fma(half(is_f16, a, i), half(is_f16, b, i), half(is_f16, c, i)); };
  return (is_f16 ? pack_f16 : pack_bf16)(one(0), one(1));
}

void mma(bool is_f16, float& c0, float& c1, float& c2, float& c3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  Exchange& lanes = exchange(a0, a1, a2, a3, b0, b1);
  if (!lanes.is_multiplied) multiply(is_f16, lanes);
  const int row = lane_id() / 4, column = lane_id() % 4 * 2;
  c0 += lanes.product[row][column], c1 += lanes.product[row][column + 1];
  c2 += lanes.product[row + 8][column], c3 += lanes.product[row + 8][column + 1];
}

void ldmatrix(bool transpose, u32* words, const void* own_row) {
  if (reinterpret_cast<i64>(own_row) % 16) fault = "a matrix's row is misaligned";
  const u32* own = static_cast<const u32*>(own_row);
  const auto& rows = exchange(own[0], own[1], own[2], own[3]).words;
  const int row = lane_id() / 4, column = lane_id() % 4 * 2;
  for (int j = 0; j < 4; ++j) {
    const auto element = [&](int i) { return rows[8 * j + column + i][row / 2] >> row % 2 * 16 & 0xffff; };
    words[j] = transpose ? element(0) | element(1) << 16 : rows[8 * j + row][column / 2];
  }
}

void stmatrix_transposed(void* own_row, const u32* words) {
  if (reinterpret_cast<i64>(own_row) % 16) fault = "a matrix's row is misaligned";
  const auto& lanes = exchange(words[0], words[1], words[2], words[3]).words;
  const int matrix = lane_id() / 8, column = lane_id() % 8;
  for (int row = 0; row < 8; ++row)
    static_cast<u16*>(own_row)[row] = lanes[4 * row + column / 2][matrix] >> column % 2 * 16;
}

void copy(void* target, const void* source, int bytes, const void* must_be_aligned) {
  if (reinterpret_cast<i64>(must_be_aligned) % bytes) fault = "a load or a store is misaligned";
  memcpy(target, source, bytes);
}

void cp_async(void* target, const void* global, int bytes, bool exists) {
  const i64 offset = static_cast<char*>(target) - shared;
  if (offset < 0 || offset + bytes > shared_bytes || offset % bytes || reinterpret_cast<i64>(global) % bytes)
    return report("an asynchronous copy is misaligned or out of bounds");
  Copy copy{target, bytes, {}};
  if (exists) memcpy(copy.bytes, global, bytes);
  memset(target, 0xff, bytes);
  threads[threadIdx.x].copies.items.push_back(copy);
}

void cp_async_wait(int pending) {
  threads[threadIdx.x].copies.wait(pending, [](const Copy& copy) { memcpy(copy.target, copy.bytes, copy.size); });
}

u32 shared_offset(const void* address) { return static_cast<const char*>(address) - shared; }

void wgmma(const Wgmma& w) { threads[threadIdx.x].wgmmas.items.push_back(w); }

void wgmma_wait(int pending) {
  threads[threadIdx.x].wgmmas.wait(
      pending, [](const Wgmma& w) { w.a_in_registers ? multiply_from_registers(w) : multiply_from_boxes(w); });
}

void tma_load(void* target, const char* data, i64 rows, i64 columns, i64 pitch, i64 box_rows, int row, int column) {
  const i64 start = shared_offset(target);
  if (start % 1024 || (reinterpret_cast<i64>(data) | pitch) % 16) fault = "a box is misaligned";
  for (i64 i = 0; i < box_rows; ++i)
    for (i64 j = 0; j < BOX_COLUMNS; ++j) {
      const u16* source = reinterpret_cast<const u16*>(data + (row + i) * pitch) + column + j;
      swizzled(start + i * BOX_ROW_BYTES + 2 * j) = row + i < rows && column + j < columns ? *source : 0;
    }
}

void tma_store(const void* source, char* data, i64 rows, i64 columns, i64 pitch, i64 box_rows, int row, int column) {
  const i64 start = shared_offset(source);
  if (start % 1024 || (reinterpret_cast<i64>(data) | pitch) % 16) fault = "a box is misaligned";
  for (i64 i = 0; i < box_rows && row + i < rows; ++i)
    for (i64 j = 0; j < BOX_COLUMNS && column + j < columns; ++j)
      reinterpret_cast<u16*>(data + (row + i) * pitch)[column + j] = swizzled(start + i * BOX_ROW_BYTES + 2 * j);
}

}  // namespace emulator

using namespace emulator;

void __syncwarp() { exchange(0u); }
void __syncthreads() { arrive_and_wait(block_barrier, thread_count); }

u32 __ballot_sync(u32, bool value) {
  const auto& lanes = exchange(u32(value)).words;
  u32 votes = 0;
  for (int lane = 0; lane < WARP; ++lane) votes |= lanes[lane][0] << lane;
  return votes;
}

u32 __reduce_max_sync(u32, u32 value) {
  for (const auto& lane : exchange(value).words) value = std::max(value, lane[0]);
  return value;
}

u32 __byte_perm(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= u32((i64(high) << 32 | low) >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

u32 __brev(u32 value) {
  u32 mirrored = 0;
  for (; value; value &= value - 1) mirrored |= 0x80000000u >> __builtin_ctz(value);
  return mirrored;
}

void sincospif(float x, float* sine, float* cosine) { *sine = sin(M_PI * x), *cosine = cos(M_PI * x); }

u32 pack_bf16(float low, float high) {
  const auto round = [](float value) -> u32 {
    const u32 word = bits<u32>(value);
    return std::isnan(value) ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

// Written out, since older compilers have no _Float16.
u32 pack_f16(float low, float high) {
  const auto round = [](float value) -> u32 {
    const float size = std::fabs(value);
    const u32 sign = std::signbit(value) ? 0x8000 : 0;
    if (!(size < 65520)) return sign | (std::isnan(value) ? 0x7fff : 0x7c00);
    const int exponent = std::max(std::ilogb(size), -14);
    return sign | (((exponent + 14) << 10) + u32(std::nearbyint(std::ldexp(size, 10 - exponent))));
  };
  return round(low) | round(high) << 16;
}

float unpack_f16(u16 word) {
  const u32 exponent = word >> 10 & 31, fraction = word & 1023;
  const float finite = exponent ? bits<float>((exponent + 112) << 23 | fraction << 13) : fraction * 0x1p-24f;
  return (word >> 15 ? -1 : 1) * (exponent < 31 ? finite : fraction ? NAN : INFINITY);
}

u32 permute_with_signs(u32 low, u32 high, u32 selector) {
  u32 word = __byte_perm(low, high, selector);
  for (int i = 0; i < 4; ++i) {
    const u32 byte = 0xffu << 8 * i;
    if (selector >> 4 * i & 8) word = word >> (8 * i + 7) & 1 ? word | byte : word & ~byte;
  }
  return word;
}

float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

u32 movmatrix(u32 pair) {
  const auto& lanes = exchange(pair).words;
  const int row = lane_id() / 4, column = lane_id() % 4 * 2;
  const auto element = [&](int i) { return lanes[4 * (column + i) + row / 2][0] >> row % 2 * 16 & 0xffff; };
  return element(0) | element(1) << 16;
}

void cp_async_commit() { threads[threadIdx.x].copies.commit(); }
void wgmma_commit() { threads[threadIdx.x].wgmmas.commit(); }
