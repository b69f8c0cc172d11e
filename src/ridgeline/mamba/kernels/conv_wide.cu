// The convolution for any number of taps, an element a thread. It reads each input once for each tap, from the cache.
// STARTS redoes only the outputs that would reach back before their sequence.
#include "conv.cuh"

enum Task { OUTPUT, STARTS, SUM_GRADIENT, INPUT_GRADIENT, WEIGHT_GRADIENT };

// A warp sums one tap of one channel over one span.
DEVICE void weight_gradient(const Params& p, i64 warp) {
  const i64 tap = warp % (p.taps + 1), channel = warp / (p.taps + 1) % p.channels;
  const i64 part = warp / (p.taps + 1) / p.channels, batch = part / p.spans.value,
            start = part % p.spans.value * p.span_steps;
  if (batch >= p.batch) return;
  float sum = 0.f;
  for (i64 time = start + lane_id(); time < min(start + p.span_steps, p.sequences.length); time += WARP) {
    const float x =
        tap == p.taps ? 1.f : extended(p, p.sequences.holding(batch, time), channel, time + tap + 1 - p.taps);
    sum = fmaf(*p.dsums.at<float>(batch, channel, time), x, sum);
  }
#pragma unroll
  for (int lanes = 1; lanes < WARP; lanes *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, lanes);
  if (lane_id() == 0) *p.dweight.at<float>(part, tap, channel) = sum;
}

DEVICE void output(const Params& p, const Sequence& sequence, i64 channel, i64 time) {
  const float sum = convolve(p, sequence, channel, time);
  p.y.store(p.silu ? silu(sum) : sum, sequence.batch, channel, time);
}

DEVICE void start(const Params& p, i64 index) {
  const i64 row = index / p.channels, which = row / (p.taps - 1);
  if (which >= p.sequences.count) return;
  const Sequence sequence = p.sequences[which];
  const i64 time = sequence.start + row - which * (p.taps - 1);
  if (time < sequence.end) output(p, sequence, index - row * p.channels, time);
}

DEVICE void element(const Params& p, i64 index) {
  const i64 length = p.sequences.length;
  const bool channel_last = p.x.stride[1] < p.x.stride[2];
  const i64 batch = index / (p.channels * length), rest = index - batch * p.channels * length;
  const i64 fastest = channel_last ? p.channels : length, outer = rest / fastest, inner = rest - outer * fastest;
  const i64 channel = channel_last ? inner : outer, time = channel_last ? outer : inner;
  if (batch >= p.batch) return;
  const Sequence sequence = p.sequences.holding(batch, time);

  if (TASK == OUTPUT) {
    output(p, sequence, channel, time);
  } else if (TASK == SUM_GRADIENT) {
    *p.dsums.at<float>(batch, channel, time) = sum_gradient(p, sequence, channel, time);
  } else {
    float dx = 0.f;
    for (int lag = 0; lag < min(p.taps, sequence.end - time); ++lag)
      dx = fmaf(p.weight.load(channel, p.taps - 1 - lag), *p.dsums.at<float>(batch, channel, time + lag), dx);
    p.dx.store(dx, batch, channel, time);
  }
}

KERNEL(THREADS, 1, Params) {
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (TASK == WEIGHT_GRADIENT) weight_gradient(p, index / WARP);
  else if (TASK == STARTS) start(p, index);
  else element(p, index);
}
