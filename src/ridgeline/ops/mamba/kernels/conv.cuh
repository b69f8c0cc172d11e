// What the convolution's kernels share: their parameters, and its definition one element at a time.
#pragma once
#include "activations.cuh"
#include "sequences.cuh"

struct Params {
  Array x, y;  // backward, y is the output's gradient
  Array weight, bias, state;
  Array final_state;  // backward, its gradient
  Array dx, dstate;
  Array dweight;  // partial sums: (batch * ranges, taps + 1, channels), the last row for the bias
  Sequences sequences;
  i64 batch, channels, taps, silu;
  i64 range_steps, lane_bits;  // 2^lane_bits threads share a range of a row
  Divisor ranges, row_groups;  // in a row, and in the channels
};

// The input, continued before the sequence by its state.
DEVICE float extended(const Params& p, const Sequence& sequence, i64 channel, i64 time) {
  if (time >= sequence.start) return p.x.load(sequence.batch, channel, time);
  return p.state.load_or(0.f, sequence.index, channel, time - sequence.start + p.taps - 1);
}

// The output before the activation.
DEVICE float convolve(const Params& p, const Sequence& sequence, i64 channel, i64 time) {
  float sum = p.bias.load_or(0.f, channel);
#pragma unroll 2
  for (int tap = 0; tap < p.taps; ++tap)
    sum = fmaf(p.weight.load(channel, tap), extended(p, sequence, channel, time + tap + 1 - p.taps), sum);
  return sum;
}

DEVICE float sum_gradient(const Params& p, const Sequence& sequence, i64 channel, i64 time) {
  const float dy = p.y.load(sequence.batch, channel, time);
  if (!p.silu) return dy;
  const float sum = convolve(p, sequence, channel, time);
  return dy * silu_slope(sum, sigmoid(sum));
}
