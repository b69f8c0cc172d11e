// The Hadamard transform on Apple GPUs, for sizes of ORDER * 2^POWER that fit a threadgroup.
//
// A threadgroup takes TILE adjacent values, which are whole blocks, and a thread 16 of them. The butterflies of index
// bits 0 to 3 are in registers, those of bits 4 to 8 are SIMD-group shuffles, and the rest go through threadgroup
// memory, as does the product with the core. Sums are in float32.
//
// Parameters: ELEMENT, POWER, ORDER, TILE, CORE_ROWS (a bit for each -1), SIGNS_FIRST, SIGNS_LAST.
#include <metal_stdlib>
using namespace metal;

#define HELD 16u
#define THREADS (TILE / HELD)
#define SIMD_VALUES (32u * HELD)
#define WIDTH (1u << POWER)  // of Sylvester's factor
#define FAR (WIDTH > SIMD_VALUES ? WIDTH / SIMD_VALUES : 1u)

constant uint CORE[ORDER] = {CORE_ROWS};

// Transforms each `span` adjacent values.
inline void butterflies(thread float* values, uint count, uint span) {
#pragma unroll
  for (uint bit = 1; bit < span; bit *= 2) {
#pragma unroll
    for (uint i = 0; i < count; ++i) {
      if (i & bit) continue;
      const float low = values[i], high = values[i + bit];
      values[i] = low + high;
      values[i + bit] = low - high;
    }
  }
}

[[max_total_threads_per_threadgroup(THREADS)]]
kernel void hadamard(device const ELEMENT* x, device ELEMENT* y, device const float* signs, constant long& count,
                     constant long& sign_count, constant float& first_scale, constant float& last_scale,
                     uint group [[threadgroup_position_in_grid]], uint index [[thread_position_in_threadgroup]]) {
  const long start = long(group) * TILE;
  const uint present = count - start < TILE ? uint(count - start) : uint(TILE);
  const uint period = uint(sign_count), phase = uint(start % sign_count), first = index * HELD;
  x += start;
  y += start;
#define STORE(place, value) \
  if ((place) < present) y[place] = ELEMENT((value) * last_scale * (SIGNS_LAST ? signs[(phase + (place)) % period] : 1.f))

  float values[HELD];
#pragma unroll
  for (uint i = 0; i < HELD; ++i) {
    const float sign = SIGNS_FIRST ? signs[(phase + first + i) % period] : 1.f;
    values[i] = first + i < present ? float(x[first + i]) * first_scale * sign : 0.f;
  }
  butterflies(values, HELD, WIDTH < HELD ? WIDTH : HELD);
#pragma unroll
  for (uint lanes = 1; lanes * HELD < WIDTH / FAR; lanes *= 2) {
#pragma unroll
    for (uint i = 0; i < HELD; ++i) {
      const float other = simd_shuffle_xor(values[i], ushort(lanes));
      values[i] = index & lanes ? other - values[i] : other + values[i];
    }
  }

#if ORDER == 1 && POWER <= 9
#pragma unroll
  for (uint i = 0; i < HELD; ++i) STORE(first + i, values[i]);
#else
  threadgroup float tile[TILE];
#pragma unroll
  for (uint i = 0; i < HELD; ++i) tile[first + i] = values[i];
  threadgroup_barrier(mem_flags::mem_threadgroup);
#if ORDER == 1
  for (uint column = index; column < TILE / FAR; column += THREADS) {
    const uint top = column / SIMD_VALUES * WIDTH + column % SIMD_VALUES;
#pragma unroll
    for (uint i = 0; i < FAR; ++i) values[i] = tile[top + i * SIMD_VALUES];
    butterflies(values, FAR, FAR);
#pragma unroll
    for (uint i = 0; i < FAR; ++i) STORE(top + i * SIMD_VALUES, values[i]);
  }
#else
  static_assert(FAR == 1, "beside a core, no wider factor fits a threadgroup");
  for (uint column = index; column < TILE / ORDER; column += THREADS) {
    const uint top = column / WIDTH * (ORDER * WIDTH) + column % WIDTH;
    float inputs[ORDER];
#pragma unroll
    for (uint j = 0; j < ORDER; ++j) inputs[j] = tile[top + j * WIDTH];
#pragma unroll
    for (uint i = 0; i < ORDER; ++i) {
      float sum = 0.f;
#pragma unroll
      for (uint j = 0; j < ORDER; ++j) sum += CORE[i] >> j & 1u ? -inputs[j] : inputs[j];
      STORE(top + i * WIDTH, sum);
    }
  }
#endif
#endif
}
