// NVFP4 quantisation by round-to-nearest with block scales, optionally after a fused Hadamard rotation. A thread takes
// whole blocks, from the tensor's end, which amax.cu has left in L2.
//
// Quotients are rounded as IEEE division rounds them, so that ties fall as they do in PyTorch. A magnitude's code is
// linear in it on [0, 2], [2, 4] and [4, 6], so three saturating multiply-adds into a number with no fraction bits
// round it, ties to even, without a comparison. Where it can, thresholds.cuh gives the same codes in fewer
// instructions. Rotated values are inexact anyway, so they are multiplied by reciprocals, which pays for most of the
// rotation. With FP4_HARDWARE one instruction rounds two quotients.
//
// Parameters: INPUT, FP4_HARDWARE, THREADS, BLOCKS_PER_SM, PREFETCHES (a thread loads its next blocks first), SEARCH,
// PER_ROW (the given scale), ROTATION (its size, or 0), SIGN_BYTES.
#include "chunks.cuh"
#include "thresholds.cuh"

using Source = Choose<ROTATION != 0, f32, INPUT>::Type;
using Values = Vector<Source, BLOCK>;
constexpr bool TABULATES = sizeof(Source) == 2 && !PER_ROW && !FP4_HARDWARE;
using Table = Thresholds<Choose<TABULATES, Source, bf16>::Type>;

constexpr float LARGEST_VALUE = 6, LARGEST_SCALE = 448, LEAST_SCALE = 0x1p-9f, LEAST_GLOBAL_SCALE = 0x1p-110f;
constexpr float SEARCH_RANGE = 1536;  // leaves room above the largest block's scale
constexpr int LEAST_SCALE_BYTE = 1, LARGEST_SCALE_BYTE = 0x7e, NAN_SCALE_BYTE = 0x7f;
constexpr int SEARCH_BELOW = 2, SEARCH_ABOVE = 6;
constexpr float WHOLE = 0x1p23f;  // from here on, floats are integers

struct Params {
  Array w, signs, amaxes, given_scale;  // one of the last two is absent
  Array codes, scales, global_scale;
  i64 blocks, row_blocks, amax_count, grid;
};

// Rounds a magnitude to the nearest float with FRACTION_BITS, whose numbers below `least_normal` are evenly spaced.
template <int FRACTION_BITS>
DEVICE float round_to(float value, float least_normal) {
  const float shift =
      fmaxf(__uint_as_float(__float_as_uint(value) & INFINITE_BITS), least_normal) * (WHOLE / (1 << FRACTION_BITS));
  return value + shift - shift;
}

DEVICE int scale_byte(float scale) {
  return __float_as_uint(round_to<3>(fminf(fmaxf(scale, LEAST_SCALE), LARGEST_SCALE), 0x1p-6f) * 0x1p-120f) >> 20;
}

DEVICE float scale_value(int byte) { return __uint_as_float(byte << 20) * 0x1p120f; }

// The byte near `nearest` with the least squared error. Of equals, `nearest` wins, and then the lowest.
DEVICE int search(const Values& values, int nearest, float global_scale) {
  const auto error = [&](int byte) {
    const float scale = scale_value(byte), reciprocal = 1 / (scale * global_scale);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < BLOCK; ++i) {
      const float size = fabsf(values[i]) * reciprocal, miss = size - round_to<1>(fminf(size, LARGEST_VALUE), 1);
      sum += miss * miss;
    }
    return sum * (scale * scale);
  };
  int best = nearest;
  float least = error(nearest);
#pragma unroll 1
  for (int i = 0; i < SEARCH_BELOW + SEARCH_ABOVE; ++i) {
    const int byte = min(max(nearest - SEARCH_BELOW + i + (i >= SEARCH_BELOW), LEAST_SCALE_BYTE), LARGEST_SCALE_BYTE);
    if (const float found = error(byte); found < least) least = found, best = byte;
  }
  return best;
}

// The signs of a word's eight values, in their codes' places.
DEVICE u32 signs(const u32* words) {
  constexpr u32 TOP_BYTES = 0x73, ODD_SIGNS = 0x80808080u;
  u32 even, odd;
  if constexpr (SAME<Source, f32>) {
    const auto tops = [](const u32* w) {
      return __byte_perm(__byte_perm(w[0], w[2], TOP_BYTES), __byte_perm(w[4], w[6], TOP_BYTES), LOW_HALVES);
    };
    even = tops(words), odd = tops(words + 1);
  } else {
    const u32 first = __byte_perm(words[0], words[1], 0x7351), second = __byte_perm(words[2], words[3], 0x7351);
    even = __byte_perm(first, second, LOW_HALVES), odd = __byte_perm(first, second, HIGH_HALVES);
  }
  return select_bits(ODD_SIGNS, odd, even >> 4) & 0x88888888u;
}

// The codes of a block's magnitudes.
DEVICE Vector<f32, 2> encode(const Values& values, float unit) {
  const float divisor = 4 * unit, reciprocal = ROTATION ? fast_reciprocal(2 * unit) : 1 / divisor;
  const float factor = ROTATION ? reciprocal : 2;
  const auto size_of = [&](int i) {  // times `factor`, it is half of the magnitude
    const float size = fabsf(values[i]), guess = __saturatef(size * reciprocal);
    return ROTATION ? size : fmaf(fmaf(-guess, divisor, size), reciprocal, guess);
  };
  if constexpr (FP4_HARDWARE) {
    float magnitudes[BLOCK];
#pragma unroll
    for (int i = 0; i < BLOCK; ++i) magnitudes[i] = size_of(i) * (2 * factor);
    return {pack_e2m1(magnitudes), pack_e2m1(magnitudes + WORD_VALUES)};
  } else {
    u32 quads[BLOCK / 4];
#pragma unroll
    for (int quad = 0; quad < BLOCK / 4; ++quad) {
      float codes = WHOLE;
#pragma unroll
      for (int i = 3; i >= 0; --i) {
        const float size = size_of(4 * quad + i);
        if (i < 3) codes = fmaf(codes, 16, -15 * WHOLE);
        codes = fmaf(__saturatef(size * factor), 4, codes);
        codes = fmaf(__saturatef(fmaf(size, factor, -1)), 2, codes);
        codes += __saturatef(fmaf(size, factor, -2));
      }
      quads[quad] = __float_as_uint(codes);
    }
    return {__byte_perm(quads[0], quads[1], LOW_HALVES), __byte_perm(quads[2], quads[3], LOW_HALVES)};
  }
}

DEVICE float choose_global_scale(const Params& p) {
  u32 bits = 0;
  for (int i = threadIdx.x; i < p.amax_count; i += THREADS) bits = max(bits, *p.amaxes.at<u32>(i));
  bits = largest_in_block<THREADS / WARP>(bits);
  const float amax = __uint_as_float(bits);
  const float scale = SEARCH ? 1 / (SEARCH_RANGE / amax) : amax / (LARGEST_VALUE * LARGEST_SCALE);
  return bits < INFINITE_BITS ? fmaxf(scale, LEAST_GLOBAL_SCALE) : amax - amax;
}

KERNEL(THREADS, BLOCKS_PER_SM, Params) {
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  int chunk = ceil_div(p.blocks, CHUNK) - 1 - blockIdx.x;
  Pair next;
  if (PREFETCHES && chunk >= 0) next.load(p.w, p.blocks, chunk);
  float global_scale = p.given_scale ? *p.given_scale.at<float>(0) : choose_global_scale(p);
  if (p.global_scale && blockIdx.x == 0 && threadIdx.x == 0) *p.global_scale.at<float>(0) = global_scale;
  Table& table = shared_memory<Table>();
  if constexpr (TABULATES) {
    __syncthreads();  // the amaxes were in the same memory
    table.fill([&](int byte) { return scale_value(byte) * global_scale; });
    __syncthreads();
  }

  for (; chunk >= 0; chunk -= int(p.grid)) {
    Pair pair;
    if (PREFETCHES) pair = next;
    else pair.load(p.w, p.blocks, chunk);
    if (PREFETCHES && chunk >= int(p.grid)) next.load(p.w, p.blocks, chunk - int(p.grid));
    pair.each(p.signs, [&](int i, const auto& values) {
      const i64 block = pair.block(i);
      if constexpr (PER_ROW) global_scale = *p.given_scale.at<float>(block / p.row_blocks);
      const float unit = global_scale * (1 / REST_OF_SCALE), top = LARGEST_VALUE * unit;
      const float amax = __uint_as_float(amax_of(values));
      int byte = scale_byte(ROTATION ? amax * fast_reciprocal(top) : amax / top);
      if constexpr (SEARCH) byte = search(values, byte, unit);
      Vector<f32, 2> codes;
      if constexpr (TABULATES && sizeof(values) == 2 * BLOCK) codes = table.search(values, byte);
      else codes = encode(values, scale_value(byte) * unit);
      codes.word[0] |= signs(values.word), codes.word[1] |= signs(values.word + sizeof(values) / sizeof(u32) / 2);
      reinterpret_cast<Vector<f32, 2>*>(p.codes.data)[block] = codes;
      p.scales.data[block] = __float_as_uint(amax * REST_OF_SCALE) < INFINITE_BITS ? byte : NAN_SCALE_BYTE;
    });
  }
}
