// The overlap-save windows of a tensor, in the order that `fft.py` packs them.
#pragma once
#include "fourier.cuh"

// A (batch, channel, time) tensor. Its values are multiplied by the factor as they are read, or written.
struct Signal {
  Array values, factor;
  i64 length;
  i64 lead;        // steps by which a window starts early
  i64 first, end;  // the steps of a window that are moved; the others read as zero
};

struct Window {
  i64 row;  // in the chunk
  i64 batch, channel, time;
};

// Adjacent channels in consecutive windows, which are counted through the whole batch.
struct Chunk {
  i64 first_window, windows, first_channel, channels;
  i64 hop;
  Divisor sequence_windows;

  DEVICE Window at(u32 window, u32 channel) const {
    u32 batch = first_window + window;
    const i64 time = sequence_windows.take(batch) * hop;
    return {window * channels + channel, batch, first_channel + channel, time};
  }
};

// A thread's share of a window: 2 * COUNT steps, `spacing` apart. DENSE promises that time is contiguous, and
// FIRST_HALF that no later step exists.
template <class T, int COUNT, bool DENSE, bool FIRST_HALF = false>
struct Steps {
  using Bits = typename Choose<SAME<T, f32>, u32, u16>::Type;

  // Left as they came, so that nothing waits for them yet.
  struct Loaded {
    u32 bits[2 * COUNT];

    DEVICE float operator[](int i) const { return Vector<T, 4 / sizeof(T)>{bits[i]}[0]; }
  };

  const Signal& signal;
  const Window window;
  const u32 first, spacing;
  const i64 start = window.time - signal.lead;
  const u32 low = clamp(-start, signal.first, signal.end), count = clamp(signal.length - start, low, signal.end) - low;

  DEVICE bool holds(int i) const { return first - low + i * spacing < count; }
  DEVICE i64 stride(const Array& array) const { return DENSE ? 1 : array.stride[2]; }
  DEVICE T* origin(const Array& array) const {
    return array.at<T>(window.batch, window.channel) + (start + first) * stride(array);
  }

  // Calls `visit(i, element)` for the steps that exist. Most halves of a window have all of theirs, or none.
  template <class Visit>
  DEVICE void for_each(const Array& array, Visit visit) const {
    const i64 bytes = spacing * stride(array) * i64(sizeof(T));
#pragma unroll
    for (int half = 0; half < (FIRST_HALF ? 1 : 2) * COUNT; half += COUNT) {
      const auto visit_half = [&](auto exists) {
        char* pointer = reinterpret_cast<char*>(origin(array)) + half * bytes;
#pragma unroll
        for (int i = half; i < half + COUNT; ++i, pointer += bytes)
          if (exists(i)) visit(i, *reinterpret_cast<Bits*>(pointer));
      };
      if (holds(half) && holds(half + COUNT - 1)) visit_half([](int) { return true; });
      else if (first + half * spacing < low + count) visit_half([&](int i) { return holds(i); });
    }
  }

  DEVICE Loaded load(const Array& array) const {
    Loaded loaded{};
    for_each(array, [&](int i, const Bits& element) { loaded.bits[i] = element; });
    return loaded;
  }

  DEVICE Loaded load_factor() const { return signal.factor ? load(signal.factor) : Loaded{}; }

  DEVICE void apply_factor(Complex* x, const Loaded& factor) const {
    if (!signal.factor) return;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) x[i].re *= factor[i], x[i].im *= factor[COUNT + i];
  }

  template <bool MAY_HAVE_FACTOR>
  DEVICE void read(Complex* x) const {
    const Loaded values = load(signal.values), factor = MAY_HAVE_FACTOR ? load_factor() : Loaded{};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) x[i] = {values[i], values[COUNT + i]};
    if (MAY_HAVE_FACTOR) apply_factor(x, factor);
  }

  DEVICE void write(const Complex* x) const {
    for_each(signal.values, [&](int i, Bits& element) {
      const float value = i < COUNT ? x[i].re : x[i - COUNT].im;
      element = SAME<T, f32> ? __float_as_uint(value) : pack_pair<T>(value, 0.f);
    });
  }
};
