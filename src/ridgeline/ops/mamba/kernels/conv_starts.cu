// Fix-up for the causal conv1d of packed sequences, which conv.cu runs as if they were one. It computes again the
// outputs that reached back before their sequence's start, an element a thread.
#include "conv.cuh"

KERNEL(THREADS, 1, Params) {
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  const i64 row = index / p.channels, channel = index - row * p.channels, which = row / (p.taps - 1);
  if (which >= p.sequences.count) return;
  const Sequence sequence = p.sequences[which];
  const i64 time = sequence.start + row - which * (p.taps - 1);
  if (time >= sequence.end) return;
  const float sum = convolve(p, sequence, channel, time);
  p.y.store(p.silu ? silu(sum) : sum, sequence.batch, channel, time);
}
