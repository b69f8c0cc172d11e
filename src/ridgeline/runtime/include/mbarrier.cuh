// The barrier of asynchronous pipelines. What concerns clusters or counts bytes needs sm_90, and the rest sm_80. Like
// ptx.cuh, it has a C++ emulation in the test suite.
#pragma once
#include "ptx.cuh"

// An mbarrier, which passes through phases 0, 1, 2 and so on.
struct alignas(16) Mbarrier {
  unsigned long long state;

  DEVICE u32 address() const { return __cvta_generic_to_shared(this); }

  // One thread calls this, and the block synchronises afterwards.
  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  }

  DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  // Arrives once this thread's `cp_async` copies so far are done.
  DEVICE void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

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
#if __CUDA_ARCH__ >= 900
#define MBARRIER_POLL "mbarrier.try_wait"
#else
#define MBARRIER_POLL "mbarrier.test_wait"
#endif
    asm volatile("{.reg .pred done; again: " MBARRIER_POLL ".parity.shared::cta.b64 done, [%0], %1; @!done bra again;}"
                 :
                 : "r"(address()), "r"(phase & 1)
                 : "memory");
  }
};
