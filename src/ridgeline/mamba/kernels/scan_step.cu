// One token of the selective scan, with the state updated in place. LANES neighbours share a channel's states, four at
// a time, which move as one vector where the state and A are plain fp32.
#include "activations.cuh"

constexpr int QUAD = 4;
using Quad = float[QUAD];

// B or C as (batch, groups, states).
struct Matrix {
  Array values;
  Divisor members;
};

struct Params {
  Array u, delta, z, y, A, D, bias, state, new_state;
  Matrix B, C;
  Divisor bands;  // blocks for each row of the batch
  i64 channels, states, softplus;
};

// One channel's states, or its row of A, B or C.
struct Row {
  Array array;
  bool has_vectors;

  DEVICE Row(const Array& whole, i64 offset, int axis) {
    array = {whole.data + offset * (whole.dtype == F32 ? 4 : 2), whole.dtype, {whole.stride[axis]}};
    has_vectors = whole.dtype == F32 && whole.stride[axis] == 1 && is_aligned(array.data, VECTOR_BYTES);
  }

  // Beyond `count`, the last element repeats.
  DEVICE void load(Quad& values, int first, int count) const {
    if (has_vectors && count == QUAD) return load_vector<QUAD>(values, array.at<float>(0) + first);
#pragma unroll
    for (int i = 0; i < QUAD; ++i) values[i] = array.load(first + min(i, count - 1));
  }

  DEVICE void store(const Quad& values, int first, int count) const {
    if (has_vectors && count == QUAD) return store_vector<QUAD>(array.at<float>(0) + first, values);
#pragma unroll 1
    for (int i = 0; i < count; ++i)
      array.store(i == 0 ? values[0] : i == 1 ? values[1] : i == 2 ? values[2] : values[3], first + i);
  }
};

DEVICE Row row_of(const Matrix& matrix, u32 batch, u32 group) {
  matrix.members.take(group);
  return {matrix.values, matrix.values.offset(batch, group, 0), 2};
}

KERNEL(THREADS, 1, Params) {
  u32 batch = blockIdx.x;
  const u32 own = p.bands.take(batch) * (THREADS / LANES) + threadIdx.x / LANES,
            channel = min(own, u32(p.channels - 1));
  const float u = p.u.load(batch, channel), skip = p.D.load_or(0.f, channel), z = p.z.load_or(0.f, batch, channel);
  float dt = p.delta.load(batch, channel) + p.bias.load_or(0.f, channel), y = 0.f;
  if (p.softplus) dt = softplus<f32>(dt);

  const int states = own == channel ? p.states : 0;
#pragma unroll 1
  for (int first = threadIdx.x % LANES * QUAD; first < states; first += LANES * QUAD) {
    const int count = min(states - first, QUAD);
    Quad h, A, B, C;
    Row(p.state, p.state.offset(batch, channel, 0), 2).load(h, first, count);
    Row(p.A, p.A.offset(channel, 0, 0), 1).load(A, first, count);
    row_of(p.B, batch, channel).load(B, first, count), row_of(p.C, batch, channel).load(C, first, count);
#pragma unroll
    for (int i = 0; i < QUAD; ++i) {
      h[i] = fmaf(expf(dt * A[i]), h[i], dt * u * B[i]);
      if (i < count) y = fmaf(C[i], h[i], y);
    }
    Row(p.new_state, p.new_state.offset(batch, channel, 0), 2).store(h, first, count);
  }
#pragma unroll
  for (int lanes = 1; lanes < LANES; lanes *= 2) y += __shfl_xor_sync(ALL_LANES, y, lanes);
  if (own == channel && threadIdx.x % LANES == 0) p.y.store(fmaf(skip, u, y) * (p.z ? silu(z) : 1.f), batch, channel);
}
