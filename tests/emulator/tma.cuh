// The C++ emulation of runtime/include/tma.cuh. Each block of a cluster copies for itself what they would share.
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

namespace emulator {

inline u16& swizzled(i64 offset) {
  if (offset < 0 || offset >= SHARED_BYTES) fault = "a box is out of bounds", offset = 0;
  return *reinterpret_cast<u16*>(shared + (offset ^ (offset >> 3 & 0x70)));
}

}  // namespace emulator

inline void cluster_sync() { __syncthreads(); }

inline void tma_load(void* shared, const TensorMap& map, int row, int column, Mbarrier& full) {
  const i64 start = static_cast<char*>(shared) - emulator::shared;
  if (start % 1024 || (reinterpret_cast<i64>(map.data) | map.pitch) % 16) emulator::fault = "a box is misaligned";
  for (i64 i = 0; i < map.box_rows; ++i)
    for (i64 j = 0; j < BOX_COLUMNS; ++j) {
      const u16* source = reinterpret_cast<const u16*>(map.data + (row + i) * map.pitch) + column + j;
      emulator::swizzled(start + i * BOX_ROW_BYTES + 2 * j) =
          row + i < map.rows && column + j < map.columns ? *source : 0;
    }
  full.count(0, -map.box_rows * BOX_ROW_BYTES);
}

inline void tma_load_multicast(void* shared, const TensorMap& map, int row, int column, Mbarrier& full, bool) {
  tma_load(shared, map, row, column, full);
}

template <int COUNT>
inline void setmaxnreg_dec() {}

template <int COUNT>
inline void setmaxnreg_inc() {}

template <bool IS_F16, int N, bool TRANSPOSE_B>
inline void wgmma_ss(float* c, u32 a, u32 b, int accumulate) {
  emulator::wgmma_groups[threadIdx.x].open.push_back([=] {
    const auto read = [](u32 address, int row, int column) {
      return emulator::half<IS_F16>(emulator::swizzled(16 * address + row * BOX_ROW_BYTES + 2 * column), 0);
    };
    const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
    float rows[2][16];
    for (int i = 0; i < 32; ++i) rows[i / 16][i % 16] = read(a, row + i / 16 * 8, i % 16);
    for (int i = 0; i < N / 4; ++i) {
      const int column = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      float &upper = c[i / 2 * 4 + i % 2], &lower = c[i / 2 * 4 + i % 2 + 2];
      if (!accumulate) upper = lower = 0;
      for (int k = 0; k < 16; ++k) {
        const float factor =
            TRANSPOSE_B ? read(b, column / BOX_COLUMNS * BOX_COLUMNS + k, column % BOX_COLUMNS) : read(b, column, k);
        upper += rows[0][k] * factor, lower += rows[1][k] * factor;
      }
    }
  });
}
