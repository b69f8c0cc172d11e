// A sum of decaying exponentials without the filter ever being built. For each chunk, one Toeplitz product
// gives its response to itself, one product gives what it adds to the state, an fp32 scan carries the state
// over the tile's chunks, and one product reads the state out. Modes come in BLOCKS blocks of 16.
//
// Residues of opposite sign can cancel, so all that touches the state has at least 16 bits. From tile to
// tile the state moves by expm1: a pole next to 1, rounded to fp32, would drift over a million steps.
#pragma once
#include "span.cuh"

struct Filter {
  static constexpr bool HAS_HISTORY = false;
  static constexpr int MODES = BLOCKS * CHUNK;
  static constexpr int STATE_TERMS = DATA_TERMS < 2 ? 2 : DATA_TERMS;

  struct alignas(VECTOR_BYTES) Scratch {
    float log_pole[MODES], residue[MODES];
    float chunk_decay[MODES];        // pole^CHUNK
    float quad_decay[QUADS][MODES];  // pole^(steps in the tile before the quad)
    float tile_change[MODES];        // pole^TILE - 1
    float carry[MODES];              // the state before the tile
    float response[2 * CHUNK];       // the filter, from lag -CHUNK
    float skip;
  };

  Matrix<DATA_TERMS> toeplitz[WARP_CHANNELS];
  Matrix<STATE_TERMS> gather[WARP_CHANNELS][BLOCKS], read_out[WARP_CHANNELS][BLOCKS];

  DEVICE void prepare(int member, const Params& p, const Span& span, i64 channel, Scratch& scratch) {
    const i64 group = u32(channel) / u32(p.group_size);
    if (lane_id() == 0) scratch.skip = p.skip.load_or(0.f, channel);
#pragma unroll 1
    for (int mode = lane_id(); mode < MODES; mode += WARP) {
      const bool exists = mode < p.size;
      const float log_pole = exists ? p.log_poles.load(group, mode) : -1.f;
      scratch.log_pole[mode] = log_pole;
      scratch.residue[mode] = exists ? p.weights.load(group, mode) : 0.f;
      scratch.chunk_decay[mode] = expf(log_pole * CHUNK);
      scratch.tile_change[mode] = expm1f(log_pole * TILE);
      scratch.carry[mode] = exists && !p.summarise ? earlier_segments(p, span, channel, mode, log_pole) : 0.f;
    }
    __syncwarp();

    float response = 0.f;  // each half of the warp sums half of the modes
#pragma unroll 4
    for (int mode = lane_id() / CHUNK; mode < MODES; mode += 2)
      response += scratch.residue[mode] * expf(scratch.log_pole[mode] * (lane_id() % CHUNK));
    response += __shfl_xor_sync(ALL_LANES, response, CHUNK);
    scratch.response[lane_id()] = lane_id() < CHUNK ? 0.f : response;
#pragma unroll 4
    for (int mode = lane_id() % QUAD; mode < MODES; mode += QUAD)
      scratch.quad_decay[quad_id()][mode] = expf(scratch.log_pole[mode] * (2 * CHUNK * quad_id()));
    __syncwarp();

    toeplitz[member].fill([&](int in, int out) { return scratch.response[CHUNK + out - in]; });
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      const float* log_pole = scratch.log_pole + block * CHUNK;
      const float* residue = scratch.residue + block * CHUNK;
      gather[member][block].fill([&](int step, int mode) { return expf(log_pole[mode] * (CHUNK - 1 - step)); });
      read_out[member][block].fill(
          [&](int mode, int step) { return residue[mode] * expf(log_pole[mode] * (step + 1)); });
    }
  }

  // u is zero before the sequence and finite after it. The warp must synchronise between two calls.
  DEVICE void apply(int member, const Params& p, const Span& span, i64 channel, Scratch& scratch, Place place,
                    float (&u)[HELD], float (&y)[HELD]) {
    if (place.remaining <= TILE && p.state_out) write_state(p, span, opaque(channel), scratch, place, u);

    Piece<DATA_TERMS> even, odd;
    even.split(u);
    odd.split(u + PIECE);
#pragma unroll
    for (int i = 0; i < HELD; ++i) y[i] = scratch.skip * u[i];
    multiply_add(y, even, odd, toeplitz[member]);

#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      float states[HELD] = {};
      multiply_add(states, even, odd, gather[member][block]);
      scan(scratch, block * CHUNK + piece_start(), states);
      Piece<STATE_TERMS> before_even, before_odd;
      before_even.split(states);
      before_odd.split(states + PIECE);
      multiply_add(y, before_even, before_odd, read_out[member][block]);
    }

    if (place.start <= 0 && p.state_in) add_initial_state(p, span, opaque(channel), scratch, place, y);
  }

  DEVICE void finish(const Params& p, const Span& span, i64 channel, Scratch& scratch) {
    if (!p.summarise) return;
    __syncwarp();
    for (int mode = lane_id(); mode < p.size; mode += WARP)
      carries(p, span, channel)[span.segment * p.size + mode] = scratch.carry[mode];
  }

 private:
  static DEVICE float* carries(const Params& p, const Span& span, i64 channel) {
    return p.carries.at<f32>(span.sequence, channel);
  }

  static DEVICE float earlier_segments(const Params& p, const Span& span, i64 channel, int mode, float log_pole) {
    const float log_decay = log_pole * TILE * span.segment_tiles;
    float state = 0.f;
#pragma unroll 4
    for (int segment = 0; segment < span.segment; ++segment)
      state += carries(p, span, channel)[segment * p.size + mode] * expf(log_decay * (span.segment - 1 - segment));
    return state;
  }

  static DEVICE float from_quads_back(int quads, float value) {
    const float moved = __shfl_up_sync(ALL_LANES, value, quads * QUAD);
    return quad_id() >= quads ? moved : 0.f;
  }

  // Turns what each chunk adds to four modes into the state before each chunk, and advances the carry.
  static DEVICE void scan(Scratch& scratch, int mode, float (&states)[HELD]) {
    float chunk_decay[PIECE], quad_decay[PIECE], tile_change[PIECE], carry[PIECE];
    load_vector<PIECE>(chunk_decay, scratch.chunk_decay + mode);
    load_vector<PIECE>(quad_decay, scratch.quad_decay[quad_id()] + mode);
    load_vector<PIECE>(tile_change, scratch.tile_change + mode);
    load_vector<PIECE>(carry, scratch.carry + mode);
#pragma unroll
    for (int i = 0; i < PIECE; ++i) {
      const float decay = chunk_decay[i] * chunk_decay[i];
      const float even = states[i], own = even * chunk_decay[i] + states[PIECE + i];
      // `before` covers 1, 3, then 7 earlier quads; `own + decay * before` includes this one.
      float before = from_quads_back(1, own);
      before += decay * from_quads_back(2, own + decay * before);
      before += decay * decay * decay * from_quads_back(4, own + decay * before);
      states[i] = before + quad_decay[i] * carry[i];
      states[PIECE + i] = states[i] * chunk_decay[i] + even;
      carry[i] += tile_change[i] * carry[i] + (own + decay * before);
    }
    __syncwarp();
    if (quad_id() == QUADS - 1) store_vector<PIECE>(scratch.carry + mode, carry);
  }

  // The sequence may start inside the tile, and stepping its state back to the tile's start could overflow.
  static DEVICE void add_initial_state(const Params& p, const Span& span, i64 channel, Scratch& scratch, Place place,
                                       float (&y)[HELD]) {
    const int elapsed = opaque(place.start + held_step(0) + 1);
    __syncwarp();
#pragma unroll 1
    for (int mode = 0; mode < p.size; ++mode) {
      const float state = p.state_in.load(span.sequence, channel, mode), log_pole = scratch.log_pole[mode];
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        y[i] += scratch.residue[mode] * state * expf(log_pole * (elapsed + held_offset(i)));
      if (lane_id() == 0) scratch.carry[mode] += state * expf(log_pole * (place.start + TILE));
    }
  }

  static DEVICE void write_state(const Params& p, const Span& span, i64 channel, Scratch& scratch, Place place,
                                 const float (&u)[HELD]) {
    const int first_age = opaque(place.remaining - 1 - held_step(0));
#pragma unroll 1
    for (int mode = 0; mode < p.size; ++mode) {
      const float log_pole = scratch.log_pole[mode];
      float state = 0.f;
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const int age = first_age - held_offset(i);
        if (age >= 0) state += u[i] * expf(log_pole * age);
      }
#pragma unroll
      for (int lanes = 1; lanes < WARP; lanes *= 2) state += __shfl_xor_sync(ALL_LANES, state, lanes);
      if (place.start > 0) state += scratch.carry[mode] * expf(log_pole * place.remaining);
      else
        state +=
            p.state_in.load_or(0.f, span.sequence, channel, mode) * expf(log_pole * (place.start + place.remaining));
      if (lane_id() == 0) p.state_out.store(state, span.sequence, channel, mode);
    }
  }
};
