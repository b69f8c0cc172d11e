// The two blocks that a thread takes from each chunk of a dense tensor, and their Hadamard rotation.
//
// In 16 bits, a rotation of 16 or 32 values stays within the thread, and one of 64 or 128 spans four lanes, which
// matrix products mix. fp32 has time for shuffles.
#pragma once
#include "butterflies.cuh"
#include "nvfp4.cuh"
#include "magnitudes.cuh"
#include "packets.cuh"

constexpr int PAIR = 2, CHUNK = THREADS * PAIR;  // in blocks
constexpr bool PAIR_IS_MIXED = ROTATION == 128 || (ROTATION == 32 && sizeof(INPUT) == 2);
constexpr int PARTNER = PAIR_IS_MIXED ? ROTATION / BLOCK / PAIR : THREADS;  // how far on the second block lies

// Rotated values are means, which cannot overflow. The rest of the scale goes into the quantiser's own.
constexpr float root(int power_of_two) {
  return power_of_two >= 4 ? 2 * root(power_of_two / 4) : power_of_two == 2 ? 1.414213562f : 1;
}
constexpr float REST_OF_SCALE = root(ROTATION);

struct Pair {
  i64 first;
  int left;
  Packet<INPUT, BLOCK> blocks[PAIR];

  DEVICE bool has(int i) const { return i * PARTNER < left; }
  DEVICE i64 block(int i) const { return first + i * PARTNER; }

  DEVICE void load(const Array& w, i64 count, i64 chunk) {
    const int own = PAIR_IS_MIXED ? threadIdx.x + threadIdx.x / PARTNER * PARTNER : threadIdx.x;
    first = chunk * CHUNK + own, left = int(min(count - chunk * CHUNK, i64(CHUNK))) - own;
#pragma unroll
    for (int i = 0; i < PAIR; ++i) {
      if constexpr (ROTATION) blocks[i] = {};
      if (has(i)) blocks[i].load(reinterpret_cast<const INPUT*>(w.data) + block(i) * BLOCK);
    }
  }

  // Gives blocks `from` and on, as many as are mixed. All lanes of the warp must come here.
  template <int N>
  DEVICE void rotate(float (&values)[N], int from, const Array& signs) {
    using Mixer = QuadMixer<INPUT>;
    constexpr u32 LANES = ROTATION / N - 1;
    constexpr bool BY_MMA = sizeof(INPUT) == 2 && LANES == Mixer::LANE_BITS;
#pragma unroll
    for (int i = 0; i < N / BLOCK; ++i) {
      auto& packet = blocks[from + i];
      if constexpr (SIGN_BYTES)
        packet.flip(reinterpret_cast<const SignOf<SIGN_BYTES>*>(signs.data) + u32(block(i)) * BLOCK % ROTATION);
#pragma unroll
      for (int j = 0; j < BLOCK; j += BY_MMA ? 8 : 1) {
        if constexpr (BY_MMA) Mixer(1.f / ROTATION)(values + i * BLOCK + j, packet.bits.word + j / 2);
        else values[i * BLOCK + j] = packet[j] * (1.f / ROTATION);
      }
    }
    mix_lanes<BY_MMA ? 0 : LANES>(values);
    mix_registers<(N - 1) & ~(BY_MMA ? Mixer::REGISTER_BITS : 0)>(values);
  }

  // Calls `visit(i, values)` for each block, with a Vector.
  template <class Visit>
  DEVICE void each(const Array& signs, Visit visit) {
    constexpr int TOGETHER = PAIR_IS_MIXED ? PAIR : 1;
#pragma unroll
    for (int from = 0; from < PAIR; from += TOGETHER) {
      if constexpr (ROTATION) {
        float values[TOGETHER * BLOCK];
        rotate(values, from, signs);
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i)
          if (has(from)) visit(from + i, to_vector<f32, BLOCK>(values + i * BLOCK));
      } else {
        if (!has(from)) break;
        visit(from, reinterpret_cast<const Vector<INPUT, BLOCK>&>(blocks[from].bits));
      }
    }
  }
};

// The bits of a block's largest magnitude. A rotation spreads a NaN or an infinity to all values, so none is missed.
template <class T>
DEVICE u32 amax_of(const Vector<T, BLOCK>& values) {
  if constexpr (!ROTATION) return largest_magnitude(values);
  float amax = fabsf(values[0]);
#pragma unroll
  for (int i = 1; i < BLOCK; ++i) amax = fmaxf(amax, fabsf(values[i]));
  return __float_as_uint(amax);
}
