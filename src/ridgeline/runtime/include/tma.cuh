// Hopper's TMA copies, clusters, and WGMMA with both operands in shared memory. It has a C++ emulation in the tests.
//
// A box is what one TMA load brings: rows of 64 16-bit values. In shared memory it starts at a multiple of 1,024 bytes,
// with the 128-byte swizzle: the 16-byte vectors of row i are permuted by xor with i % 8.
#pragma once
#include "hopper.cuh"

constexpr int BOX_COLUMNS = 64, BOX_ROW_BYTES = 128;

// A matrix and the rows in its boxes. `driver.tensor_map` packs it.
struct alignas(64) TensorMap {
  char bytes[128];

  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }
};

#define CLUSTER_DIMS(blocks) __cluster_dims__(blocks)

DEVICE void cluster_sync() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                   : "memory");
}

// Starts to copy a box, with zeros outside the matrix. Its bytes count at `full`.
DEVICE void tma_load(void* shared, const TensorMap& map, int row, int column, Mbarrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          u32(__cvta_generic_to_shared(shared))),
      "l"(&map), "r"(column), "r"(row), "r"(full.address())
      : "memory");
}

// TMA multicast: the same for a box that both blocks of a cluster need. Both call this, and one of them `sends`.
DEVICE void tma_load_multicast(void* shared, const TensorMap& map, int row, int column, Mbarrier& full, bool sends) {
  constexpr u16 BOTH = 3;
  if (!sends) return;
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(u32(__cvta_generic_to_shared(shared))),
      "l"(&map), "r"(column), "r"(row), "r"(full.address()), "h"(BOTH)
      : "memory");
}

// Starts to copy a box out. What the threads wrote to it needs `fence_proxy_async` and a barrier first.
DEVICE void tma_store(const void* shared, const TensorMap& map, int row, int column) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;" ::"l"(
          &map),
      "r"(column), "r"(row), "r"(u32(__cvta_generic_to_shared(shared)))
      : "memory");
}

// Waits until this thread's stores have read their boxes, or with WRITTEN until they have ended.
template <bool WRITTEN = false>
DEVICE void tma_store_wait() {
  if constexpr (WRITTEN) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  else asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

#define WGMMA(n, types, transposed, count, b, adds)                                                           \
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, %" #adds ", 0; wgmma.mma_async.sync.aligned.m64n" #n      \
               "k16.f32." types " {" NAMES_##count "}, %" #count ", %" #b ", adds, 1, 1, 0, " transposed ";}" \
               : ACCUMULATORS_##count                                                                         \
               : "l"(a_descriptor), "l"(b_descriptor), "r"(accumulate))
#define WITH_COLUMNS(n, ...)                                                            \
  if constexpr (N == n && IS_F16 && TRANSPOSE_B) WGMMA(n, "f16.f16", "1", __VA_ARGS__); \
  else if constexpr (N == n && IS_F16) WGMMA(n, "f16.f16", "0", __VA_ARGS__);           \
  else if constexpr (N == n && TRANSPOSE_B) WGMMA(n, "bf16.bf16", "1", __VA_ARGS__);    \
  else if constexpr (N == n) WGMMA(n, "bf16.bf16", "0", __VA_ARGS__)

template <bool TRANSPOSED>
DEVICE i64 box_descriptor(u32 address) {
  constexpr u32 SWIZZLED = 1u << 30, EIGHT_ROWS = 8 * BOX_ROW_BYTES / 16, SQUARE = BOX_COLUMNS * BOX_ROW_BYTES / 16;
  i64 descriptor;
  asm("mov.b64 %0, {%1, %2};"
      : "=l"(descriptor)
      : "r"(address + (TRANSPOSED ? SQUARE << 16 : 0)), "n"(SWIZZLED | EIGHT_ROWS));
  return descriptor;
}

// c = a (64 x 16) * b (16 x N), plus c if it `accumulate`. Each warp holds 16 rows of c as mma.m16n8k16 does. `a` and
// `b` are descriptor addresses in boxes whose rows run along K. With TRANSPOSE_B, those of `b` run along N, through
// square boxes in a row.
template <bool IS_F16, int N, bool TRANSPOSE_B>
DEVICE void wgmma_ss(float* c, u32 a, u32 b, int accumulate) {
  const i64 a_descriptor = box_descriptor<false>(a), b_descriptor = box_descriptor<TRANSPOSE_B>(b);
  WITH_COLUMNS(16, 8, 9, 10);
  else WITH_COLUMNS(32, 16, 17, 18); else WITH_COLUMNS(64, 32, 33, 34);
  else WITH_COLUMNS(128, 64, 65, 66); else WITH_COLUMNS(160, 80, 81, 82);
  else WITH_COLUMNS(192, 96, 97, 98); else WITH_COLUMNS(224, 112, 113, 114);
  else WITH_COLUMNS(256, 128, 129, 130); else static_assert(N < 0, "no WGMMA has so many columns");
}

// c += a * b, with `a` in registers as for `wgmma_rs`, and `b` as above.
template <bool IS_F16, int N, bool TRANSPOSE_B>
DEVICE void wgmma_rs_boxes(float* c, const u32* a, u32 b) {
  wgmma_rs_described<IS_F16, N, TRANSPOSE_B>(c, a, box_descriptor<TRANSPOSE_B>(b));
}
