// Hopper's WGMMA, which needs sm_90a. Like ptx.cuh, it has a C++ emulation in the test suite.
#pragma once
#include "mbarrier.cuh"

// A whole warpgroup gives up registers, or waits for those that another has given up.
template <int COUNT>
DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// WGMMAs run asynchronously. Each group stands between `wgmma_fence` and `wgmma_commit`.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Between a thread's writes to shared memory and the barrier before WGMMAs read them.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The inverse of `ldmatrix<true>`.
DEVICE void stmatrix_transposed(void* row, const u32* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0,%1,%2,%3};" ::"r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3]), "r"(u32(__cvta_generic_to_shared(row)))
               : "memory");
}

// Operand fence: keeps the compiler from moving a register's other uses across those calls.
DEVICE void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void fence_operand(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// The address field of a shared-memory matrix descriptor, in units of 16 bytes.
DEVICE u32 smem_descriptor_address(const void* shared) { return u32(__cvta_generic_to_shared(shared)) >> 4 & 0x3fff; }

// The instruction names each of its accumulators, so their lists are built up by macros.
#define NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_16 NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_32 NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_48 NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_64 NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_80 NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define NAMES_96 NAMES_80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_112 NAMES_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define NAMES_128 NAMES_112 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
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

// `count` accumulators come first among the operands, and the other arguments number those that follow.
#define WGMMA_RS(n, types, count, a1, a2, a3, b, transposed)                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." types " {" NAMES_##count         \
               "}, {%" #count ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #b ", 1, 1, 1, %" #transposed ";" \
               : ACCUMULATORS_##count                                                             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "n"(int(TRANSPOSE_B)))
#define RS_WITH_COLUMNS(n, ...)                                        \
  if constexpr (N == n && IS_F16) WGMMA_RS(n, "f16.f16", __VA_ARGS__); \
  else if constexpr (N == n) WGMMA_RS(n, "bf16.bf16", __VA_ARGS__)

template <bool IS_F16, int N, bool TRANSPOSE_B>
DEVICE void wgmma_rs_described(float* c, const u32* a, i64 descriptor) {
  RS_WITH_COLUMNS(32, 16, 17, 18, 19, 20, 21);
  else RS_WITH_COLUMNS(64, 32, 33, 34, 35, 36, 37); else RS_WITH_COLUMNS(96, 48, 49, 50, 51, 52, 53);
  else RS_WITH_COLUMNS(128, 64, 65, 66, 67, 68, 69); else static_assert(N < 0, "no WGMMA has so many columns");
}

// c += a (64 x 16) * b (16 x N). Each warp holds 16 rows of a and c as mma.m16n8k16 does. From the address `b` on, each
// of eight columns has 16 bytes with its first eight values of K. Their other eight lie 16 * HALF bytes further, and
// the next eight columns 16 * GROUP.
template <bool IS_F16, int N, int HALF, int GROUP>
DEVICE void wgmma_rs(float* c, const u32* a, u32 b) {
  i64 descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(b + (HALF << 16)), "n"(GROUP));
  wgmma_rs_described<IS_F16, N, false>(c, a, descriptor);
}
