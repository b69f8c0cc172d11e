// The backward pass of a modal filter on one tile: the products of modal.cuh, and their transposes. The states S before
// the chunks come from a checkpoint by a scan, and the gradients L of the states after them by a scan in reverse.
//
// A weight's gradient sums over pairs of an input and a later output. Pairs within a chunk give a 16x16 product of u
// with g, the gradient of the filter's output. All others pass through S or L. Their lag, which the pole's gradient
// needs, is the way to the end of the input's chunk, plus whole chunks, plus the way into the output's: three sums
// that cannot cancel.
//
// With STATES_ONLY it only carries L.
#pragma once
#include "modes.cuh"
#include "tile_scheduler.cuh"

// A constant matrix in shared memory, from where it can be had either way round.
template <int TERMS>
struct StoredMatrix {
  alignas(VECTOR_BYTES) u32 words[TERMS][4 * WARP];

  template <class Entry>
  DEVICE void fill(Entry entry) {
    Matrix<TERMS> matrix;
    matrix.fill(entry);
#pragma unroll
    for (int i = 0; i < 4 * TERMS; ++i)
      words[i / 4][i % 4 * WARP + lane_id()] = matrix.half[i % 4 / 2].pair[i / 4][i % 2];
  }

  template <bool TRANSPOSE>
  DEVICE Matrix<TERMS> load() const {
    const int own = lane_id() / 8, source = TRANSPOSE ? own % 2 * 2 + own / 2 : own;
    Matrix<TERMS> matrix;
#pragma unroll
    for (int term = 0; term < TERMS; ++term) {
      u32 found[4];
      load_matrices<TRANSPOSE>(found, words[term] + source * WARP + lane_id() % 8 * QUAD);
#pragma unroll
      for (int i = 0; i < 4; ++i) matrix.half[i / 2].pair[term][i % 2] = found[i];
    }
    return matrix;
  }
};

// A tile as an operand of the tensor cores.
template <int TERMS>
struct Operand {
  Piece<TERMS> even, odd;

  DEVICE Operand(const float (&values)[HELD]) { even.split(values), odd.split(values + PIECE); }

  template <int MATRIX_TERMS>
  DEVICE void add_product(float (&sum)[HELD], const Matrix<MATRIX_TERMS>& matrix) const {
    multiply_add(sum, even, odd, matrix);
  }

  // The matrix from chunks to steps.
  DEVICE Matrix<TERMS> transposed() const {
    Matrix<TERMS> matrix;
#pragma unroll
    for (int i = 0; i < 4 * TERMS; ++i)
      matrix.half[i % 4 / 2].pair[i / 4][i % 2] = transpose_matrix((i % 2 ? odd : even).pair[i / 4][i % 4 / 2]);
    return matrix;
  }
};

struct Adjoint {
  static constexpr int STATES_KEPT = 4;

  struct Scratch : Modes {
    alignas(VECTOR_BYTES) float states[STATES_KEPT][MODES];  // before the tiles that are staged
    float adjoint[MODES];                                    // the gradient of the state after it
    StoredMatrix<DATA_TERMS> toeplitz;
    // Powers of the poles, from a step to its chunk's end and from the chunk's start to a step; and their derivatives.
    StoredMatrix<STATE_TERMS> gather[BLOCKS], read_out[BLOCKS];
    StoredMatrix<DATA_TERMS> gather_slope[BLOCKS], read_out_slope[BLOCKS];
  };

  const Gradients& p;
  const int channel;
  Scratch* scratch;
  float products[HELD] = {};  // of the steps of u with those of g
  float residue_sums[BLOCKS][PIECE] = {}, pole_sums[BLOCKS][PIECE] = {};

  DEVICE void prepare(const Walk& walk, const Stop& first) {
    scratch->prepare(p, channel);
    const int later = first.role == WARM_UP && !p.summarise ? walk.later_workers(first) : 0;
#pragma unroll 1
    for (int mode = lane_id(); mode < MODES; mode += WARP) {
      float adjoint = 0.f;
      for (int i = 0; i < later && walk.worker + 1 + i < p.segments && mode < p.size; ++i)
        adjoint += *p.carries.at<f32>(channel, walk.worker + 1 + i, mode) * expf(scratch->log_pole[mode] * p.range * i);
      scratch->adjoint[mode] = adjoint;
    }
    __syncwarp();

    scratch->toeplitz.fill(
        [&](int in, int out) { return scratch->response[CHUNK + out - in] + (in == out ? scratch->skip : 0.f); });
#pragma unroll 1
    for (int block = 0; block < BLOCKS; ++block) {
      const auto power = [&](int mode, int lag) { return expf(scratch->log_pole[block * CHUNK + mode] * lag); };
      scratch->read_out[block].fill([&](int mode, int step) { return power(mode, step + 1); });
      if (STATES_ONLY) continue;
      scratch->read_out_slope[block].fill([&](int step, int mode) { return (step + 1) * power(mode, step + 1); });
      scratch->gather[block].fill([&](int step, int mode) { return power(mode, CHUNK - 1 - step); });
      scratch->gather_slope[block].fill(
          [&](int step, int mode) { return (CHUNK - 1 - step) * power(mode, CHUNK - 1 - step); });
    }
  }

  // Starts to fetch the state before a tile.
  DEVICE void fetch(int index, const Stop& stop) {
    const float* kept = stop.kept + u32(opaque(channel)) % WARPS * u32(p.size);
#pragma unroll
    for (int mode = lane_id(); mode < (STATES_ONLY ? 0 : MODES); mode += WARP)
      copy_async<sizeof(float)>(state_before(index) + mode, kept + mode, stop.kept && mode < int(p.size));
  }

  // u and g are zero outside the sequence.
  DEVICE void apply(int index, const Stop& stop, float (&u)[HELD], const float (&g)[HELD], float (&y)[HELD],
                    float (&du)[HELD]) {
    const bool counts = stop.role == OWN;
#pragma unroll
    for (int i = 0; i < HELD; ++i) y[i] = du[i] = 0.f;
#pragma unroll
    for (int base = 0; base < MODES; base += WARP)
      if (stop.closes && base + lane_id() < MODES) scratch->adjoint[base + lane_id()] = 0.f;
    __syncwarp();
    const bool starts = p.state_in && stop.start <= 0 && stop.start > -TILE,
               ends = p.state_out && stop.closes && !stop.is_plain;
    if (starts) differentiate_initial_state(stop, g);
    if (!STATES_ONLY && ends && counts) differentiate_final_state(stop, state_before(index), u);

    const Operand<DATA_TERMS> input(u), gradient(g);
    // Unrolled, the blocks would overlap and spill. Their sums take turns in the first place instead.
#pragma unroll 1
    for (int block = 0; block < BLOCKS; ++block, rotate(residue_sums), rotate(pole_sums)) {
      // `adjoints` is at first how much of g each chunk's state meets.
      float states[HELD] = {}, adjoints[HELD] = {}, residue[PIECE], decay[PIECE], slope[HELD];
      if (!STATES_ONLY) input.add_product(states, scratch->gather[block].load<false>());
      gradient.add_product(adjoints, scratch->read_out[block].load<true>());
      if (!STATES_ONLY) scratch->scan<false, false>(state_before(index), block, states);
      if (!STATES_ONLY && counts) add_up(residue_sums[0], states, adjoints);
      load_vector<PIECE>(residue, scratch->residue + block * CHUNK + piece_start());
#pragma unroll
      for (int i = 0; i < HELD; ++i) adjoints[i] *= residue[i % PIECE];
      scratch->scan<true>(scratch->adjoint, block, adjoints);
      if (STATES_ONLY) continue;

      load_vector<PIECE>(decay, scratch->chunk_decay + block * CHUNK + piece_start());
#pragma unroll
      for (int i = 0; i < HELD; ++i) slope[i] = CHUNK * decay[i % PIECE] * states[i];
      if (counts) {
        input.add_product(slope, scratch->gather_slope[block].load<false>());
        add_up(pole_sums[0], adjoints, slope);
      }
      Operand<STATE_TERMS>(adjoints).add_product(du, scratch->gather[block].load<true>());
#pragma unroll
      for (int i = 0; i < HELD; ++i) states[i] *= residue[i % PIECE], slope[i] = 0.f;
      if (counts) {
        gradient.add_product(slope, scratch->read_out_slope[block].load<false>());
        add_up(pole_sums[0], states, slope);
      }
      Operand<STATE_TERMS>(states).add_product(y, scratch->read_out[block].load<false>());
    }
    if (!STATES_ONLY) {
      input.add_product(y, scratch->toeplitz.load<false>());
      gradient.add_product(du, scratch->toeplitz.load<true>());
      if (counts) correlate(input, gradient);
      if (starts) add_decayed<false>(y, stop, p.state_in);
      if (ends) add_decayed<true>(du, stop, p.state_out);
    }
    if (!ends) return;
    __syncwarp();
    for (int mode = lane_id(); mode < p.size; mode += WARP)
      scratch->adjoint[mode] +=
          p.state_out.load(stop.sequence, opaque(channel), mode) * expf(scratch->log_pole[mode] * stop.remaining);
  }

  DEVICE void finish(const Walk& walk) {
    if (p.summarise) {
      for (int mode = lane_id(); mode < p.size; mode += WARP)
        *p.carries.at<f32>(channel, walk.worker, mode) = scratch->adjoint[mode];
    }
    if (STATES_ONLY) return;

    __syncwarp();
    float *diagonals = scratch->response, *residue_totals = scratch->states[0], *pole_totals = scratch->states[1];
#pragma unroll 1
    for (int lag = 0; lag < CHUNK; ++lag) {
      float sum = 0.f;
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        sum += piece_start() + i % PIECE - matrix_output(i / PIECE) == lag ? products[i] : 0.f;
      sum = sum_over_warp(sum);
      if (lane_id() == 0) diagonals[lag] = sum;
    }
#pragma unroll
    for (int i = 0; i < BLOCKS * PIECE; ++i) {
      float residue_sum = residue_sums[i / PIECE][i % PIECE], pole_sum = pole_sums[i / PIECE][i % PIECE];
#pragma unroll
      for (int lanes = QUAD; lanes < WARP; lanes *= 2) {
        residue_sum += __shfl_xor_sync(ALL_LANES, residue_sum, lanes);
        pole_sum += __shfl_xor_sync(ALL_LANES, pole_sum, lanes);
      }
      const int mode = i / PIECE * CHUNK + piece_start() + i % PIECE;
      if (quad_id() == 0) residue_totals[mode] = residue_sum, pole_totals[mode] = pole_sum;
    }
    __syncwarp();

    const i64 part = channel * p.segments + walk.worker;
    for (int mode = lane_id(); mode < p.size; mode += WARP) {
      float sum = 0.f, slope = 0.f;
#pragma unroll 4
      for (int lag = 0; lag < CHUNK; ++lag) {
        const float term = diagonals[lag] * expf(scratch->log_pole[mode] * lag);
        sum += term, slope += lag * term;
      }
      *p.weight_parts.at<f32>(part, 0, mode) = residue_totals[mode] + sum;
      *p.pole_parts.at<f32>(part, 0, mode) = pole_totals[mode] + scratch->residue[mode] * slope;
    }
    if (p.skip && lane_id() == 0) *p.skip_parts.at<f32>(part) = diagonals[0];
  }

 private:
  DEVICE float* state_before(int index) const { return scratch->states[u32(index) % STATES_KEPT]; }

  static DEVICE void add_up(float (&sums)[PIECE], const float (&a)[HELD], const float (&b)[HELD]) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) sums[i % PIECE] += a[i] * b[i];
  }

  static DEVICE void rotate(float (&sums)[BLOCKS][PIECE]) {
#pragma unroll
    for (int i = 0; i < PIECE; ++i) {
      const float first = sums[0][i];
#pragma unroll
      for (int block = 0; block < BLOCKS; ++block)
        sums[block][i] = block + 1 < BLOCKS ? sums[(block + 1) % BLOCKS][i] : first;
    }
  }

  static DEVICE void add_to_mode(float (&sums)[BLOCKS][PIECE], int mode, float value) {
    const int own = quad_id() == 0 ? mode - piece_start() : -1;
#pragma unroll
    for (int i = 0; i < BLOCKS * PIECE; ++i)
      sums[i / PIECE][i % PIECE] += own == i / PIECE * CHUNK + i % PIECE ? value : 0.f;
  }

  DEVICE void correlate(const Operand<DATA_TERMS>& input, const Operand<DATA_TERMS>& gradient) {
    const Matrix<DATA_TERMS> rows = input.transposed();
    float fresh[HELD] = {};  // tensor cores truncate, which over a long walk would show in fp32
    multiply_add(SAME<T, f32> ? fresh : products, rows.half[0], rows.half[1], gradient.transposed());
#pragma unroll
    for (int i = 0; i < (SAME<T, f32> ? HELD : 0); ++i) products[i] += fresh[i];
  }

  // Both ends of a sequence may lie inside a tile, so the states there are taken one mode at a time.
  template <bool FINAL>
  DEVICE void add_decayed(float (&sum)[HELD], const Stop& stop, const Array& states) const {
    const int first_age = FINAL ? opaque(stop.remaining - 1) - held_step(0) : opaque(stop.start + 1) + held_step(0);
#pragma unroll 1
    for (int mode = 0; mode < p.size; ++mode) {
      const float weight = states.load(stop.sequence, opaque(channel), mode) * (FINAL ? 1.f : scratch->residue[mode]);
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        sum[i] += weight * expf(scratch->log_pole[mode] * max(first_age + (FINAL ? -1 : 1) * held_offset(i), 0));
    }
  }

  DEVICE void differentiate_initial_state(const Stop& stop, const float (&g)[HELD]) {
    const int first_age = opaque(stop.start + 1) + held_step(0), length = stop.start + min(stop.remaining, TILE);
    const int own = opaque(channel);
#pragma unroll 1
    for (int mode = 0; mode < p.size; ++mode) {
      const float state = p.state_in.load(stop.sequence, own, mode);
      const float log_pole = scratch->log_pole[mode], residue = scratch->residue[mode];
      float seen = 0.f, slope = 0.f;
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const int age = max(first_age + held_offset(i), 0);
        const float power = expf(log_pole * age);
        seen += g[i] * power, slope += g[i] * power * age;
      }
      seen = sum_over_warp(seen), slope = sum_over_warp(slope);
      const float after = stop.closes ? p.state_out.load_or(0.f, stop.sequence, own, mode) : scratch->adjoint[mode];
      const float passed = after * expf(log_pole * length);
      if (p.dstate && !p.summarise && lane_id() == 0) p.dstate.store(residue * seen + passed, stop.sequence, own, mode);
      add_to_mode(residue_sums, mode, state * seen);
      add_to_mode(pole_sums, mode, state * (residue * slope + passed * length));
    }
  }

  DEVICE void differentiate_final_state(const Stop& stop, const float* state, const float (&u)[HELD]) {
    const int first_age = opaque(stop.remaining - 1) - held_step(0);
    const int own = opaque(channel);
#pragma unroll 1
    for (int mode = 0; mode < p.size; ++mode) {
      const float gradient = p.state_out.load(stop.sequence, own, mode), log_pole = scratch->log_pole[mode];
      float slope = 0.f;
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const int age = max(first_age - held_offset(i), 0);
        slope += u[i] * expf(log_pole * age) * age;
      }
      slope = sum_over_warp(slope) + expf(log_pole * stop.remaining) * stop.remaining * state[mode];
      add_to_mode(pole_sums, mode, gradient * slope);
    }
  }
};
