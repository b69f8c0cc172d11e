// The C++ emulation of runtime/include/hopper.cuh.
#pragma once
#include "ptx.cuh"

struct alignas(16) Mbarrier {
  emulator::Barrier barrier;
  int arrivals, missing_bytes;

  void init(int count) { barrier = {}, arrivals = count, missing_bytes = 0; }

  void count(int arrived, int bytes) {
    barrier.arrived += arrived, missing_bytes += bytes;
    if (barrier.arrived > arrivals) emulator::report("too many arrivals in a phase");
    if (barrier.arrived == arrivals && missing_bytes == 0) barrier.arrived = 0, ++barrier.generation;
  }

  void arrive() { count(1, 0); }
  void arrive_cluster(u32) { arrive(); }  // blocks run one at a time, so each stands in for the rest of its cluster
  void arrive_expect_tx(u32 bytes) { count(1, bytes); }

  void bulk_copy(void* shared, const void* global, u32 bytes) {
    if ((reinterpret_cast<i64>(shared) | reinterpret_cast<i64>(global) | bytes) % 16)
      emulator::report("a bulk copy is misaligned");
    __builtin_memcpy(shared, global, bytes);
    arrive();
  }

  void wait(int phase) const {
    emulator::sleep_until(barrier, phase + 1);
    if (barrier.generation != phase + 1) emulator::report("a phase was missed");
  }
};

inline void wgmma_fence() {}

template <int PENDING>
inline void wgmma_wait() {
  emulator::wgmma_wait(PENDING);
}

template <class Value>
inline void fence_operand(Value&) {}

inline u32 smem_descriptor_address(const void* shared) { return emulator::shared_offset(shared) / 16; }

template <bool IS_F16, int HALF>
inline void wgmma_rs(float* c, const u32* a, u32 b) {
  emulator::wgmma({IS_F16, true, c, {a[0], a[1], a[2], a[3]}, b, HALF});
}
