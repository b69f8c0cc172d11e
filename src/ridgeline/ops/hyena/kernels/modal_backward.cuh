// The backward pass of a modal filter on one tile: the MMAs of modal.cuh, and their transposes. The states S before the
// chunks come from a checkpoint by a scan, and the gradients L of the states after them by a scan in reverse.
//
// A weight's gradient sums over pairs of an input and a later output. Pairs within a chunk give a 16x16 MMA of u with
// g, the gradient of the filter's output. All others pass through S or L. Their lag, which the pole's gradient needs,
// is the way to the end of the input's chunk, plus whole chunks, plus the way into the output's: three sums that cannot
// cancel.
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
      ldmatrix<TRANSPOSE>(found, words[term] + source * WARP + lane_id() % 8 * QUAD);
#pragma unroll
      for (int i = 0; i < 4; ++i) matrix.half[i / 2].pair[term][i % 2] = found[i];
    }
    return matrix;
  }
};

// A tile as an operand of the tensor cores.
template <int TERMS>
struct Operand {
  Fragment<TERMS> even, odd;

  DEVICE Operand(const float (&values)[HELD]) { even.split(values), odd.split(values + FRAGMENT); }

  template <int MATRIX_TERMS>
  DEVICE void mma_into(float (&sum)[HELD], const Matrix<MATRIX_TERMS>& matrix) const {
    multiply_add(sum, even, odd, matrix);
  }

  // The matrix from chunks to steps.
  DEVICE Matrix<TERMS> transposed() const {
    Matrix<TERMS> matrix;
#pragma unroll
    for (int i = 0; i < 4 * TERMS; ++i)
      matrix.half[i % 4 / 2].pair[i / 4][i % 2] = movmatrix((i % 2 ? odd : even).pair[i / 4][i % 4 / 2]);
    return matrix;
  }
};

struct FilterBackward {
  static constexpr int STATE_STAGES = 4;

  struct Scratch : Modes {
    alignas(VECTOR_BYTES) float states[STATE_STAGES][MODES];  // before the tiles that are staged
    float state_gradient[MODES];                              // the gradient of the state after it
    StoredMatrix<DATA_TERMS> toeplitz;
    // Powers of the poles, from a step to its chunk's end and from the chunk's start to a step; and their derivatives.
    StoredMatrix<STATE_TERMS> gather[BLOCKS], read_out[BLOCKS];
    StoredMatrix<DATA_TERMS> gather_slope[BLOCKS], read_out_slope[BLOCKS];
  };

  const BackwardParams& p;
  const int channel;
  Scratch* scratch;
  float accumulators[HELD] = {};  // of the steps of u with those of g
  float residue_sums[BLOCKS][FRAGMENT] = {}, pole_sums[BLOCKS][FRAGMENT] = {};

  DEVICE void prepare(const TileScheduler& scheduler, const TileInfo& first) {
    scratch->prepare(p, channel);
    const int later = first.role == WARM_UP && !p.aggregates_only ? scheduler.later_ctas(first) : 0;
#pragma unroll 1
    for (int mode = lane_id(); mode < MODES; mode += WARP) {
      float state_gradient = 0.f;
      for (int i = 0; i < later && scheduler.cta + 1 + i < p.segments && mode < p.size; ++i)
        state_gradient +=
            *p.carries.at<f32>(channel, scheduler.cta + 1 + i, mode) * expf(scratch->log_pole[mode] * p.range * i);
      scratch->state_gradient[mode] = state_gradient;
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
  DEVICE void fetch(int index, const TileInfo& info) {
    const float* saved = info.saved + u32(optimization_barrier(channel)) % WARPS * u32(p.size);
#pragma unroll
    for (int mode = lane_id(); mode < (STATES_ONLY ? 0 : MODES); mode += WARP)
      cp_async<sizeof(float)>(state_before(index) + mode, saved + mode, info.saved && mode < int(p.size));
  }

  // u and g are zero outside the sequence.
  DEVICE void apply(int index, const TileInfo& info, float (&u)[HELD], const float (&g)[HELD], float (&y)[HELD],
                    float (&du)[HELD]) {
    const bool counts = info.role == OWN;
#pragma unroll
    for (int i = 0; i < HELD; ++i) y[i] = du[i] = 0.f;
#pragma unroll
    for (int base = 0; base < MODES; base += WARP)
      if (info.closes && base + lane_id() < MODES) scratch->state_gradient[base + lane_id()] = 0.f;
    __syncwarp();
    const bool starts = p.state_in && info.start <= 0 && info.start > -TILE,
               ends = p.state_out && info.closes && !info.is_plain;
    if (starts) differentiate_initial_state(info, g);
    if (!STATES_ONLY && ends && counts) differentiate_final_state(info, state_before(index), u);

    const Operand<DATA_TERMS> input(u), gradient(g);
    // Unrolled, the blocks would overlap and spill. Their sums take turns in the first place instead.
#pragma unroll 1
    for (int block = 0; block < BLOCKS; ++block, rotate(residue_sums), rotate(pole_sums)) {
      // `state_gradients` is at first how much of g each chunk's state meets.
      float states[HELD] = {}, state_gradients[HELD] = {}, residue[FRAGMENT], decay[FRAGMENT], slope[HELD];
      if (!STATES_ONLY) input.mma_into(states, scratch->gather[block].load<false>());
      gradient.mma_into(state_gradients, scratch->read_out[block].load<true>());
      if (!STATES_ONLY) scratch->scan<false, false>(state_before(index), block, states);
      if (!STATES_ONLY && counts) add_up(residue_sums[0], states, state_gradients);
      load_vector<FRAGMENT>(residue, scratch->residue + block * CHUNK + fragment_start());
#pragma unroll
      for (int i = 0; i < HELD; ++i) state_gradients[i] *= residue[i % FRAGMENT];
      scratch->scan<true>(scratch->state_gradient, block, state_gradients);
      if (STATES_ONLY) continue;

      load_vector<FRAGMENT>(decay, scratch->chunk_decay + block * CHUNK + fragment_start());
#pragma unroll
      for (int i = 0; i < HELD; ++i) slope[i] = CHUNK * decay[i % FRAGMENT] * states[i];
      if (counts) {
        input.mma_into(slope, scratch->gather_slope[block].load<false>());
        add_up(pole_sums[0], state_gradients, slope);
      }
      Operand<STATE_TERMS>(state_gradients).mma_into(du, scratch->gather[block].load<true>());
#pragma unroll
      for (int i = 0; i < HELD; ++i) states[i] *= residue[i % FRAGMENT], slope[i] = 0.f;
      if (counts) {
        gradient.mma_into(slope, scratch->read_out_slope[block].load<false>());
        add_up(pole_sums[0], states, slope);
      }
      Operand<STATE_TERMS>(states).mma_into(y, scratch->read_out[block].load<false>());
    }
    if (!STATES_ONLY) {
      input.mma_into(y, scratch->toeplitz.load<false>());
      gradient.mma_into(du, scratch->toeplitz.load<true>());
      if (counts) correlate(input, gradient);
      if (starts) add_decayed<false>(y, info, p.state_in);
      if (ends) add_decayed<true>(du, info, p.state_out);
    }
    if (!ends) return;
    __syncwarp();
    for (int mode = lane_id(); mode < p.size; mode += WARP)
      scratch->state_gradient[mode] += p.state_out.load(info.sequence, optimization_barrier(channel), mode) *
                                       expf(scratch->log_pole[mode] * info.remaining);
  }

  DEVICE void finish(const TileScheduler& scheduler) {
    if (p.aggregates_only) {
      for (int mode = lane_id(); mode < p.size; mode += WARP)
        *p.carries.at<f32>(channel, scheduler.cta, mode) = scratch->state_gradient[mode];
    }
    if (STATES_ONLY) return;

    __syncwarp();
    float *diagonals = scratch->response, *residue_totals = scratch->states[0], *pole_totals = scratch->states[1];
#pragma unroll 1
    for (int lag = 0; lag < CHUNK; ++lag) {
      float sum = 0.f;
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        sum += fragment_start() + i % FRAGMENT - matrix_output(i / FRAGMENT) == lag ? accumulators[i] : 0.f;
      sum = sum_over_warp(sum);
      if (lane_id() == 0) diagonals[lag] = sum;
    }
#pragma unroll
    for (int i = 0; i < BLOCKS * FRAGMENT; ++i) {
      float residue_sum = residue_sums[i / FRAGMENT][i % FRAGMENT], pole_sum = pole_sums[i / FRAGMENT][i % FRAGMENT];
#pragma unroll
      for (int lanes = QUAD; lanes < WARP; lanes *= 2) {
        residue_sum += __shfl_xor_sync(ALL_LANES, residue_sum, lanes);
        pole_sum += __shfl_xor_sync(ALL_LANES, pole_sum, lanes);
      }
      const int mode = i / FRAGMENT * CHUNK + fragment_start() + i % FRAGMENT;
      if (quad_id() == 0) residue_totals[mode] = residue_sum, pole_totals[mode] = pole_sum;
    }
    __syncwarp();

    const i64 partial = channel * p.segments + scheduler.cta;
    for (int mode = lane_id(); mode < p.size; mode += WARP) {
      float sum = 0.f, slope = 0.f;
#pragma unroll 4
      for (int lag = 0; lag < CHUNK; ++lag) {
        const float term = diagonals[lag] * expf(scratch->log_pole[mode] * lag);
        sum += term, slope += lag * term;
      }
      *p.weight_partials.at<f32>(partial, 0, mode) = residue_totals[mode] + sum;
      *p.pole_partials.at<f32>(partial, 0, mode) = pole_totals[mode] + scratch->residue[mode] * slope;
    }
    if (p.skip && lane_id() == 0) *p.skip_partials.at<f32>(partial) = diagonals[0];
  }

 private:
  DEVICE float* state_before(int index) const { return scratch->states[u32(index) % STATE_STAGES]; }

  static DEVICE void add_up(float (&sums)[FRAGMENT], const float (&a)[HELD], const float (&b)[HELD]) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) sums[i % FRAGMENT] += a[i] * b[i];
  }

  static DEVICE void rotate(float (&sums)[BLOCKS][FRAGMENT]) {
#pragma unroll
    for (int i = 0; i < FRAGMENT; ++i) {
      const float first = sums[0][i];
#pragma unroll
      for (int block = 0; block < BLOCKS; ++block)
        sums[block][i] = block + 1 < BLOCKS ? sums[(block + 1) % BLOCKS][i] : first;
    }
  }

  static DEVICE void add_to_mode(float (&sums)[BLOCKS][FRAGMENT], int mode, float value) {
    const int own = quad_id() == 0 ? mode - fragment_start() : -1;
#pragma unroll
    for (int i = 0; i < BLOCKS * FRAGMENT; ++i)
      sums[i / FRAGMENT][i % FRAGMENT] += own == i / FRAGMENT * CHUNK + i % FRAGMENT ? value : 0.f;
  }

  DEVICE void correlate(const Operand<DATA_TERMS>& input, const Operand<DATA_TERMS>& gradient) {
    const Matrix<DATA_TERMS> rows = input.transposed();
    float fresh[HELD] = {};  // tensor cores truncate, which over many tiles would show in fp32
    multiply_add(SAME<T, f32> ? fresh : accumulators, rows.half[0], rows.half[1], gradient.transposed());
#pragma unroll
    for (int i = 0; i < (SAME<T, f32> ? HELD : 0); ++i) accumulators[i] += fresh[i];
  }

  // Both ends of a sequence may lie inside a tile, so the states there are taken one mode at a time.
  template <bool FINAL>
  DEVICE void add_decayed(float (&sum)[HELD], const TileInfo& info, const Array& states) const {
    const int first_age = FINAL ? optimization_barrier(info.remaining - 1) - held_step(0)
                                : optimization_barrier(info.start + 1) + held_step(0);
#pragma unroll 1
    for (int mode = 0; mode < p.size; ++mode) {
      const float weight =
          states.load(info.sequence, optimization_barrier(channel), mode) * (FINAL ? 1.f : scratch->residue[mode]);
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        sum[i] += weight * expf(scratch->log_pole[mode] * max(first_age + (FINAL ? -1 : 1) * held_offset(i), 0));
    }
  }

  DEVICE void differentiate_initial_state(const TileInfo& info, const float (&g)[HELD]) {
    const int first_age = optimization_barrier(info.start + 1) + held_step(0),
              length = info.start + min(info.remaining, TILE);
    const int own = optimization_barrier(channel);
#pragma unroll 1
    for (int mode = 0; mode < p.size; ++mode) {
      const float state = p.state_in.load(info.sequence, own, mode);
      const float log_pole = scratch->log_pole[mode], residue = scratch->residue[mode];
      float seen = 0.f, slope = 0.f;
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const int age = max(first_age + held_offset(i), 0);
        const float power = expf(log_pole * age);
        seen += g[i] * power, slope += g[i] * power * age;
      }
      seen = sum_over_warp(seen), slope = sum_over_warp(slope);
      const float after =
          info.closes ? p.state_out.load_or(0.f, info.sequence, own, mode) : scratch->state_gradient[mode];
      const float passed = after * expf(log_pole * length);
      if (p.dstate && !p.aggregates_only && lane_id() == 0)
        p.dstate.store(residue * seen + passed, info.sequence, own, mode);
      add_to_mode(residue_sums, mode, state * seen);
      add_to_mode(pole_sums, mode, state * (residue * slope + passed * length));
    }
  }

  DEVICE void differentiate_final_state(const TileInfo& info, const float* state, const float (&u)[HELD]) {
    const int first_age = optimization_barrier(info.remaining - 1) - held_step(0);
    const int own = optimization_barrier(channel);
#pragma unroll 1
    for (int mode = 0; mode < p.size; ++mode) {
      const float gradient = p.state_out.load(info.sequence, own, mode), log_pole = scratch->log_pole[mode];
      float slope = 0.f;
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const int age = max(first_age - held_offset(i), 0);
        slope += u[i] * expf(log_pole * age) * age;
      }
      slope = sum_over_warp(slope) + expf(log_pole * info.remaining) * info.remaining * state[mode];
      add_to_mode(pole_sums, mode, gradient * slope);
    }
  }
};
