// The C++ emulation of runtime/include/hopper.cuh.
#pragma once
#include "mbarrier.cuh"

template <int COUNT>
inline void setmaxnreg_dec() {}

template <int COUNT>
inline void setmaxnreg_inc() {}

inline void wgmma_fence() {}
inline void fence_proxy_async() {}

inline void stmatrix_transposed(void* own_row, const u32* words) { emulator::stmatrix_transposed(own_row, words); }

template <int PENDING>
inline void wgmma_wait() {
  emulator::wgmma_wait(PENDING);
}

template <class Value>
inline void fence_operand(Value&) {}

inline u32 smem_descriptor_address(const void* shared) { return emulator::shared_offset(shared) / 16; }

template <bool IS_F16, int N, int HALF, int GROUP>
inline void wgmma_rs(float* c, const u32* a, u32 b) {
  emulator::wgmma({IS_F16, true, c, {a[0], a[1], a[2], a[3]}, b, N, HALF, GROUP});
}
