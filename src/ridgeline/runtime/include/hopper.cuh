// Hopper's mbarrier and WGMMA, which need sm_90a. Like ptx.cuh, it has a C++ emulation in the test suite.
#pragma once
#include "ptx.cuh"

// An mbarrier, which passes through phases 0, 1, 2 and so on.
struct alignas(16) Mbarrier {
  unsigned long long state;

  DEVICE u32 address() const { return __cvta_generic_to_shared(this); }

  // One thread calls this, and the block synchronises afterwards.
  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  // Arrives at this barrier's counterpart in the cluster's block `rank`.
  DEVICE void arrive_cluster(u32 rank) {
    asm volatile(
        "{.reg .b32 other; mapa.shared::cluster.u32 other, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [other];}" ::
            "r"(address()),
        "r"(rank)
        : "memory");
  }

  // Arrives once copies that name this barrier have brought so many bytes.
  DEVICE void arrive_expect_tx(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Copies a multiple of 16 aligned bytes in the background, and arrives when they are there.
  DEVICE void bulk_copy(void* shared, const void* global, u32 bytes) {
    const u32 target = __cvta_generic_to_shared(shared);
    arrive_expect_tx(bytes);
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
        "l"(global), "r"(bytes), "r"(address())
        : "memory");
  }

  // Waits for the end of a phase, which must be the current one or the one before.
  DEVICE void wait(int phase) const {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}" ::"r"(
            address()),
        "r"(phase & 1)
        : "memory");
  }
};

// WGMMAs run asynchronously. Each group stands between `wgmma_fence` and `wgmma_commit`.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Operand fence: keeps the compiler from moving a register's other uses across those calls.
DEVICE void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void fence_operand(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// The address field of a shared-memory matrix descriptor, in units of 16 bytes.
DEVICE u32 smem_descriptor_address(const void* shared) { return u32(__cvta_generic_to_shared(shared)) >> 4 & 0x3fff; }

// c += a (64x16) * b (16x64). Each warp holds 16 rows of a and c as mma.m16n8k16 does. From the address `b` on, each
// column has 16 bytes with its first eight values of K. The other eight lie 16 * HALF bytes further.
template <bool IS_F16, int HALF>
DEVICE void wgmma_rs(float* c, const u32* a, u32 b) {
  constexpr u32 EIGHT_COLUMNS = 8;
  i64 descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(b + (HALF << 16)), "n"(EIGHT_COLUMNS));
#define EIGHT(i)                                                                                              \
  "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3]), "+f"(c[i + 4]), "+f"(c[i + 5]), "+f"(c[i + 6]), \
      "+f"(c[i + 7])
#define WGMMA(types)                                                                                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." types                                                    \
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26," \
               "%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, 1, 1, 1, 0;"                                            \
               : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24)                                                             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor))
  if constexpr (IS_F16) WGMMA("f16.f16");
  else WGMMA("bf16.bf16");
#undef WGMMA
#undef EIGHT
}
