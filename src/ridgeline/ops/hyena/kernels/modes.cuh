// One channel's modes in shared memory, and the scan that carries their states over a tile's chunks.
//
// Residues of opposite sign can cancel, so all that touches the state has at least 16 bits. From tile to
// tile the state moves by expm1: a pole next to 1, rounded to fp32, would drift over a million steps.
#pragma once
#include "rates.cuh"
#include "tile.cuh"

constexpr int MODES = BLOCKS * CHUNK;
constexpr int STATE_TERMS = DATA_TERMS < 2 ? 2 : DATA_TERMS;

struct alignas(VECTOR_BYTES) Modes {
  float log_pole[MODES], residue[MODES];
  float chunk_decay[MODES];        // pole^CHUNK
  float quad_decay[QUADS][MODES];  // pole^(steps in the tile before the quad)
  float tile_change[MODES];        // pole^TILE - 1
  float response[2 * CHUNK];       // the filter, from lag -CHUNK
  float skip;

  // The warp must synchronise after it.
  DEVICE void prepare(const Params& p, i64 channel) {
    const i64 group = u32(channel) / u32(p.group_size);
    if (lane_id() == 0) skip = p.skip.load_or(0.f, channel);
#pragma unroll 1
    for (int mode = lane_id(); mode < MODES; mode += WARP) {
      const bool exists = mode < p.size;
      const float rate = exists ? finite_rate(p.log_poles.load(group, mode)) : -1.f;
      log_pole[mode] = rate;
      residue[mode] = exists ? p.weights.load(group, mode) : 0.f;
      chunk_decay[mode] = expf(rate * CHUNK);
      tile_change[mode] = expm1f(rate * TILE);
    }
    __syncwarp();

    float sum = 0.f;  // each half of the warp sums half of the modes
#pragma unroll 4
    for (int mode = lane_id() / CHUNK; mode < MODES; mode += 2)
      sum += residue[mode] * expf(log_pole[mode] * (lane_id() % CHUNK));
    sum += __shfl_xor_sync(ALL_LANES, sum, CHUNK);
    response[lane_id()] = lane_id() < CHUNK ? 0.f : sum;
#pragma unroll 4
    for (int mode = lane_id() % QUAD; mode < MODES; mode += QUAD)
      quad_decay[quad_id()][mode] = expf(log_pole[mode] * (2 * CHUNK * quad_id()));
  }

  // Turns what each chunk adds to the lane's four modes of a block into the state that enters each chunk. `carries`
  // holds the state that enters the tile, and if it ADVANCES, afterwards the state that leaves it.
  template <bool REVERSE, bool ADVANCES = true>
  DEVICE void scan(float* carries, int block, float (&states)[HELD]) const {
    constexpr int FIRST = REVERSE ? FRAGMENT : 0, SECOND = FRAGMENT - FIRST;
    const int mode = block * CHUNK + fragment_start(), rank = REVERSE ? QUADS - 1 - quad_id() : quad_id();
    const auto from_earlier = [=](int quads, float value) {
      const float moved =
          REVERSE ? __shfl_down_sync(ALL_LANES, value, quads * QUAD) : __shfl_up_sync(ALL_LANES, value, quads * QUAD);
      return rank >= quads ? moved : 0.f;
    };
    float over_chunk[FRAGMENT], over_quads[FRAGMENT], change[FRAGMENT], carry[FRAGMENT];
    load_vector<FRAGMENT>(over_chunk, chunk_decay + mode);
    load_vector<FRAGMENT>(over_quads, quad_decay[rank] + mode);
    load_vector<FRAGMENT>(change, tile_change + mode);
    load_vector<FRAGMENT>(carry, carries + mode);
#pragma unroll
    for (int i = 0; i < FRAGMENT; ++i) {
      const float decay = over_chunk[i] * over_chunk[i];
      const float first = states[FIRST + i], own = first * over_chunk[i] + states[SECOND + i];
      // `before` covers 1, 3, then 7 earlier quads; `own + decay * before` includes this one.
      float before = from_earlier(1, own);
      before += decay * from_earlier(2, own + decay * before);
      before += decay * decay * decay * from_earlier(4, own + decay * before);
      states[FIRST + i] = before + over_quads[i] * carry[i];
      states[SECOND + i] = states[FIRST + i] * over_chunk[i] + first;
      carry[i] += change[i] * carry[i] + (own + decay * before);
    }
    if (!ADVANCES) return;
    __syncwarp();
    if (rank == QUADS - 1) store_vector<FRAGMENT>(carries + mode, carry);
  }
};
