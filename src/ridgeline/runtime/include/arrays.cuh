// Element types, vectors of them, and the description of a tensor that `launch.describe` packs.
#pragma once
#include "ptx.cuh"

constexpr int WARP = 32, WARP_SCHEDULERS = 4;
constexpr u32 ALL_LANES = 0xffffffffu;
constexpr int VECTOR_BYTES = 16;
constexpr u32 LOW_HALVES = 0x5410, HIGH_HALVES = 0x7632;  // selectors of __byte_perm

struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};
using f32 = float;

template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

template <bool FIRST, class A, class B>
struct Choose {
  using Type = B;
};
template <class A, class B>
struct Choose<true, A, B> {
  using Type = A;
};

DEVICE int lane_id() { return threadIdx.x % WARP; }
DEVICE i64 clamp(i64 value, i64 low, i64 high) { return value < low ? low : value > high ? high : value; }
DEVICE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
DEVICE bool is_aligned(const void* pointer, int bytes) { return reinterpret_cast<i64>(pointer) % bytes == 0; }

DEVICE float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }

// Arithmetic on pairs of bf16 or f16 values.
template <class T>
DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  return SAME<T, f16> ? multiply_add_f16(a, b, c) : multiply_add_bf16(a, b, c);
}

template <class T>
DEVICE u32 multiply_pairs(u32 a, u32 b) {
  constexpr u32 NEGATIVE_ZEROS = 0x80008000u;  // sm_80 has only the fused form
  return multiply_add_pairs<T>(a, b, NEGATIVE_ZEROS);
}

template <class T>
DEVICE u32 pack_pair(float low, float high) {
  return SAME<T, f16> ? pack_f16(low, high) : pack_bf16(low, high);
}

template <class T>
DEVICE void mma(float* c, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  if constexpr (SAME<T, f16>) mma_f16(c[0], c[1], c[2], c[3], a0, a1, a2, a3, b0, b1);
  else mma_bf16(c[0], c[1], c[2], c[3], a0, a1, a2, a3, b0, b1);
}

// Returns the leading bits of two values as a bf16 pair, and leaves the rest. Three calls take them whole.
DEVICE u32 take_bf16(float& low, float& high) {
  const u32 pair = __byte_perm(__float_as_uint(low), __float_as_uint(high), HIGH_HALVES);
  low -= low_bf16(pair), high -= high_bf16(pair);
  return pair;
}

DEVICE float widen(f32 value) { return value; }
DEVICE float widen(f16 value) { return unpack_f16(value.bits); }
DEVICE float widen(bf16 value) { return low_bf16(value.bits); }

template <class T>
DEVICE T narrow(float value) {
  if constexpr (SAME<T, f32>) return value;
  else if constexpr (SAME<T, f16>) return f16{static_cast<u16>(pack_f16(value, 0.f))};
  else return bf16{static_cast<u16>(pack_bf16(value, 0.f))};
}

// N adjacent elements, which move with the widest instructions. N is even.
template <class T, int N>
struct alignas(sizeof(T) * N < VECTOR_BYTES ? sizeof(T) * N : VECTOR_BYTES) Vector {
  u32 word[sizeof(T) * N / 4];

  DEVICE float operator[](int i) const {
    if constexpr (SAME<T, f32>) return __uint_as_float(word[i]);
    else if constexpr (SAME<T, f16>) return unpack_f16(word[i / 2] >> (i % 2 * 16));
    else return i % 2 ? high_bf16(word[i / 2]) : low_bf16(word[i / 2]);
  }

  DEVICE T element(int i) const {
    if constexpr (SAME<T, f32>) return __uint_as_float(word[i]);
    else return T{static_cast<u16>(word[i / 2] >> (i % 2 * 16))};
  }
};

template <class T, int N>
DEVICE Vector<T, N> to_vector(const float* values) {
  Vector<T, N> vector;
#pragma unroll
  for (int i = 0; i < sizeof(T) * N / 4; ++i) {
    if constexpr (SAME<T, f32>) vector.word[i] = __float_as_uint(values[i]);
    else vector.word[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
  }
  return vector;
}

template <int N, class T>
DEVICE void load_vector(float* values, const T* source) {
  const Vector<T, N> vector = *reinterpret_cast<const Vector<T, N>*>(source);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = vector[i];
}

template <int N, class T>
DEVICE void store_vector(T* target, const float* values) {
  *reinterpret_cast<Vector<T, N>*>(target) = to_vector<T, N>(values);
}

// An element that is loaded long before its use, or else zero. The compiler would widen a plain one at once, or clear
// it after the load, and either waits for the memory.
template <class T>
struct Prefetched {
  u32 bits = 0;

  DEVICE void load(const T* source, bool exists = true) { load_element<sizeof(T)>(bits, source, exists); }
  DEVICE float value() const { return Vector<T, 2>{{u32(optimization_barrier(int(bits)))}}[0]; }
};

// The 16 bytes that begin `shift` bytes into two vectors. Only its bits 1 to 3 count.
template <class Whole>
DEVICE void cut_out(u32* words, const Whole low, const Whole high, int shift) {
  u32 both[8];
#pragma unroll
  for (int i = 0; i < 4; ++i) both[i] = low.word[i], both[i + 4] = high.word[i];
#pragma unroll
  for (int i = 0; i < 6; ++i) both[i] = shift & 8 ? both[i + 2] : both[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) both[i] = shift & 4 ? both[i + 1] : both[i];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = __byte_perm(both[i], both[i + 1], shift & 2 ? 0x5432 : 0x3210);
}

// Reads 16 bytes that are only aligned to their elements. The aligned vectors that they lie in must exist whole.
DEVICE void load_shifted(u32* words, const void* global) {
  const int shift = reinterpret_cast<i64>(global) % VECTOR_BYTES;
  const auto* aligned = reinterpret_cast<const Vector<f32, 4>*>(static_cast<const char*>(global) - shift);
  cut_out(words, aligned[0], aligned[shift > 0], shift);
}

// Divides numbers below 2^31 in three instructions instead of twenty-five. `launch.divisor` packs it.
struct Divisor {
  i64 value, multiplier, shift;

  // Divides `number` in place, and returns the remainder.
  DEVICE u32 take(u32& number) const {
    const u32 quotient = (__umulhi(number, multiplier) + number) >> u32(shift), rest = number - quotient * u32(value);
    number = quotient;
    return rest;
  }
};

enum Dtype : i64 { F32, F16, BF16, BOOL, I32, I64, OTHER };

// A strided tensor of up to three axes, or none. Hot loops use `at`. Filters and states use `load` and
// `store`, which look at the dtype at run time, so that their dtypes do not multiply the compilations.
struct Array {
  char* data;
  Dtype dtype;
  i64 stride[3];

  DEVICE explicit operator bool() const { return data != nullptr; }
  DEVICE i64 offset(i64 i, i64 j, i64 k) const { return i * stride[0] + j * stride[1] + k * stride[2]; }

  template <class T>
  DEVICE T* at(i64 i, i64 j = 0, i64 k = 0) const {
    return reinterpret_cast<T*>(data) + offset(i, j, k);
  }

  // The rule for whole vectors at the end of a row. One may run on past that end, and still lie inside the tensor, if
  // the next row along `axis` exists and begins at least `elements` after this one. The caller sees to the first: it
  // reads the end of a tensor's last row an element at a time.
  DEVICE bool can_run_on(int axis, int elements) const { return stride[axis] >= elements; }

  // Selects instead of branching on the dtype, so that several loads can be in flight.
  DEVICE float load(i64 i, i64 j = 0, i64 k = 0) const {
    const int wide = dtype == F32;
    const u16* halves = reinterpret_cast<const u16*>(data) + (offset(i, j, k) << wide);
    const u32 low = halves[0], high = halves[wide];
    return dtype == F16 ? unpack_f16(low) : __uint_as_float(high << 16 | (wide ? low : 0));
  }

  // Unlike a load, this is safe before `griddepcontrol_wait`.
  DEVICE void prefetch(i64 i, i64 j = 0) const {
    if (data) prefetch_l2(data + offset(i, j, 0) * (dtype == F32 ? 4 : 2));
  }

  DEVICE float load_or(float absent, i64 i, i64 j = 0, i64 k = 0) const { return data ? load(i, j, k) : absent; }
  DEVICE i64 load_integer(i64 i, i64 j = 0) const { return dtype == I32 ? *at<int>(i, j) : *at<i64>(i, j); }

  DEVICE void store(float value, i64 i, i64 j = 0, i64 k = 0) const {
    if (dtype == F32) *at<f32>(i, j, k) = value;
    else *at<u16>(i, j, k) = dtype == F16 ? pack_f16(value, 0.f) : pack_bf16(value, 0.f);
  }
};
