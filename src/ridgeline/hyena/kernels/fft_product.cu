// The product of two real signals' spectra, where each was transformed as a complex signal of half the
// length (even steps real, odd steps imaginary). Bins k and n-k give the spectra E and O of the even and
// odd steps, and the convolution's are E*He + delay*O*Ho and E*Ho + O*He. Doing this here, in place, saves
// the passes and the copy that real transforms make on each side of the product.
//
// With CORRELATE the filter is reversed in time, and there is one for each row of the signal.
#include "arrays.cuh"

struct alignas(8) Complex {
  float re, im;

  DEVICE Complex conjugate() const { return {re, -im}; }
  DEVICE Complex operator+(Complex other) const { return {re + other.re, im + other.im}; }
  DEVICE Complex operator*(Complex other) const {
    return {re * other.re - im * other.im, re * other.im + im * other.re};
  }
};

struct Params {
  Complex* signal;        // (slab window, slab channel, bins)
  const Complex* filter;  // (group - first_group, bins)
  i64 bins;
  i64 first_channel, channels, slab_channels, group_size, first_group;
};

// Twice the spectra of the even and the odd steps.
struct Phases {
  Complex even, odd;

  DEVICE Phases(Complex bin, Complex mirror)
      : even{bin.re + mirror.re, bin.im - mirror.im}, odd{bin.im + mirror.im, mirror.re - bin.re} {}
};

KERNEL(THREADS, 1, Params) {
  const i64 pairs = p.bins / 2;
  const u32 parts = ceil_div(pairs, THREADS * OWN), row = blockIdx.x / parts;
  const i64 channel = p.first_channel + row % u32(p.slab_channels);
  if (channel >= p.channels) return;
  Complex* signal = p.signal + row * p.bins;
  const Complex* filter = p.filter + (CORRELATE ? row : channel / p.group_size - p.first_group) * p.bins;
  const float scale = 0.25f / p.bins;  // the doubled phases, and the inverse transform's length

  const auto multiply = [&](i64 bin, i64 mirror, Phases u, Phases h) {
    Complex delay;
    sincospif(-2.f * bin / p.bins, &delay.im, &delay.re);
    if (CORRELATE) h.even = h.even.conjugate(), h.odd = (delay * h.odd).conjugate();
    const Complex even = u.even * h.even + delay * u.odd * h.odd, odd = u.even * h.odd + u.odd * h.even;
    signal[bin] = {scale * (even.re - odd.im), scale * (even.im + odd.re)};
    signal[mirror] = {scale * (even.re + odd.im), scale * (odd.re - even.im)};
  };

  const i64 first = i64(blockIdx.x % parts) * THREADS * OWN + threadIdx.x;
  Complex loaded[OWN][4];
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const i64 bin = first + i * THREADS, mirror = bin == 0 ? 0 : p.bins - bin;
    if (bin >= pairs) break;
    loaded[i][0] = signal[bin], loaded[i][1] = signal[mirror], loaded[i][2] = filter[bin],
    loaded[i][3] = filter[mirror];
  }
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const i64 bin = first + i * THREADS, mirror = bin == 0 ? 0 : p.bins - bin;
    if (bin >= pairs) break;
    multiply(bin, mirror, {loaded[i][0], loaded[i][1]}, {loaded[i][2], loaded[i][3]});
  }
  // The middle bin is its own mirror.
  if (first == 0) multiply(pairs, pairs, {signal[pairs], signal[pairs]}, {filter[pairs], filter[pairs]});
}
