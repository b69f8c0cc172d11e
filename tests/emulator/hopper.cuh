// The C++ emulation of runtime/include/hopper.cuh. A WGMMA reads shared memory only when it is awaited.
#pragma once
#include <functional>

#include "ptx.cuh"

struct alignas(16) Mbarrier {
  emulator::Barrier barrier;
  int arrivals, missing_bytes;

  void init(int count) { barrier = {}, arrivals = count, missing_bytes = 0; }

  void count(int arrived, int bytes) {
    barrier.arrived += arrived, missing_bytes += bytes;
    if (barrier.arrived > arrivals) emulator::fault = "too many arrivals in a phase";
    if (barrier.arrived == arrivals && missing_bytes == 0) barrier.arrived = 0, ++barrier.generation;
  }

  void arrive() { count(1, 0); }
  void arrive_cluster(u32) { arrive(); }  // blocks run one at a time, so each stands in for the rest of its cluster
  void arrive_expect_tx(u32 bytes) { count(1, bytes); }

  void bulk_copy(void* shared, const void* global, u32 bytes) {
    if ((reinterpret_cast<i64>(shared) | reinterpret_cast<i64>(global) | bytes) % 16)
      emulator::fault = "a bulk copy is misaligned";
    memcpy(shared, global, bytes);
    arrive();
  }

  void wait(int phase) const {
    emulator::sleep_until(barrier, phase + 1);
    if (barrier.generation != phase + 1) emulator::fault = "a phase was missed";
  }
};

namespace emulator {

struct WgmmaGroups {
  std::vector<std::function<void()>> open;
  std::deque<decltype(open)> committed;
};
static WgmmaGroups wgmma_groups[1024];

}  // namespace emulator

inline void wgmma_fence() {}

inline void wgmma_commit() {
  emulator::WgmmaGroups& own = emulator::wgmma_groups[threadIdx.x];
  own.committed.push_back(std::move(own.open));
  own.open.clear();
}

template <int PENDING>
inline void wgmma_wait() {
  auto& batches = emulator::wgmma_groups[threadIdx.x].committed;
  for (; batches.size() > PENDING; batches.pop_front())
    for (const auto& wgmma : batches.front()) wgmma();
}

template <class Value>
inline void fence_operand(Value&) {}

inline u32 smem_descriptor_address(const void* shared) {
  return (static_cast<const char*>(shared) - emulator::shared) / 16;
}

template <bool IS_F16, int HALF>
inline void wgmma_rs(float* c, const u32* a, u32 b) {
  emulator::wgmma_groups[threadIdx.x].open.push_back([=, a0 = a[0], a1 = a[1], a2 = a[2], a3 = a[3]] {
    for (int i = 0; i < 32; i += 4) {
      const u32* own = reinterpret_cast<const u32*>(emulator::shared) + 4 * b + 8 * i + threadIdx.x % 32;
      emulator::mma<IS_F16>(c[i], c[i + 1], c[i + 2], c[i + 3], a0, a1, a2, a3, own[0], own[4 * HALF]);
    }
  });
}
