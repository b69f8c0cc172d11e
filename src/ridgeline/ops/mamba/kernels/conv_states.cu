// The states of the causal conv1d, an element a thread. Forward, it copies out the final state. BACKWARD, after dx has
// been written, it computes the initial state's gradient and hands the final state's back to the steps that it holds.
#include "conv.cuh"

KERNEL(THREADS, 1, Params) {
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x, history = p.taps - 1;
  const i64 row = index / history, time_lane = index - row * history, channel = row % p.channels;
  if (row >= p.sequences.count * p.channels) return;
  const Sequence sequence = p.sequences[row / p.channels];
  const i64 length = sequence.end - sequence.start, time = sequence.end - history + time_lane;
  if (!BACKWARD) return p.final_state.store(extended(p, sequence, channel, time), sequence.index, channel, time_lane);

  if (p.final_state && time >= sequence.start) {
    const float dx = p.dx.load(sequence.batch, channel, time) + p.final_state.load(sequence.index, channel, time_lane);
    p.dx.store(dx, sequence.batch, channel, time);
  }
  if (!p.dstate) return;
  float dstate = time_lane < length ? 0.f : p.final_state.load_or(0.f, sequence.index, channel, time_lane - length);
  for (int step = 0; step <= time_lane && step < length; ++step)
    dstate = fmaf(p.weight.load(channel, time_lane - step), sum_gradient(p, sequence, channel, sequence.start + step),
                  dstate);
  p.dstate.store(dstate, sequence.index, channel, time_lane);
}
