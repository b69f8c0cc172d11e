// What the scan's kernels share: tables of states, the scan over lanes, and the staging of B and C.
#pragma once
#include "activations.cuh"
#include "rates.cuh"
#include "scan_work.cuh"

constexpr int QUAD = 4;  // floats in a vector

// One value for each state of each of the channel tile's channels.
struct Table {
  float values[MAX_STATES][CHANNELS];
  DEVICE float& operator[](int state) { return values[state][own_row()]; }

  // A warp takes its own channels.
  template <class Visit>
  static DEVICE void for_each(Visit visit) {
    const int first_row = threadIdx.x / WARP * WARP_CHANNELS;
#pragma unroll 2
    for (u32 done = 0; done < MAX_STATES * WARP_CHANNELS; done += WARP) {
      const u32 i = done + lane_id();
      if (MAX_STATES >= LANES_PER_CHANNEL || i < MAX_STATES * WARP_CHANNELS)
        visit(first_row + int(i / MAX_STATES), int(i % MAX_STATES));
    }
  }

  // Sets value(channel, state) where there is such a channel and state, and zero elsewhere.
  template <class Value>
  DEVICE void fill(const Params& p, const WorkRange& work, Value value) {
    for_each([&](int row, int state) {
      // Clamping, unlike a branch, lets all the loads be in flight at once.
      const float found = value(work.channel + min(row, work.rows - 1), min(state, int(p.states) - 1));
      values[state][row] = row < work.rows && state < int(p.states) ? found : 0.f;
    });
  }

  DEVICE void clear() {
    for_each([&](int row, int state) { values[state][row] = 0.f; });
  }

  DEVICE void store(const Params& p, const WorkRange& work, const Array& target, i64 index, bool adds = false) {
    for_each([&](int row, int state) {
      if (row >= work.rows || state >= int(p.states)) return;
      const i64 channel = work.channel + row;
      target.store(values[state][row] + (adds ? target.load(index, channel, state) : 0.f), index, channel, state);
    });
  }
};

// A in units of ln 2.
DEVICE void load_rates(const Params& p, const WorkRange& work, Table& rates) {
  rates.fill(p, work, [&](i64 channel, int state) { return LOG2_E * finite_rate(p.A.load(channel, state)); });
}

// Loads the value that enters the block's segment when time runs in `direction`, 1 or -1.
DEVICE void load_carried(const Params& p, const WorkRange& work, Table& carried, int direction) {
  const int first_segment = direction > 0 ? 0 : p.segments - 1;
  if (!p.incoming && work.segment == first_segment) return carried.clear();
  carried.fill(p, work, [&](i64 channel, int state) {
    const float rate = LOG2_E * finite_rate(p.A.load(channel, state));
    float value = p.incoming.load_or(0.f, work.sequence, channel, state);
#pragma unroll 2
    for (int segment = first_segment; segment != work.segment; segment += direction) {
      const float* aggregate = p.aggregates.at<float>(work.sequence * p.segments + segment, channel);
      value = fmaf(fast_exp2(rate * aggregate[p.states]), value, aggregate[state]);
    }
    return value;
  });
}

// D or the bias, or zero if there is none. A stands in for an absent one, so that the load needs no branch.
DEVICE float own_value(const Params& p, const Array& per_channel, const WorkRange& work) {
  const float value = (per_channel ? per_channel : p.A).load(work.channel + min(own_row(), work.rows - 1));
  return per_channel ? value : 0.f;
}

// Turns delta into the step sizes, which are zero outside the sequence so that the state passes through.
DEVICE void to_steps(Run& dt, const Params& p, const TileView& view, float bias) {
#pragma unroll
  for (int i = 0; i < STEPS; ++i) dt[i] += bias;
  if (p.softplus) {
#pragma unroll
    for (int i = 0; i < STEPS; ++i) dt[i] = softplus<Element>(dt[i]);
  }
  if (!view.is_plain) view.bounds().zero_outside(dt, own_row(), own_time_lane());
}

DEVICE float sum(const Run& values) {
  float total = values[0];
#pragma unroll
  for (int i = 1; i < STEPS; ++i) total += values[i];
  return total;
}

DEVICE float sum_over_lanes(float value) {
#pragma unroll
  for (int lanes = WARP_CHANNELS; lanes < WARP; lanes *= 2) value += __shfl_xor_sync(ALL_LANES, value, lanes);
  return value;
}

// The compiler, short of registers, would work a value out again for every state. It cannot repeat a shuffle.
DEVICE float pinned(float value) { return __shfl_sync(ALL_LANES, value, lane_id()); }

// Each lane maps x to decay * x + value. Returns the composition of its channel's lanes up to this one, applied to
// zero.
template <int DIRECTION, int DISTANCE = 1>
DEVICE float scan_lanes(float decay, float value) {
  if constexpr (DISTANCE == LANES_PER_CHANNEL) {
    return value;
  } else {
    constexpr int LANES = DIRECTION * DISTANCE * WARP_CHANNELS;
    float other;
    const bool exists = shift_lanes<LANES>(other, value);
    value = exists ? fmaf(decay, other, value) : value;
    // A lane with no such neighbour is finished, and so are those that read it, so its decay no longer matters.
    if (2 * DISTANCE < LANES_PER_CHANNEL) shift_lanes<LANES>(other, decay);
    return scan_lanes<DIRECTION, 2 * DISTANCE>(decay * other, value);
  }
}

// Returns the value of the channel's lane that comes before this one in DIRECTION, or `otherwise` in the first.
template <int DIRECTION>
DEVICE float from_previous_lane(float value, float otherwise) {
  return shift_lanes<DIRECTION * WARP_CHANNELS>(value, value) ? value : otherwise;
}

// B or C for a chunk and a group of states: fetched as it is, then widened once for all the channel tile's channels.
template <Stream STREAM, class T, MatrixLayout LAYOUT>
struct Matrix {
  Tile<T, GROUP, LAYOUT == STATE_CONTIGUOUS> tile;
  Vector<float, QUAD> wide[GROUP][STEPS / QUAD][LANES_PER_CHANNEL];

  DEVICE void start(const Params&, const WorkRange&) {}

  template <class At>
  DEVICE void fetch(const At& at, int chunk, int first_state) {
    tile.fetch(at(STREAM, chunk, first_state));
  }

  template <class At>
  DEVICE void prepare(const At& at, int chunk, int first_state) {
    // B and C start from opposite ends of a large block.
    const u32 thread = STREAM == C && THREADS > GROUP * LANES_PER_CHANNEL ? THREADS - 1 - threadIdx.x : threadIdx.x;
#pragma unroll
    for (int done = 0; done < GROUP * LANES_PER_CHANNEL; done += THREADS) {
      // A warp takes at most eight runs of time, which is as many as a state-contiguous tile has banks for.
      constexpr u32 NEAR = LANES_PER_CHANNEL < 8 ? LANES_PER_CHANNEL : 8;
      const u32 i = done + thread, row = i / NEAR % GROUP, time_lane = i % NEAR + i / (NEAR * GROUP) * NEAR;
      if (done + THREADS > GROUP * LANES_PER_CHANNEL && i >= GROUP * LANES_PER_CHANNEL) return;
      Run values;
      tile.read(values, at(STREAM, chunk, first_state), row, time_lane);
#pragma unroll
      for (int k = 0; k < STEPS / QUAD; ++k) wide[row][k][time_lane] = to_vector<float, QUAD>(values + k * QUAD);
    }
  }

  DEVICE void read(Run& values, int first_state, int state_in_group) {
#pragma unroll
    for (int k = 0; k < STEPS / QUAD; ++k)
      load_vector<QUAD>(values + k * QUAD, reinterpret_cast<float*>(&wide[state_in_group][k][own_time_lane()]));
  }
};

template <Stream STREAM, class T>
struct Matrix<STREAM, T, CONSTANT> {
  Table table;

  DEVICE void start(const Params& p, const WorkRange& work) {
    table.fill(p, work, [&](i64 channel, int state) { return p.streams[STREAM].load(channel, state); });
  }

  template <class At>
  DEVICE void fetch(const At&, int, int) {}
  template <class At>
  DEVICE void prepare(const At&, int, int) {}

  DEVICE void read(Run& values, int first_state, int state_in_group) {
#pragma unroll
    for (int i = 0; i < STEPS; ++i) values[i] = table[first_state + state_in_group];
  }
};

using MatrixB = Matrix<B, B_ELEMENT, B_LAYOUT>;
using MatrixC = Matrix<C, C_ELEMENT, C_LAYOUT>;

struct Matrices {
  MatrixB b;
  MatrixC c;

  DEVICE void start(const Params& p, const WorkRange& work) { b.start(p, work), c.start(p, work); }

  template <class At>
  DEVICE void fetch(const At& at, int chunk, int first_state) {
    b.fetch(at, chunk, first_state), c.fetch(at, chunk, first_state);
  }

  template <class At>
  DEVICE void prepare(const At& at, int chunk, int first_state) {
    b.prepare(at, chunk, first_state), c.prepare(at, chunk, first_state);
  }
};

template <bool CHANNEL_LAST>
using Activations = Tile<Element, CHANNELS, CHANNEL_LAST>;

DEVICE void await_tiles() {
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();
}

// Calls `scan(first, count)` on each group of states once its B and C are ready. `release` is called as soon as
// every thread has done with the activations' tiles. `next_chunk` is -1 after the last.
template <class At, class Staged, class Release, class Scan>
DEVICE void for_each_group(const At& at, Staged& matrices, int chunk, int next_chunk, Release release, Scan scan) {
  const Params& p = at.p;
  for (int first = 0;; first += GROUP) {
    const bool is_last = MAX_STATES == GROUP || first + GROUP >= int(p.states);
    matrices.prepare(at, chunk, first);
    __syncthreads();
    if (first == 0) release();
    if (!is_last || next_chunk >= 0) matrices.fetch(at, is_last ? next_chunk : chunk, is_last ? 0 : first + GROUP);
    scan(first, is_last ? int(p.states) - first : GROUP);
    if (is_last) return;
    await_tiles();
  }
}
