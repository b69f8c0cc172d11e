// The backward pass of a finite filter on one tile. With g the gradient of the filter's output, it gives that output
// again from u and the tile before, and u's gradient from g and the tile after, both as Toeplitz MMAs. The taps'
// gradient is a third MMA, of u with g over the tile's chunks, whose diagonals are summed after the CTA's last tile.
#pragma once
#include "tile_scheduler.cuh"

// Two consecutive tiles as bf16 terms. A cell is 8 steps, and a column of four cells 32. The spare columns let both
// fragments and matrices be read without bank conflicts.
struct Plane {
  static constexpr int CELL = 8, COLUMN = 4 * CELL, COLUMNS = 2 * TILE / COLUMN + 4;
  alignas(VECTOR_BYTES) bf16 cells[DATA_TERMS][COLUMN / CELL][COLUMNS][CELL];

  // The lane's fragment, `chunks` after the one that it holds first in the first tile.
  DEVICE Vector<bf16, FRAGMENT>& fragment(int term, int chunks) {
    bf16* own = &cells[term][fragment_start() / CELL][quad_id()][fragment_start() % CELL];
    return *reinterpret_cast<Vector<bf16, FRAGMENT>*>(own + (chunks % 2 * 2 * COLUMNS + chunks / 2) * CELL);
  }

  DEVICE Fragment<DATA_TERMS> load(int chunks) {
    Fragment<DATA_TERMS> found;
#pragma unroll
    for (int term = 0; term < DATA_TERMS; ++term) {
      const Vector<bf16, FRAGMENT> words = fragment(term, chunks);
      found.pair[term][0] = words.word[0], found.pair[term][1] = words.word[1];
    }
    return found;
  }

  DEVICE void store(int chunks, const Fragment<DATA_TERMS>& value) {
#pragma unroll
    for (int term = 0; term < DATA_TERMS; ++term) fragment(term, chunks) = {value.pair[term][0], value.pair[term][1]};
  }

  DEVICE void store_tile(int tile, const float (&values)[HELD]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragment<DATA_TERMS> value;
      value.split(values + half * FRAGMENT);
      store(tile * TILE / CHUNK + half, value);
    }
  }

  // Four matrices whose rows are the steps of a cell, and whose inner axis runs over 8 columns. The lane names one
  // that lies `own` cells after `chunks`.
  DEVICE void load_across(u32 (&words)[DATA_TERMS][4], int chunks, int own) {
    const int cell = chunks % 2 * 2 + own;
#pragma unroll
    for (int term = 0; term < DATA_TERMS; ++term)
      ldmatrix<true>(words[term], cells[term][cell % 4][cell / 4 + lane_id() % 8] + chunks / 2 * CELL);
  }
};

struct FilterBackward {
  static constexpr int LAGS = (BLOCKS + 1) * CHUNK;  // from -CHUNK
  static constexpr int TILE_CHUNKS = TILE / CHUNK;

  struct Scratch {
    union {
      Plane u;  // the tile before, and this one
      float sums[LAGS];
    };
    Plane g;                         // this tile, and the one after
    u32 pairs[2][DATA_TERMS][LAGS];  // each lag's tap with the one before it, and with the one after
    float bias;
  };

  const BackwardParams& p;
  const int channel;
  Scratch* scratch;
  // Entry (m, n) of block d belongs to lag 16 d + n - m.
  float accumulators[BLOCKS][4] = {};
  float bias_gradient = 0.f;

  DEVICE void prepare(const TileScheduler&, const TileInfo&) {
    const u32 group = u32(channel) / u32(p.group_size);
    const float skip = p.skip.load_or(0.f, channel);
    const auto tap = [&](int lag) {
      const float value = p.weights.load(group, min(max(lag, 0), int(p.size) - 1));
      return lag == 0 ? value + skip : lag > 0 && lag < p.size ? value : 0.f;
    };
#pragma unroll 1
    for (int slot = lane_id(); slot < LAGS; slot += WARP) {
      const int lag = slot - CHUNK;
      const float values[FRAGMENT] = {tap(lag), tap(lag - 1), tap(lag), tap(lag + 1)};
      Fragment<DATA_TERMS> fragment;
      fragment.split(values);
#pragma unroll
      for (int i = 0; i < 2 * DATA_TERMS; ++i) scratch->pairs[i % 2][i / 2][slot] = fragment.pair[i / 2][i % 2];
    }
    if (lane_id() == 0) scratch->bias = p.bias.load_or(0.f, channel);
    scratch->g.store_tile(0, {});
  }

  DEVICE void fetch(int, const TileInfo&) {}

  // Takes u of the tile before the next one to be differentiated.
  DEVICE void remember(const TileInfo& info, float (&u)[HELD]) {
    read_state(info, u);
    scratch->u.store_tile(0, u);
  }

  DEVICE void forget() { scratch->u.store_tile(0, {}); }

  // u and g are zero outside the sequence.
  DEVICE void apply(int, const TileInfo& info, float (&u)[HELD], const float (&g)[HELD], float (&y)[HELD],
                    float (&du)[HELD]) {
    read_state(info, u);
    scratch->u.store_tile(1, u);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      scratch->g.store(TILE_CHUNKS + half, info.closes ? Fragment<DATA_TERMS>{} : scratch->g.load(half));
    scratch->g.store_tile(0, g);
#pragma unroll
    for (int i = 0; i < HELD; ++i) y[i] = SHORT_TAPS ? 0.f : scratch->bias, du[i] = 0.f;
    __syncwarp();

    if (GATED) filter<false>(y, scratch->u, TILE_CHUNKS);
    filter<true>(du, scratch->g, 0);
    if (info.role == OWN) {
      correlate();
#pragma unroll
      for (int i = 0; i < (SHORT_TAPS ? 0 : HELD); ++i) bias_gradient += g[i];
    }
    if (p.state_out && info.remaining < 2 * TILE) add_final_gradient(info, du);
    if (p.dstate && info.start < 0) write_state_gradient(info, du);
  }

  DEVICE void finish(const TileScheduler& scheduler) {
    for (int slot = lane_id(); slot < LAGS; slot += WARP) scratch->sums[slot] = 0.f;
#pragma unroll 1
    for (int quarter = 0; quarter < QUAD; ++quarter)
#pragma unroll
      for (int parity = 0; parity < 2; ++parity) {  // one column at a time, whose lags all differ
        __syncwarp();
        float* sums = scratch->sums + CHUNK + 2 * quarter + parity - quad_id();
#pragma unroll
        for (int i = 0; i < 2 * BLOCKS; ++i)
          if (lane_id() % QUAD == quarter)
            sums[i / 2 * CHUNK - i % 2 * QUADS] += accumulators[i / 2][i % 2 * 2 + parity];
      }
    __syncwarp();
    const i64 partial = channel * p.segments + scheduler.cta;
    for (int lag = lane_id(); lag < p.size; lag += WARP)
      *p.weight_partials.at<f32>(partial, 0, lag) = scratch->sums[CHUNK + lag];
    if (p.skip && lane_id() == 0) *p.skip_partials.at<f32>(partial) = scratch->sums[CHUNK];
    const float bias_sum = sum_over_warp(bias_gradient);
    if (p.bias && lane_id() == 0) *p.bias_partials.at<f32>(partial) = bias_sum;
  }

 private:
  template <bool REVERSE>
  DEVICE void filter(float (&sum)[HELD], Plane& plane, int first_chunk) {
    constexpr int FURTHER = REVERSE ? 1 : -1;
    const u32* own =
        scratch->pairs[REVERSE][0] + optimization_barrier(CHUNK + FURTHER * (fragment_start() - matrix_output(0)));
    Fragment<DATA_TERMS> near = plane.load(first_chunk + (REVERSE ? 0 : 1));
#pragma unroll
    for (int d = 0; d < BLOCKS; ++d) {
      const Fragment<DATA_TERMS> far = plane.load(first_chunk + FURTHER * d + (REVERSE ? 1 : 0));
      Matrix<DATA_TERMS> block;
#pragma unroll
      for (int term = 0; term < DATA_TERMS; ++term)
#pragma unroll
        for (int i = 0; i < 4; ++i)
          block.half[i / 2].pair[term][i % 2] = own[term * LAGS + d * CHUNK + 2 * FURTHER * (i % 2 - i / 2)];
      multiply_add(sum, REVERSE ? near : far, REVERSE ? far : near, block);
      near = far;
    }
  }

  // Each cell of g meets the 16 steps of u that begin 16 d before it. One MMA takes two of a column's cells.
  DEVICE void correlate() {
    const int matrix = lane_id() / 8;
    u32 g[DATA_TERMS][4], u[2][DATA_TERMS][4];
    scratch->g.load_across(g, 0, matrix);
    scratch->u.load_across(u[1], TILE_CHUNKS + 1, (matrix + 1) / 2);
#pragma unroll
    for (int d = 0; d < BLOCKS; ++d) {
      scratch->u.load_across(u[d % 2], TILE_CHUNKS - d, (matrix + 1) / 2);
      // Tensor cores truncate, which over many tiles would show in fp32.
      float fresh[4] = {}, *sum = SAME<T, f32> ? fresh : accumulators[d];
#pragma unroll
      for (int a = DATA_TERMS - 1; a >= 0; --a)
#pragma unroll
        for (int b = DATA_TERMS - 1 - a; b >= 0; --b)
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const u32* rows = u[(d + half) % 2][a];
            mma<bf16>(sum, rows[0], rows[1], rows[2], rows[3], g[b][2 * half], g[b][2 * half + 1]);
          }
#pragma unroll
      for (int i = 0; i < (SAME<T, f32> ? 4 : 0); ++i) accumulators[d][i] += fresh[i];
    }
  }

  // Calls `visit(i, slot)` for each held step that is in the state which ends `distance` steps into the tile.
  template <class Visit>
  DEVICE void for_history(int distance, Visit visit) const {
    const int history = p.size - 1;
#pragma unroll 1
    for (int i = 0; i < HELD; ++i) {
      const int slot = history - distance + held_step(i);
      if (slot >= 0 && slot < history) visit(i, slot);
    }
  }

  DEVICE void read_state(const TileInfo& info, float (&u)[HELD]) const {
    if (!p.state_in || info.start >= 0) return;
    for_history(-info.start, [&](int i, int slot) {
      set_held(u, i, p.state_in.load(info.sequence, optimization_barrier(channel), slot));
    });
  }

  DEVICE void add_final_gradient(const TileInfo& info, float (&du)[HELD]) const {
    for_history(info.remaining, [&](int i, int slot) {
      set_held(du, i, get_held(du, i) + p.state_out.load(info.sequence, optimization_barrier(channel), slot));
    });
  }

  DEVICE void write_state_gradient(const TileInfo& info, const float (&du)[HELD]) const {
    for_history(-info.start, [&](int i, int slot) {
      p.dstate.store(get_held(du, i), info.sequence, optimization_barrier(channel), slot);
    });
  }
};
