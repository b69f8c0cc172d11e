// Which values of a tile a thread holds in each phase, and where they lie in shared memory.
#pragma once
#include "arrays.cuh"

constexpr u32 HELD[] = {HELD_BITS}, MIXED[] = {MIXED_BITS};
constexpr int LAST_PHASE = sizeof(HELD) / sizeof(u32) - 1;
constexpr int SIZE = ORDER << POWER;

constexpr int count_bits(u32 bits) { return bits ? 1 + count_bits(bits & (bits - 1)) : 0; }
constexpr int least(int a, int b) { return a < b ? a : b; }

// Moves the bits of `number` apart, to make room for those of HOLES.
template <u32 HOLES>
DEVICE u32 spread(u32 number) {
  if constexpr (HOLES == 0) {
    return number;
  } else {
    constexpr u32 FIRST = HOLES & ~(HOLES - 1), END = (HOLES + FIRST) & ~HOLES;
    return spread<HOLES & ~(END - 1)>(number + (number & ~(FIRST - 1)) * (END / FIRST - 1));
  }
}

// Four words after every 32 spread a warp's vectors over the banks. Where the core's phase has a warp in several short
// transforms, ROW_PADDING after each does so.
constexpr u32 padded(u32 index) { return index + (SIZE % 32 ? 0 : index / 32 * 4) + index / SIZE * ROW_PADDING; }

// A group is what one thread holds at a time: the values whose indices differ in the bits of HELD and, in the core's
// phase, in their multiple of 2^POWER.
template <int NUMBER>
struct Phase {
  static constexpr u32 BITS = HELD[NUMBER], MIXES = MIXED[NUMBER];
  static constexpr bool HAS_CORE = ORDER > 1 && NUMBER == CORE_PHASE;
  static constexpr int WIDTH = 1 << count_bits(BITS), VALUES = WIDTH * (HAS_CORE ? ORDER : 1), GROUPS = TILE / VALUES;
  static constexpr int ADJACENT = HAS_CORE && WIDTH == 1 << POWER ? 4 * WIDTH : (BITS + 1) & ~BITS;

  template <class T>
  static constexpr int VECTOR = least(ADJACENT, VECTOR_BYTES / sizeof(T));

  static DEVICE u32 start(u32 group) {
    const u32 index = spread<BITS>(group);
    return HAS_CORE ? index + (index >> POWER) * (SIZE - (1 << POWER)) : index;
  }

  static DEVICE u32 offset(u32 value) {
    return spread<~BITS & (1 << 20) - 1>(value % WIDTH) + (value / WIDTH << POWER);
  }

  static DEVICE float* in_shared(u32 start, u32 offset) {
    constexpr bool ADDS_UP = HAS_CORE || ROW_PADDING == 0;  // then the offset is a constant of the instruction
    float* tile = shared_memory<float[padded(TILE)]>();
    return ADDS_UP ? tile + padded(start) + padded(offset) : tile + padded(start + offset);
  }
};
