// What the SSD kernels share: chunks of 64 steps, and their tables.
//
// A chunk never spans two sequences. Each has a slot in the tables that prepare.cu writes, and a packed sequence's
// slots follow from its start and its index alone, so some stay unused.
//
// Parameters: those of boxes.cuh.
#pragma once
#include "activations.cuh"
#include "boxes.cuh"
#include "sequences.cuh"

// A step's decay counts as at least this, so that differences of sums of them stay finite and accurate.
constexpr float LEAST_LOG = -60.f;

struct Chunk {
  i64 batch, start;
  int rows;  // none in an unused slot
};

struct Chunks {
  Sequences sequences;

  DEVICE int row_in_batch(i64 batch, i64 time) const { return batch * sequences.length + time; }

  DEVICE i64 first_slot(const Sequence& own) const {
    return sequences.cu_seqlens ? own.start / CHUNK + own.index : own.index * ceil_div(sequences.length, CHUNK);
  }

  DEVICE Chunk operator[](i64 slot) const {
    i64 low = sequences.cu_seqlens ? 0 : u32(slot) / u32(ceil_div(sequences.length, CHUNK));
    for (i64 high = sequences.cu_seqlens ? sequences.count : 0; high - low > 1;) {
      const i64 middle = (low + high) / 2;
      (first_slot(sequences[middle]) <= slot ? low : high) = middle;
    }
    const Sequence own = sequences[low];
    const i64 start = own.start + max(slot - first_slot(own), i64(0)) * CHUNK;
    return {own.batch, start, int(clamp(own.end - start, 0, CHUNK))};
  }
};

// A head's chunk. Steps past its end have a `dt` of 0.
struct alignas(16) Steps {
  float logs[CHUNK];  // to base 2, of the decay from the chunk's start through this step
  float dt[CHUNK];
  float entering[CHUNK];  // that decay, by which the entering state reaches this step
  float leaving[CHUNK];   // dt times the decay after this step, by which its input reaches the leaving state
  u32 pairs[2][4][8];     // those two as INPUT, by the lanes of a quad whose A operands they multiply
};

// What turns the `dt` that is given into the step size.
struct StepSizes {
  Array dt, bias;  // (batch, step, head) and (head)
  i64 softplus;
  double low, high;

  struct Found {
    float size, slope;
  };

  DEVICE Found at(i64 batch, i64 time, int head) const {
    return of(dt.load(batch, time, head) + bias.load_or(0, head));
  }

  DEVICE Found of(float given) const {
    const float size = softplus && given == given ? ::softplus<f32>(given) : given;
    if (size < float(low) || size > float(high)) return {size < float(low) ? float(low) : float(high), 0.f};
    return {size, softplus ? sigmoid(given) : 1.f};
  }
};

// The sum over this lane and those below it, or with DOWNWARDS those above.
template <bool DOWNWARDS>
DEVICE float scan_lanes(float value) {
#pragma unroll
  for (int lanes = 1; lanes < WARP; lanes *= 2) {
    const float other = DOWNWARDS ? __shfl_down_sync(ALL_LANES, value, lanes) : __shfl_up_sync(ALL_LANES, value, lanes);
    if (DOWNWARDS ? lane_id() + lanes < WARP : lane_id() >= lanes) value += other;
  }
  return value;
}

template <int LANES = WARP>
DEVICE float sum_lanes(float value) {
#pragma unroll
  for (int lanes = 1; lanes < LANES; lanes *= 2) value += __shfl_xor_sync(ALL_LANES, value, lanes);
  return value;
}

// What gradients.cu finds for each step of a head's chunk, and finish.cu turns into the gradients of dt, A and D.
struct StepSums {
  float received[CHUNK];  // dy . y, of what came from earlier steps and the entering state
  float sent[CHUNK];      // the same terms by the step that they came from, within the chunk
  float kept[CHUNK];      // what the step's input adds to the leaving state, times that state's gradient
  float ddt[CHUNK];       // through the input's factor alone
  float skip[CHUNK];      // dy . x
  float passed[8];        // each warp's part of the entering state times the leaving one's gradient
};
