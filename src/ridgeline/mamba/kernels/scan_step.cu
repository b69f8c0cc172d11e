// One token of the selective scan, with the state updated in place. LANES neighbours share a channel's states.
#include "activations.cuh"

// B or C as (batch, groups, states). A constant one has a group for each channel and a batch stride of zero.
struct Matrix {
  Array values;
  i64 members;

  DEVICE float load(i64 batch, u32 channel, int state) const {
    return values.load(batch, channel / u32(members), state);
  }
};

struct Params {
  Array u, delta, z, y, A, D, bias, state, new_state;
  Matrix B, C;
  i64 batch, channels, states, softplus;
};

KERNEL(THREADS, 1, Params) {
  const i64 rows = p.batch * p.channels, own = (i64(blockIdx.x) * THREADS + threadIdx.x) / LANES;
  const i64 row = min(own, rows - 1), batch = row / p.channels, channel = row - batch * p.channels;
  const float u = p.u.load(batch, channel), skip = p.D.load_or(0.f, channel), z = p.z.load_or(0.f, batch, channel);
  float dt = p.delta.load(batch, channel) + p.bias.load_or(0.f, channel), y = 0.f;
  if (p.softplus) dt = softplus<f32>(dt);
  for (int state = threadIdx.x % LANES; state < p.states && own < rows; state += LANES) {
    // Rounded correctly, since a long generation multiplies thousands of these.
    const float decay = expf(dt * p.A.load(channel, state));
    const float h = fmaf(decay, p.state.load(batch, channel, state), dt * u * p.B.load(batch, channel, state));
    y = fmaf(p.C.load(batch, channel, state), h, y);
    p.new_state.store(h, batch, channel, state);
  }
#pragma unroll
  for (int lanes = 1; lanes < LANES; lanes *= 2) y += __shfl_xor_sync(ALL_LANES, y, lanes);
  if (own < rows && threadIdx.x % LANES == 0) p.y.store(fmaf(skip, u, y) * (p.z ? silu(z) : 1.f), batch, channel);
}
