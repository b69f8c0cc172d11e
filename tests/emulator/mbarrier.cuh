// The C++ emulation of runtime/include/mbarrier.cuh.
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
  void arrive_after_cp_async() { cp_async_commit(), cp_async_wait<0>(), arrive(); }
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
