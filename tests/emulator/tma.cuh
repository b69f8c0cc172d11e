// The C++ twin of runtime/include/tma.cuh. Each block of a cluster copies for itself what they would share.
#pragma once
#include "hopper.cuh"

constexpr int BOX_VALUES = 64, BOX_LINE_BYTES = 128;

// `emulator.tensor_map` packs it.
struct alignas(64) TensorMap {
  const char* data;
  i64 lines, values, pitch, box_lines, unused[11];

  void prefetch() const {}
};

#define IN_CLUSTERS_OF(blocks)

namespace emulator {

inline u16& swizzled(i64 offset) {
  if (offset < 0 || offset >= SHARED_BYTES) fault = "a box is out of bounds", offset = 0;
  return *reinterpret_cast<u16*>(shared + (offset ^ (offset >> 3 & 0x70)));
}

}  // namespace emulator

inline void sync_cluster() { __syncthreads(); }

inline void copy_box(void* shared, const TensorMap& map, int line, int value, Phases& filled) {
  const i64 start = static_cast<char*>(shared) - emulator::shared;
  if (start % 1024 || (reinterpret_cast<i64>(map.data) | map.pitch) % 16) emulator::fault = "a box is misaligned";
  for (i64 i = 0; i < map.box_lines; ++i)
    for (i64 j = 0; j < BOX_VALUES; ++j) {
      const u16* source = reinterpret_cast<const u16*>(map.data + (line + i) * map.pitch) + value + j;
      emulator::swizzled(start + i * BOX_LINE_BYTES + 2 * j) =
          line + i < map.lines && value + j < map.values ? *source : 0;
    }
  filled.count(0, -map.box_lines * BOX_LINE_BYTES);
}

inline void share_box(void* shared, const TensorMap& map, int line, int value, Phases& filled, bool) {
  copy_box(shared, map, line, value, filled);
}

template <int COUNT>
inline void shrink_registers() {}

template <int COUNT>
inline void grow_registers() {}

template <bool IS_F16, int N, bool ACROSS>
inline void box_mma(float* c, u32 a, u32 b, int adds) {
  emulator::products[threadIdx.x].open.push_back([=] {
    const auto read = [](u32 place, int line, int value) {
      return emulator::half<IS_F16>(emulator::swizzled(16 * place + line * BOX_LINE_BYTES + 2 * value), 0);
    };
    const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
    float rows[2][16];
    for (int i = 0; i < 32; ++i) rows[i / 16][i % 16] = read(a, row + i / 16 * 8, i % 16);
    for (int i = 0; i < N / 4; ++i) {
      const int column = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      float &upper = c[i / 2 * 4 + i % 2], &lower = c[i / 2 * 4 + i % 2 + 2];
      if (!adds) upper = lower = 0;
      for (int k = 0; k < 16; ++k) {
        const float factor =
            ACROSS ? read(b, column / BOX_VALUES * BOX_VALUES + k, column % BOX_VALUES) : read(b, column, k);
        upper += rows[0][k] * factor, lower += rows[1][k] * factor;
      }
    }
  });
}
