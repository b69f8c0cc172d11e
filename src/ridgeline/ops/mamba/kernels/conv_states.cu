// The convolution's states, an element a thread. Forward, it copies out the final state. BACKWARD, after dx has been
// written, it computes the initial state's gradient and hands the final state's back to the steps that it holds.
#include "conv.cuh"

KERNEL(THREADS, 1, Params) {
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x, history = p.taps - 1;
  const i64 row = index / history, slot = index - row * history, channel = row % p.channels;
  if (row >= p.sequences.count * p.channels) return;
  const Sequence sequence = p.sequences[row / p.channels];
  const i64 length = sequence.end - sequence.start, time = sequence.end - history + slot;
  if (!BACKWARD) return p.final_state.store(extended(p, sequence, channel, time), sequence.index, channel, slot);

  if (p.final_state && time >= sequence.start) {
    const float dx = p.dx.load(sequence.batch, channel, time) + p.final_state.load(sequence.index, channel, slot);
    p.dx.store(dx, sequence.batch, channel, time);
  }
  if (!p.dstate) return;
  float dstate = slot < length ? 0.f : p.final_state.load_or(0.f, sequence.index, channel, slot - length);
  for (int step = 0; step <= slot && step < length; ++step)
    dstate =
        fmaf(p.weight.load(channel, slot - step), sum_gradient(p, sequence, channel, sequence.start + step), dstate);
  p.dstate.store(dstate, sequence.index, channel, slot);
}
