// Moves a slab of overlap-save windows between a strided tensor and cuFFT's fp32 buffer. Packing reads the
// input, widens it and pads it with zeros. The epilogue drops each window's wrapped part, adds the skip
// term, applies the gate and narrows. Channel-last tensors go through a transpose in shared memory.
#include "arrays.cuh"

using T = ELEMENT;

struct Params {
  Array u, factor, gate, y;  // (batch, channel, time). The input is u times the factor.
  Array skip;                // (channel)
  float* buffer;             // (slab window, slab channel, size)
  i64 size;                  // of a window
  i64 overlap, hop;          // steps of a window before its results, and its results
  i64 row_windows;           // windows in one sequence
  i64 first_window, windows;
  i64 first_channel, channels, slab_channels;
  i64 length;
  i64 trimmed;  // packing leaves the overlap zero
};

constexpr int OWN = 8;  // elements of a thread
constexpr int STEPS = THREADS * OWN / BAND;

struct Shared {
  float tile[BAND][STEPS + 2];  // the spare columns avoid bank conflicts
};

KERNEL(THREADS, 1, Params) {
  const u32 bands = ceil_div(p.slab_channels, BAND), parts = ceil_div(EPILOGUE ? p.hop : p.size, STEPS);
  const int band = blockIdx.x % bands * BAND;
  const u32 slab_window = blockIdx.x / bands / parts;
  const i64 first_step = i64(blockIdx.x / bands % parts) * STEPS + (EPILOGUE ? p.overlap : 0);
  const i64 window = p.first_window + slab_window, batch = window / p.row_windows;
  const i64 first_time = window % p.row_windows * p.hop - p.overlap + first_step;
  const int buffer_steps = clamp((EPILOGUE ? p.overlap + p.hop : p.size) - first_step, 0, STEPS);
  float* buffer = p.buffer + (slab_window * p.slab_channels + band) * p.size + first_step;

  // On the tensor's side adjacent threads take adjacent channels; on the buffer's, adjacent steps.
  const int member = threadIdx.x % BAND, first_own = threadIdx.x / BAND;
  constexpr int OWN_STRIDE = THREADS / BAND;
  const i64 channel = p.first_channel + band + member;
  const bool exists = window < p.windows && channel < p.channels && band + member < p.slab_channels;
  const int low = clamp(p.trimmed ? p.overlap - first_step : -first_time, 0, STEPS);
  const int high = exists ? clamp(p.length - first_time, 0, buffer_steps) : 0;

  const auto read = [&](const Array& array, float (&values)[OWN]) {
    const T* source = array.at<T>(batch, channel, first_time + first_own);
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const int step = first_own + i * OWN_STRIDE;
      values[i] = widen(step >= low && step < high ? source[i * OWN_STRIDE * array.stride[2]] : T{});
    }
  };
  const auto read_input = [&](float (&values)[OWN]) {
    read(p.u, values);
    if (!p.factor) return;
    float factor[OWN];
    read(p.factor, factor);
#pragma unroll
    for (int i = 0; i < OWN; ++i) values[i] *= factor[i];
  };
  const auto for_buffer = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const int row = (i * THREADS + threadIdx.x) / STEPS, step = (i * THREADS + threadIdx.x) % STEPS;
      if (band + row < p.slab_channels && step < buffer_steps) visit(i, row, step, buffer[row * p.size + step]);
    }
  };
  Shared& shared = shared_memory<Shared>();
  float values[OWN] = {};

  if (!EPILOGUE) {
    read_input(values);
    if (BAND > 1) {
#pragma unroll
      for (int i = 0; i < OWN; ++i) shared.tile[member][first_own + i * OWN_STRIDE] = values[i];
      __syncthreads();
    }
    for_buffer([&](int i, int row, int step, float& cell) { cell = BAND > 1 ? shared.tile[row][step] : values[i]; });
    return;
  }

  float u[OWN] = {}, gate[OWN];
  if (p.skip) read_input(u);
  if (p.gate) read(p.gate, gate);
  const float skip = exists ? p.skip.load_or(0.f, channel) : 0.f;
  for_buffer([&](int i, int row, int step, float& cell) { (BAND > 1 ? shared.tile[row][step] : values[i]) = cell; });
  if (BAND > 1) __syncthreads();
  T* target = p.y.at<T>(batch, channel, first_time + first_own);
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const int step = first_own + i * OWN_STRIDE;
    const float sum = (BAND > 1 ? shared.tile[member][step] : values[i]) + skip * u[i];
    if (step < high) target[i * OWN_STRIDE * p.y.stride[2]] = narrow<T>(p.gate ? sum * gate[i] : sum);
  }
}
