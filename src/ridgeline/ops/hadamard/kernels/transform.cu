// Fast Walsh-Hadamard transform: y = scale * kron(core, H) x, where the core has ORDER rows (1, 12, 20 or 28) and H has
// 2^POWER.
//
// H is one butterfly for each bit of a value's index, in any order. A CTA takes a tile of whole transforms through up
// to three phases. In each, a thread holds up to 128 values in fp32 and mixes the bits in which their indices differ.
// The first phase also mixes the lanes that share a cache line, so it covers up to ten bits, and most sizes need one
// trip through shared memory or none. A power of two is applied first and the rest of the scale last, so that nothing
// overflows early and nothing is rounded for it.
//
// Parameters: INPUT, OUTPUT, ORDER, POWER, CORE_ROWS (a set bit is -1), TILE, THREADS, BLOCKS_PER_SM, PREFETCH; for
// each phase HELD_BITS (of the index in the tile) and MIXED_BITS (of the index in the thread); MIXED_LANES, CORE_PHASE,
// ROW_PADDING; GAPS (between the input's rows); SIGN_BYTES, SIGNS_LAST.
#include "butterflies.cuh"
#include "core.cuh"
#include "rows.cuh"
#include "packets.cuh"

// Where an SM holds few blocks, they read a later tile while they finish their own: into L2 for the block
// that follows, or into registers, to go on with it themselves.
enum Prefetch { NOTHING, REGISTERS, CACHE };

struct Params {
  Rows x, y, signs;
  i64 x_start, y_start, count, wave;  // a wave is the blocks that the GPU holds at once
  float first_scale, last_scale;
};

using Signs = Share<const SignOf<SIGN_BYTES>, false>;
using First = Phase<0>;
using Last = Phase<LAST_PHASE>;
constexpr int LOADED = First::VECTOR<INPUT>, STORED = Last::VECTOR<OUTPUT>;
// Blocks share a tile that has a single phase. In any other, a thread may have several groups.
constexpr int TURNS = (First::GROUPS + THREADS - 1) / THREADS, PARTS = LAST_PHASE ? 1 : TURNS, ROUNDS = TURNS / PARTS;
static_assert(TURNS == 1 || (First::GROUPS % THREADS == 0 && (THREADS & (THREADS - 1)) == 0));
using Inputs = Packet<INPUT, LOADED>[ROUNDS][First::VALUES / LOADED];

// What a block works on at a time.
struct WorkRange {
  i64 first;
  u32 group;
  int count;  // of the tile's values that exist
  Signs signs;

  DEVICE WorkRange(const Params& p, i64 number)
      : first(number / PARTS * TILE),
        group(number % PARTS * THREADS + threadIdx.x),
        count(min(p.count - first, i64(TILE))),
        signs(p.signs, (SIGNS_LAST ? p.y_start : p.x_start) + first) {}

  DEVICE bool has(u32 start, u32 offset) const { return TILE == SIZE || int(offset) < count - int(start); }
  DEVICE bool is_in_first_phase() const { return First::GROUPS >= THREADS || group < First::GROUPS; }
};

template <class P, u32 DONE = 0>
DEVICE void mix(float (&values)[P::VALUES]) {
  mix_registers<P::MIXES & ~DONE>(values);
  if constexpr (P::HAS_CORE) {
#pragma unroll
    for (int i = 0; i < P::WIDTH; ++i) apply_core<P::WIDTH>(values + i);
  }
}

// Calls `visit(packet, offset)`, with its offset from the start of the thread's first group.
template <class Visit>
DEVICE void each_input(Inputs& inputs, Visit visit) {
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
#pragma unroll
    for (int i = 0; i < First::VALUES; i += LOADED)
      visit(inputs[round][i / LOADED], First::start(round * THREADS) + First::offset(i));
  }
}

DEVICE void read(const Params& p, const WorkRange& work, Inputs& inputs) {
  const Share<const INPUT, !GAPS> x(p.x, p.x_start + work.first);
  const u32 start = First::start(work.group);
  each_input(inputs, [&](auto& packet, u32 offset) {
    packet = {};
    if (work.has(start, offset)) packet.load(x.at(start, offset));
  });
}

DEVICE void write_results(const Params& p, const WorkRange& work, u32 start, const float* values) {
  constexpr bool FLIPS = SIGN_BYTES && SIGNS_LAST;
  const Share<OUTPUT, true> y(p.y, p.y_start + work.first);
  Packet<OUTPUT, STORED> packets[Last::VALUES / STORED];
  if constexpr (FLIPS) {  // before any store, which each load of signs would have to wait for
    const Signs& signs = work.signs;
#pragma unroll
    for (int i = 0; i < Last::VALUES; i += STORED) {
      packets[i / STORED].set(values + i, p.last_scale);
      // A core's group lies within one transform, and so within one row.
      packets[i / STORED].flip(Last::HAS_CORE ? signs.at(start, 0) + Last::offset(i)
                                              : signs.at(start, Last::offset(i)));
    }
  }
#pragma unroll
  for (int i = 0; i < Last::VALUES; i += STORED) {
    if constexpr (!FLIPS) packets[i / STORED].set(values + i, p.last_scale);
    if (work.has(start, Last::offset(i))) packets[i / STORED].store(y.at(start, Last::offset(i)));
  }
}

// The group begins at `start + further`. The compiler knows the second, which is 0 in the last phase.
template <class P>
DEVICE void write(const Params& p, const WorkRange& work, u32 start, u32 further, const float* values) {
  if constexpr (SAME<P, Last>) {
    write_results(p, work, start, values);
  } else {
    constexpr int STEP = P::template VECTOR<f32>;
#pragma unroll
    for (int i = 0; i < P::VALUES; i += STEP)
      store_vector<STEP>(P::in_shared(start, further + P::offset(i)), values + i);
  }
}

DEVICE void first_phase(const Params& p, const WorkRange& work, Inputs& inputs) {
  using Mixer = QuadMixer<INPUT>;
  constexpr bool BY_MMA = LOADED == 8 && (MIXED_LANES & Mixer::LANE_BITS) == Mixer::LANE_BITS;
  const u32 start = First::start(work.group);
  if constexpr (SIGN_BYTES && !SIGNS_LAST)
    each_input(inputs, [&](auto& packet, u32 offset) { packet.flip(work.signs.at(start, offset)); });
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const u32 further = First::start(round * THREADS);
    float values[First::VALUES];
#pragma unroll
    for (int i = 0; i < First::VALUES; i += LOADED) {
      auto& packet = inputs[round][i / LOADED];
      if constexpr (BY_MMA) {
        Mixer(p.first_scale)(values + i, packet.bits.word);
      } else {
#pragma unroll
        for (int j = 0; j < LOADED; ++j) values[i + j] = packet[j] * p.first_scale;
      }
    }
    mix_lanes<MIXED_LANES & ~(BY_MMA ? Mixer::LANE_BITS : 0)>(values);
    mix<First, BY_MMA ? Mixer::REGISTER_BITS : 0>(values);
    write<First>(p, work, start, further, values);
  }
}

DEVICE void prefetch(const Params& p, const WorkRange& work) {
  constexpr int CACHE_LINE = 128 / sizeof(INPUT);
  const Share<const INPUT, !GAPS> x(p.x, p.x_start + work.first);
#pragma unroll
  for (int offset = 0; offset < TILE; offset += THREADS * CACHE_LINE)
    if (offset + int(threadIdx.x * CACHE_LINE) < work.count) prefetch_l2(x.at(threadIdx.x * CACHE_LINE, offset));
}

template <int NUMBER>
DEVICE void later_phases(const Params& p, const WorkRange& work) {
  if constexpr (NUMBER <= LAST_PHASE) {
    using P = Phase<NUMBER>;
    constexpr int STEP = P::template VECTOR<f32>;
    __syncthreads();
#pragma unroll 1
    for (u32 group = threadIdx.x; P::GROUPS == THREADS || group < P::GROUPS; group += THREADS) {
      const u32 start = P::start(group);
      float values[P::VALUES];
#pragma unroll
      for (int i = 0; i < P::VALUES; i += STEP) load_vector<STEP>(values + i, P::in_shared(start, P::offset(i)));
      mix<P>(values);
      write<P>(p, work, start, 0, values);
      if constexpr (P::GROUPS <= THREADS) break;
    }
    later_phases<NUMBER + 1>(p, work);
  }
}

KERNEL(THREADS, BLOCKS_PER_SM, Params) {
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  Inputs inputs;
  WorkRange work(p, blockIdx.x);
  if (work.is_in_first_phase()) read(p, work, inputs);
  for (i64 number = blockIdx.x;;) {
    const WorkRange next(p, number += p.wave);
    const bool goes_on = PREFETCH == REGISTERS && next.count > 0;
    if (work.is_in_first_phase()) {
      first_phase(p, work, inputs);
      if (goes_on) read(p, next, inputs);
    }
    if constexpr (PREFETCH == CACHE) prefetch(p, next);
    later_phases<1>(p, work);
    if (!goes_on) break;
    work = next;
    __syncthreads();
  }
}
