// Decoding step of the selective scan (selective_state_update): one token, with the state updated in place. LANES
// neighbours share a channel's states, four at a time, which move as one vector where they can. Nothing waits for a
// load until all have been issued.
#include "activations.cuh"
#include "rates.cuh"

constexpr int QUAD = 4;
using Quad = float[QUAD];

// B or C as (batch, groups, states).
struct Matrix {
  Array values;
  Divisor channels_per_group;
};

struct Params {
  Array u, delta, z, y, A, D, bias, state, new_state;
  Matrix B, C;
  Divisor channel_tiles;  // blocks for each row of the batch
  i64 channels, states, softplus;
};

// Up to four of a channel's states, or of its row of A, B or C.
struct Row {
  const Array& array;
  char* first;
  i64 stride;
  int count;
  bool is_vector;
  u32 words[QUAD];

  DEVICE Row(const Array& array, i64 offset, int axis, int count)
      : array(array), stride(array.stride[axis]), count(count) {
    const int bytes = array.dtype == F32 ? 4 : 2;
    first = array.data + offset * bytes;
    is_vector = stride == 1 && count == QUAD && (u32(reinterpret_cast<i64>(first)) & (QUAD * bytes - 1)) == 0;
  }

  DEVICE void fetch() {
    if (!is_vector) {
#pragma unroll 1
      for (int i = 0; i < QUAD; ++i) {
        words[0] = words[1], words[1] = words[2], words[2] = words[3];
        words[3] = i < count ? __float_as_uint(elements().load(i)) : 0;
      }
    } else if (array.dtype == F32) {
      const auto vector = *reinterpret_cast<Vector<f32, QUAD>*>(first);
      words[0] = vector.word[0], words[1] = vector.word[1], words[2] = vector.word[2], words[3] = vector.word[3];
    } else {
      const auto vector = *reinterpret_cast<Vector<f16, QUAD>*>(first);
      words[0] = vector.word[0], words[1] = vector.word[1];
    }
  }

  // Beyond `count` the values are zero.
  DEVICE float operator[](int i) const {
    if (!is_vector || array.dtype == F32) return __uint_as_float(words[i]);
    const u16 bits = words[i / 2] >> (i % 2 * 16);
    return array.dtype == F16 ? widen(f16{bits}) : widen(bf16{bits});
  }

  DEVICE void store(const Quad& values) const {
    if (is_vector && array.dtype == F32) return store_vector<QUAD>(reinterpret_cast<float*>(first), values);
#pragma unroll 1
    for (int i = 0; i < count; ++i)
      elements().store(i == 0 ? values[0] : i == 1 ? values[1] : i == 2 ? values[2] : values[3], i);
  }

 private:
  DEVICE Array elements() const { return {first, array.dtype, {stride}}; }
};

DEVICE Row row_of(const Matrix& matrix, u32 batch, u32 group, u32 first, int count) {
  matrix.channels_per_group.take(group);
  return {matrix.values, matrix.values.offset(batch, group, first), 2, count};
}

KERNEL(THREADS, 8, Params) {
  u32 batch = blockIdx.x;
  const u32 own = p.channel_tiles.take(batch) * (THREADS / LANES) + threadIdx.x / LANES,
            channel = min(own, u32(p.channels - 1));
  float y = 0.f, skipped = 0.f, gate = 1.f;
  const int states = own == channel ? p.states : 0;
  griddepcontrol_launch_dependents();  // first, so that the GEMV that follows can prefetch its weights
  if (states > 0)
    p.state.prefetch(batch, channel), p.A.prefetch(channel), p.D.prefetch(channel), p.bias.prefetch(channel);
  griddepcontrol_wait();
#pragma unroll 1
  for (u32 first = threadIdx.x % LANES * QUAD; first < states; first += LANES * QUAD) {
    const int count = min(states - int(first), QUAD);
    Row state(p.state, p.state.offset(batch, channel, first), 2, count),
        A(p.A, p.A.offset(channel, first, 0), 1, count);
    Row B = row_of(p.B, batch, channel, first, count), C = row_of(p.C, batch, channel, first, count);
    state.fetch(), A.fetch(), B.fetch(), C.fetch();

    // An absent operand reads one that is there, so that no load needs a branch.
    const float u = widen(*p.u.at<ELEMENT>(batch, channel)), z = widen(*(p.z ? p.z : p.u).at<ELEMENT>(batch, channel));
    const float skip = (p.D ? p.D : p.A).load(channel), bias = (p.bias ? p.bias : p.A).load(channel);
    float dt = widen(*p.delta.at<ELEMENT>(batch, channel)) + (p.bias ? bias : 0.f);
    dt = p.softplus ? softplus<f32>(dt) : dt;
    skipped = p.D ? skip * u : 0.f, gate = p.z ? silu(z) : 1.f;

    Quad h;
#pragma unroll
    for (int i = 0; i < QUAD; ++i) {
      h[i] = fmaf(expf(dt * finite_rate(A[i])), state[i], dt * u * B[i]);
      y = fmaf(C[i], h[i], y);
    }
    Row(p.new_state, p.new_state.offset(batch, channel, first), 2, count).store(h);
    if (LANES < WARP) break;  // the lanes cover all the states
  }
#pragma unroll
  for (int lanes = 1; lanes < LANES; lanes *= 2) y += __shfl_xor_sync(ALL_LANES, y, lanes);
  if (own == channel && threadIdx.x % LANES == 0)
    *p.y.at<ELEMENT>(batch, channel) = narrow<ELEMENT>((y + skipped) * gate);
}
