// A modal filter, which is a diagonal state-space model, as a chunked scan: the filter is never built. For each chunk,
// one Toeplitz MMA gives its response to itself, one MMA gives what it adds to the state, an fp32 scan carries the
// state over the tile's chunks, and one MMA reads the state out. Modes come in BLOCKS blocks of 16.
//
// With STATES_ONLY it only carries the state, and with SAVES_CHECKPOINTS it stores the state before each tile. Where
// neither outputs nor those are needed, each chunk of a tile has a state of its own, and the scan waits until the end.
#pragma once
#include "modes.cuh"
#include "work_range.cuh"

struct Filter {
  static constexpr bool HAS_HISTORY = false;
  static constexpr bool DEFERS = STATES_ONLY && !SAVES_CHECKPOINTS;

  struct Scratch : Modes {
    alignas(VECTOR_BYTES) float carry[MODES];  // the state before the tile
  };

  Matrix<DATA_TERMS> toeplitz[WARP_CHANNELS];
  Matrix<STATE_TERMS> gather[WARP_CHANNELS][BLOCKS], read_out[WARP_CHANNELS][BLOCKS];
  float deferred[WARP_CHANNELS][BLOCKS][HELD] = {};

  DEVICE void prepare(int local_channel, const Params& p, const WorkRange& work, i64 channel, Scratch& scratch) {
    scratch.prepare(p, channel);
#pragma unroll 1
    for (int mode = lane_id(); mode < MODES; mode += WARP) {
      const bool continues = mode < p.size && !(DEFERS && p.aggregates_only);
      scratch.carry[mode] = continues ? earlier_segments(p, work, channel, mode, scratch.log_pole[mode]) : 0.f;
      if (!DEFERS && continues && work.first == 0)
        scratch.carry[mode] = p.state_in.load_or(0.f, work.sequence, channel, mode);
    }
    __syncwarp();

    toeplitz[local_channel].fill([&](int in, int out) { return scratch.response[CHUNK + out - in]; });
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      const float* log_pole = scratch.log_pole + block * CHUNK;
      const float* residue = scratch.residue + block * CHUNK;
      gather[local_channel][block].fill([&](int step, int mode) { return expf(log_pole[mode] * (CHUNK - 1 - step)); });
      read_out[local_channel][block].fill(
          [&](int mode, int step) { return residue[mode] * expf(log_pole[mode] * (step + 1)); });
    }
  }

  DEVICE void reload(const Scratch&) {}

  // u is zero before the sequence and finite after it. The warp must synchronise between two calls.
  DEVICE void apply(int local_channel, const Params& p, const WorkRange& work, i64 channel, Scratch& scratch,
                    TileBounds bounds, float (&u)[HELD], float (&y)[HELD]) {
    if (bounds.remaining <= TILE && p.state_out) {
      if (DEFERS) flush_deferred(local_channel, scratch, work.tiles - 1);
      write_state(p, work, optimization_barrier(channel), scratch, bounds, u);
    }

    Fragment<DATA_TERMS> even, odd;
    even.split(u);
    odd.split(u + FRAGMENT);
#pragma unroll
    for (int i = 0; i < HELD; ++i) y[i] = scratch.skip * u[i];
    if (!STATES_ONLY) multiply_add(y, even, odd, toeplitz[local_channel]);

#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      float states[HELD] = {};
      multiply_add(states, even, odd, gather[local_channel][block]);
      if (DEFERS) defer(deferred[local_channel][block], scratch, block, states);
      else scratch.scan<false>(scratch.carry, block, states);
      if (STATES_ONLY) continue;
      Fragment<STATE_TERMS> before_even, before_odd;
      before_even.split(states);
      before_odd.split(states + FRAGMENT);
      multiply_add(y, before_even, before_odd, read_out[local_channel][block]);
    }

    if (!DEFERS && bounds.start < 0 && p.state_in)
      add_initial_state(p, work, optimization_barrier(channel), scratch, bounds, y);
  }

  DEVICE void restart(int, Scratch& scratch) {
    __syncwarp();
    for (int mode = lane_id(); mode < MODES; mode += WARP) scratch.carry[mode] = 0.f;
    __syncwarp();
  }

  // Stores the states of `count` channels, before `apply`.
  static DEVICE void save_checkpoints(const Params& p, const WorkRange& work, int tile, i64 channel, int count,
                                      const Scratch* scratch) {
    float* saved = checkpoint(p, work.batch, work.offset + work.time(tile), channel);
#pragma unroll
    for (int base = 0; base < WARP_CHANNELS * MODES; base += WARP) {
      const u32 local_channel = (base + lane_id()) / MODES, mode = (base + lane_id()) % MODES, size = p.size;
      const bool exists = int(local_channel) < count && mode < size && (tile > 0 || work.segment > 0);
      if (exists) saved[local_channel * size + mode] = scratch[local_channel].carry[mode];
    }
  }

  DEVICE void finish(int local_channel, const Params& p, const WorkRange& work, i64 channel, Scratch& scratch) {
    if (DEFERS && p.aggregates_only) write_aggregate(local_channel, p, work, channel, scratch);
  }

 private:
  static DEVICE void defer(float (&sums)[HELD], const Scratch& scratch, int block, const float (&added)[HELD]) {
    float change[FRAGMENT];
    load_vector<FRAGMENT>(change, scratch.tile_change + block * CHUNK + fragment_start());
#pragma unroll
    for (int i = 0; i < HELD; ++i) sums[i] += change[i % FRAGMENT] * sums[i] + added[i];
  }

  // Brings `carry` up to date, `tiles` after the work range's start. The scan itself moves it over one tile.
  DEVICE void flush_deferred(int local_channel, Scratch& scratch, int tiles) {
    if (tiles == 0) return;
    for (int mode = lane_id(); mode < MODES; mode += WARP)
      scratch.carry[mode] *= expf(scratch.log_pole[mode] * TILE * (tiles - 1));
    __syncwarp();
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block)
      scratch.scan<false>(scratch.carry, block, deferred[local_channel][block]);
    __syncwarp();
  }

  DEVICE void write_aggregate(int local_channel, const Params& p, const WorkRange& work, i64 channel,
                              Scratch& scratch) {
    flush_deferred(local_channel, scratch, work.tiles);
    for (int mode = lane_id(); mode < p.size; mode += WARP) {
      const float initial = work.segment == 0 ? p.state_in.load_or(0.f, work.sequence, channel, mode) : 0.f;
      carries(p, work, channel)[work.segment * p.size + mode] =
          scratch.carry[mode] + initial * expf(scratch.log_pole[mode] * work.time(work.tiles));
    }
  }

  static DEVICE float* carries(const Params& p, const WorkRange& work, i64 channel) {
    return p.carries.at<f32>(work.sequence, channel);
  }

  static DEVICE float earlier_segments(const Params& p, const WorkRange& work, i64 channel, int mode, float log_pole) {
    const float log_decay = log_pole * TILE * work.segment_tiles;
    float state = 0.f;
#pragma unroll 4
    for (int segment = 0; segment < work.segment; ++segment)
      state += carries(p, work, channel)[segment * p.size + mode] * expf(log_decay * (work.segment - 1 - segment));
    return state;
  }

  // The sequence may start inside the tile, and stepping its state back to the tile's start could overflow.
  static DEVICE void add_initial_state(const Params& p, const WorkRange& work, i64 channel, Scratch& scratch,
                                       TileBounds bounds, float (&y)[HELD]) {
    const int elapsed = optimization_barrier(bounds.start + held_step(0) + 1);
    __syncwarp();
#pragma unroll 1
    for (int mode = 0; mode < p.size; ++mode) {
      const float state = p.state_in.load(work.sequence, channel, mode), log_pole = scratch.log_pole[mode];
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        y[i] += scratch.residue[mode] * state * expf(log_pole * (elapsed + held_offset(i)));
      if (lane_id() == 0) scratch.carry[mode] += state * expf(log_pole * (bounds.start + TILE));
    }
  }

  static DEVICE void write_state(const Params& p, const WorkRange& work, i64 channel, Scratch& scratch,
                                 TileBounds bounds, const float (&u)[HELD]) {
    const int first_age = optimization_barrier(bounds.remaining - 1 - held_step(0));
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
      if (bounds.start > 0) state += scratch.carry[mode] * expf(log_pole * bounds.remaining);
      else
        state +=
            p.state_in.load_or(0.f, work.sequence, channel, mode) * expf(log_pole * (bounds.start + bounds.remaining));
      if (DEFERS && bounds.start > 0 && work.segment == 0)
        state += p.state_in.load_or(0.f, work.sequence, channel, mode) * expf(log_pole * work.length);
      if (lane_id() == 0) p.state_out.store(state, work.sequence, channel, mode);
    }
  }
};
