// Hopper's TMA loads, clusters, and WGMMA with both operands in shared memory. It has a C++ emulation in the tests.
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

// A whole warpgroup gives up registers, or waits for those that another has given up.
template <int COUNT>
DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// The instruction names each of its accumulators, so their lists are built up by macros.
#define NAMES_8 "%3,%4,%5,%6,%7,%8,%9,%10"
#define NAMES_16 NAMES_8 ",%11,%12,%13,%14,%15,%16,%17,%18"
#define NAMES_32 NAMES_16 ",%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34"
#define NAMES_48 NAMES_32 ",%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50"
#define NAMES_64 NAMES_48 ",%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66"
#define NAMES_80 NAMES_64 ",%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82"
#define NAMES_96 NAMES_80 ",%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98"
#define NAMES_112 NAMES_96 ",%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114"
#define NAMES_128 NAMES_112 ",%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129,%130"
#define EIGHT(i)                                                                                              \
  "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3]), "+f"(c[i + 4]), "+f"(c[i + 5]), "+f"(c[i + 6]), \
      "+f"(c[i + 7])
#define ACCUMULATORS_8 EIGHT(0)
#define ACCUMULATORS_16 ACCUMULATORS_8, EIGHT(8)
#define ACCUMULATORS_32 ACCUMULATORS_16, EIGHT(16), EIGHT(24)
#define ACCUMULATORS_48 ACCUMULATORS_32, EIGHT(32), EIGHT(40)
#define ACCUMULATORS_64 ACCUMULATORS_48, EIGHT(48), EIGHT(56)
#define ACCUMULATORS_80 ACCUMULATORS_64, EIGHT(64), EIGHT(72)
#define ACCUMULATORS_96 ACCUMULATORS_80, EIGHT(80), EIGHT(88)
#define ACCUMULATORS_112 ACCUMULATORS_96, EIGHT(96), EIGHT(104)
#define ACCUMULATORS_128 ACCUMULATORS_112, EIGHT(112), EIGHT(120)
#define WGMMA(n, count, types, transposed)                                                                        \
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, %2, 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." types \
               " {" NAMES_##count "}, %0, %1, adds, 1, 1, 0, " transposed ";}"                                    \
               : "+l"(a_descriptor), "+l"(b_descriptor), "+r"(accumulate), ACCUMULATORS_##count)
#define WITH_COLUMNS(n, count)                                                    \
  if constexpr (N == n && IS_F16 && TRANSPOSE_B) WGMMA(n, count, "f16.f16", "1"); \
  else if constexpr (N == n && IS_F16) WGMMA(n, count, "f16.f16", "0");           \
  else if constexpr (N == n && TRANSPOSE_B) WGMMA(n, count, "bf16.bf16", "1");    \
  else if constexpr (N == n) WGMMA(n, count, "bf16.bf16", "0")

// c = a (64 x 16) * b (16 x N), plus c if it `accumulate`. Each warp holds 16 rows of c as mma.m16n8k16 does. `a` and
// `b` are descriptor addresses in boxes whose rows run along K. With TRANSPOSE_B, those of `b` run along N, through
// square boxes in a row.
template <bool IS_F16, int N, bool TRANSPOSE_B>
DEVICE void wgmma_ss(float* c, u32 a, u32 b, int accumulate) {
  constexpr u32 SWIZZLED = 1u << 30, EIGHT_ROWS = 8 * BOX_ROW_BYTES / 16, SQUARE = BOX_COLUMNS * BOX_ROW_BYTES / 16;
  i64 a_descriptor, b_descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(a_descriptor) : "r"(a), "n"(SWIZZLED | EIGHT_ROWS));
  asm("mov.b64 %0, {%1, %2};"
      : "=l"(b_descriptor)
      : "r"(b + (TRANSPOSE_B ? SQUARE << 16 : 0)), "n"(SWIZZLED | EIGHT_ROWS));
  WITH_COLUMNS(16, 8);
  else WITH_COLUMNS(32, 16); else WITH_COLUMNS(64, 32);
  else WITH_COLUMNS(128, 64); else WITH_COLUMNS(160, 80);
  else WITH_COLUMNS(192, 96); else WITH_COLUMNS(224, 112);
  else WITH_COLUMNS(256, 128); else static_assert(N < 0, "no WGMMA has so many columns");
}
