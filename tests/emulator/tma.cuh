// The C++ emulation of runtime/include/tma.cuh. Each block of a cluster loads for itself what would be multicast.
#pragma once
#include "hopper.cuh"

constexpr int BOX_COLUMNS = 64, BOX_ROW_BYTES = 128;

// `emulator.tensor_map` packs it.
struct alignas(64) TensorMap {
  const char* data;
  i64 rows, columns, pitch, box_rows, unused[11];

  void prefetch() const {}
};

#define CLUSTER_DIMS(blocks)

inline void cluster_sync() { __syncthreads(); }

inline void tma_load(void* shared, const TensorMap& map, int row, int column, Mbarrier& full) {
  emulator::tma_load(shared, map.data, map.rows, map.columns, map.pitch, map.box_rows, row, column);
  full.count(0, -map.box_rows * BOX_ROW_BYTES);
}

inline void tma_load_multicast(void* shared, const TensorMap& map, int row, int column, Mbarrier& full, bool) {
  tma_load(shared, map, row, column, full);
}

inline void tma_store(const void* shared, const TensorMap& map, int row, int column) {
  emulator::tma_store(shared, const_cast<char*>(map.data), map.rows, map.columns, map.pitch, map.box_rows, row, column);
}

template <bool WRITTEN = false>
inline void tma_store_wait() {}

template <bool IS_F16, int N, bool TRANSPOSE_B>
inline void wgmma_ss(float* c, u32 a, u32 b, int accumulate) {
  emulator::wgmma({IS_F16, false, c, {a}, b, N, 0, 0, TRANSPOSE_B, accumulate != 0});
}

template <bool IS_F16, int N, bool TRANSPOSE_B>
inline void wgmma_rs_boxes(float* c, const u32* a, u32 b) {
  emulator::wgmma({IS_F16, true, c, {a[0], a[1], a[2], a[3]}, b, N, 0, 0, TRANSPOSE_B, true});
}
