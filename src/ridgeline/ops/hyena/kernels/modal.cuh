// A sum of decaying exponentials without the filter ever being built. For each chunk, one Toeplitz product
// gives its response to itself, one product gives what it adds to the state, an fp32 scan carries the state
// over the tile's chunks, and one product reads the state out. Modes come in BLOCKS blocks of 16.
//
// With STATES_ONLY it only carries the state, and with KEEPS it stores the state before each tile. Where neither
// outputs nor those are needed, each chunk of a tile has a state of its own, and the scan waits until the end.
#pragma once
#include "modes.cuh"
#include "work_range.cuh"

struct Filter {
  static constexpr bool HAS_HISTORY = false;
  static constexpr bool DEFERS = STATES_ONLY && !KEEPS;

  struct Scratch : Modes {
    alignas(VECTOR_BYTES) float carry[MODES];  // the state before the tile
  };

  Matrix<DATA_TERMS> toeplitz[WARP_CHANNELS];
  Matrix<STATE_TERMS> gather[WARP_CHANNELS][BLOCKS], read_out[WARP_CHANNELS][BLOCKS];
  float deferred[WARP_CHANNELS][BLOCKS][HELD] = {};

  DEVICE void prepare(int member, const Params& p, const Span& span, i64 channel, Scratch& scratch) {
    scratch.prepare(p, channel);
#pragma unroll 1
    for (int mode = lane_id(); mode < MODES; mode += WARP) {
      const bool continues = mode < p.size && !(DEFERS && p.summarise);
      scratch.carry[mode] = continues ? earlier_segments(p, span, channel, mode, scratch.log_pole[mode]) : 0.f;
      if (!DEFERS && continues && span.first == 0)
        scratch.carry[mode] = p.state_in.load_or(0.f, span.sequence, channel, mode);
    }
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

  DEVICE void reload(const Scratch&) {}

  // u is zero before the sequence and finite after it. The warp must synchronise between two calls.
  DEVICE void apply(int member, const Params& p, const Span& span, i64 channel, Scratch& scratch, Place place,
                    float (&u)[HELD], float (&y)[HELD]) {
    if (place.remaining <= TILE && p.state_out) {
      if (DEFERS) settle(member, scratch, span.tiles - 1);
      write_state(p, span, opaque(channel), scratch, place, u);
    }

    Piece<DATA_TERMS> even, odd;
    even.split(u);
    odd.split(u + PIECE);
#pragma unroll
    for (int i = 0; i < HELD; ++i) y[i] = scratch.skip * u[i];
    if (!STATES_ONLY) multiply_add(y, even, odd, toeplitz[member]);

#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      float states[HELD] = {};
      multiply_add(states, even, odd, gather[member][block]);
      if (DEFERS) defer(deferred[member][block], scratch, block, states);
      else scratch.scan<false>(scratch.carry, block, states);
      if (STATES_ONLY) continue;
      Piece<STATE_TERMS> before_even, before_odd;
      before_even.split(states);
      before_odd.split(states + PIECE);
      multiply_add(y, before_even, before_odd, read_out[member][block]);
    }

    if (!DEFERS && place.start < 0 && p.state_in) add_initial_state(p, span, opaque(channel), scratch, place, y);
  }

  DEVICE void restart(int, Scratch& scratch) {
    __syncwarp();
    for (int mode = lane_id(); mode < MODES; mode += WARP) scratch.carry[mode] = 0.f;
    __syncwarp();
  }

  // Stores the states of `count` channels, before `apply`.
  static DEVICE void keep(const Params& p, const Span& span, int tile, i64 channel, int count, const Scratch* scratch) {
    float* kept = checkpoint(p, span.batch, span.offset + span.time(tile), channel);
#pragma unroll
    for (int base = 0; base < WARP_CHANNELS * MODES; base += WARP) {
      const u32 member = (base + lane_id()) / MODES, mode = (base + lane_id()) % MODES, size = p.size;
      const bool exists = int(member) < count && mode < size && (tile > 0 || span.segment > 0);
      if (exists) kept[member * size + mode] = scratch[member].carry[mode];
    }
  }

  DEVICE void finish(int member, const Params& p, const Span& span, i64 channel, Scratch& scratch) {
    if (DEFERS && p.summarise) write_summary(member, p, span, channel, scratch);
  }

 private:
  static DEVICE void defer(float (&sums)[HELD], const Scratch& scratch, int block, const float (&added)[HELD]) {
    float change[PIECE];
    load_vector<PIECE>(change, scratch.tile_change + block * CHUNK + piece_start());
#pragma unroll
    for (int i = 0; i < HELD; ++i) sums[i] += change[i % PIECE] * sums[i] + added[i];
  }

  // Brings `carry` up to date, `tiles` after the span's start. The scan itself moves it over one tile.
  DEVICE void settle(int member, Scratch& scratch, int tiles) {
    if (tiles == 0) return;
    for (int mode = lane_id(); mode < MODES; mode += WARP)
      scratch.carry[mode] *= expf(scratch.log_pole[mode] * TILE * (tiles - 1));
    __syncwarp();
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) scratch.scan<false>(scratch.carry, block, deferred[member][block]);
    __syncwarp();
  }

  DEVICE void write_summary(int member, const Params& p, const Span& span, i64 channel, Scratch& scratch) {
    settle(member, scratch, span.tiles);
    for (int mode = lane_id(); mode < p.size; mode += WARP) {
      const float initial = span.segment == 0 ? p.state_in.load_or(0.f, span.sequence, channel, mode) : 0.f;
      carries(p, span, channel)[span.segment * p.size + mode] =
          scratch.carry[mode] + initial * expf(scratch.log_pole[mode] * span.time(span.tiles));
    }
  }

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
      state = sum_over_warp(state);
      if (place.start > 0) state += scratch.carry[mode] * expf(log_pole * place.remaining);
      else
        state +=
            p.state_in.load_or(0.f, span.sequence, channel, mode) * expf(log_pole * (place.start + place.remaining));
      if (DEFERS && place.start > 0 && span.segment == 0)
        state += p.state_in.load_or(0.f, span.sequence, channel, mode) * expf(log_pole * span.length);
      if (lane_id() == 0) p.state_out.store(state, span.sequence, channel, mode);
    }
  }
};
