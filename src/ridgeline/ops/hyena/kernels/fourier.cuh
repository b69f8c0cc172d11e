// Fourier transforms in registers, as the splitting of a polynomial into its remainders.
//
// A window of 2N real steps is a polynomial, and its remainder by x^N - i loses nothing: the first half becomes the
// real parts and the second the imaginary ones. A remainder by x^2m - w^2 splits in place into those by x^m - w and x^m
// + w, down to single values. There, convolving is a product and correlating a product with the conjugate. Nothing is
// reordered, no bin needs its mirror, and what wraps round only changes its sign.
#pragma once
#include "arrays.cuh"

struct alignas(8) Complex {
  float re, im;

  DEVICE Complex conjugate() const { return {re, -im}; }
  DEVICE Complex operator+(Complex other) const { return {re + other.re, im + other.im}; }
  DEVICE Complex operator-(Complex other) const { return {re - other.re, im - other.im}; }
  DEVICE Complex operator*(float factor) const { return {re * factor, im * factor}; }
  DEVICE Complex operator*(Complex other) const {
    return {re * other.re - im * other.im, re * other.im + im * other.re};
  }
  DEVICE Complex plus_product(Complex a, Complex b) const {
    return {fmaf(-a.im, b.im, fmaf(a.re, b.re, re)), fmaf(a.im, b.re, fmaf(a.re, b.im, im))};
  }
};

DEVICE Complex half_turns(float count) {
  Complex root;
  sincospif(count, &root.im, &root.re);
  return root;
}

template <int COUNT>
constexpr int BITS = 1 + BITS<COUNT / 2>;
template <>
constexpr int BITS<1> = 0;

DEVICE u32 reversed(u32 value, int bits) { return bits ? __brev(value) >> (32 - bits) : 0; }
DEVICE float halved(float value, int times) { return value * __uint_as_float((127 - times) << 23); }

// The remainders of a window that was split in three, or not, and then `depth` times in two.
struct Level {
  i64 in_thirds, depth;

  DEVICE u32 count() const { return (in_thirds ? 3 : 1) << depth; }
  DEVICE Level deeper(int splits) const { return {in_thirds, depth + splits}; }
  // Returns the turns of c, for the remainder by x^m - c at this index.
  DEVICE float angle(u32 index) const {
    return halved((0.25f + (index >> depth)) * (in_thirds ? 1 / 3.f : 1.f) + reversed(index, depth), depth);
  }
};

// Splits one remainder into COUNT, a power of two, and merges them again into COUNT times the original.
template <int COUNT>
struct Splitter {
  static constexpr int ROOTS = (COUNT + 1) / 2;
  Complex roots[ROOTS];  // of each level's even nodes

  static DEVICE Splitter at(float angle) {
    Splitter found;
#pragma unroll
    for (int level = 0; level < BITS<COUNT>; ++level) {
      Complex* own = found.roots + (1 << level) / 2;
      own[0] = half_turns(halved(angle, level));
#pragma unroll
      for (int i = 1; i < (1 << level) / 2; ++i) own[i] = own[0] * half_turns(halved(reversed(2 * i, level), level));
    }
    return found;
  }

  // The levels before FIRST have been split already.
  template <int FIRST = 0>
  DEVICE void split(Complex* x) const {
#pragma unroll
    for (int level = FIRST; level < BITS<COUNT>; ++level)
      for_pairs(x, level, [](Complex& a, Complex& b, Complex root) {
        const Complex sum = a.plus_product(root, b);
        b = {fmaf(2, a.re, -sum.re), fmaf(2, a.im, -sum.im)}, a = sum;  // two instructions fewer than a - root * b
      });
  }

  template <int FIRST = 0>
  DEVICE void merge(Complex* x) const {
#pragma unroll
    for (int level = BITS<COUNT> - 1; level >= FIRST; --level)
      for_pairs(x, level, [](Complex& a, Complex& b, Complex root) {
        const Complex difference = a - b;
        a = a + b, b = difference * root.conjugate();
      });
  }

 private:
  template <class Visit>
  DEVICE void for_pairs(Complex* x, int level, Visit visit) const {
    const int half = COUNT / 2 >> level;
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) {
      const int node = i / half;
      const Complex root = roots[(1 << level) / 2 + node / 2];
      visit(x[i + node * half], x[i + node * half + half], node % 2 ? Complex{-root.im, root.re} : root);
    }
  }
};
