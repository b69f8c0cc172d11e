// Backward pass of the selective scan: a reverse parallel scan with recomputation from checkpoints, chunk by chunk.
//
// Threads are laid out as in scan_forward.cu. For each state, a thread recomputes its run's states from the chunk's
// checkpoint, and a second scan over the lanes, backwards, gives the gradient that enters the run. The gradients of B
// and C are sums over channels: they are reduced over a warp's four channels in registers, then over the warps in
// shared memory, and leave as one partial sum for the channel tile. reduction.cu adds those, so every sum has a fixed
// order.
#include "scan.cuh"

static_assert(WARP_CHANNELS == QUAD, "reduce_channels trades between four lanes");
constexpr int SHARE = STEPS / QUAD;  // steps of a run that a lane is left with by the reduction over channels

// Sums a * b over the warp's channels. Channel lane q gets steps [q * SHARE, (q + 1) * SHARE).
DEVICE void reduce_channels(float (&share)[SHARE], const Run& a, const Run& b) {
  const auto trade = [](float low, float high, int lanes) {
    const bool keeps_high = lane_id() & lanes;
    return (keeps_high ? high : low) + __shfl_xor_sync(ALL_LANES, keeps_high ? low : high, lanes);
  };
#pragma unroll
  for (int i = 0; i < SHARE; ++i) {
    const auto term = [&](int q) { return a[q * SHARE + i] * b[q * SHARE + i]; };
    share[i] = trade(trade(term(0), term(1), 1), trade(term(2), term(3), 1), 2);
  }
}

// The gradient of B or C, for BATCH states at a time. Two buffers let one barrier serve each batch.
template <MatrixLayout LAYOUT>
struct MatrixGradient {
  alignas(VECTOR_BYTES) float rows[2 * BATCH][WARPS][CHUNK];

  DEVICE void start() {}
  DEVICE void finish(const Params&, const WorkRange&, const Array&) {}

  DEVICE void add(int state, const Run& a, const Run& b) {
    float share[SHARE];
    reduce_channels(share, a, b);
    store_vector<SHARE>(&rows[u32(state) % (2 * BATCH)][threadIdx.x / WARP][lane_id() * SHARE], share);
  }

  // `thread` numbers the block's threads from any of them, so that B and C can fall to different ones.
  DEVICE void flush(const Params& p, const WorkRange& work, const Array& partials, int chunk, int first_state,
                    u32 thread) {
    constexpr u32 QUADS = CHUNK / QUAD;
#pragma unroll 1
    for (u32 i = thread; i < BATCH * QUADS; i += THREADS) {
      const int state = first_state + i / QUADS, step = i % QUADS * QUAD;
      if (state >= int(p.states)) return;
      float total[QUAD] = {}, term[QUAD];
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) {
        load_vector<QUAD>(term, &rows[u32(state) % (2 * BATCH)][warp][step]);
#pragma unroll
        for (int k = 0; k < QUAD; ++k) total[k] = warp ? total[k] + term[k] : term[k];
      }
      const TileBounds bounds = work.bounds(chunk);
      float* target = partials.at<float>(work.batch * work.channel_tiles + work.channel_tile, state) +
                      (i64(chunk) * CHUNK - p.window_start + step);
      if (step >= bounds.low && step + QUAD <= bounds.high) {
        store_vector<QUAD>(target, total);
      } else {
#pragma unroll
        for (int k = 0; k < QUAD; ++k)
          if (step + k >= bounds.low && step + k < bounds.high) target[k] = total[k];
      }
    }
  }
};

// The gradient of something with one value for each channel and state: A, or a constant B or C.
template <>
struct MatrixGradient<CONSTANT> {
  Table sums;

  DEVICE void start() { sums.clear(); }

  DEVICE void add(int state, float value) {
    value = sum_over_lanes(value);
    if (own_time_lane() == 0) sums[state] += value;
  }

  DEVICE void add(int state, const Run& a, const Run& b) {
    float value = 0.f;
#pragma unroll
    for (int i = 0; i < STEPS; ++i) value = fmaf(a[i], b[i], value);
    add(state, value);
  }

  DEVICE void flush(const Params&, const WorkRange&, const Array&, int, int, u32) {}

  DEVICE void finish(const Params& p, const WorkRange& work, const Array& partials) {
    sums.store(p, work, partials, work.partial(p), p.adds_to_partials);
  }
};

// The gradients of u, delta and z take the places of their inputs.
struct Stage {
  Activations<U_LAST> u;
  Activations<DELTA_LAST> delta;
  Activations<Z_LAST> z;
  Activations<Y_LAST> dy;
};

struct Shared {
  WorkRange work;
  Stage stages[2];
  Matrices matrices;
  MatrixGradient<B_LAYOUT> dB;
  MatrixGradient<C_LAYOUT> dC;
  MatrixGradient<CONSTANT> dA;
  Table rates, gradients;
  Table entering;  // the state before the chunk
  float skip[CHANNELS], bias[CHANNELS], dskip[CHANNELS], dbias[CHANNELS];
};

// What a thread knows of its run across the states.
struct Runs {
  Run dt, drive, dy;     // drive is dt * u; dy is the gradient before the gate
  Run ddrive, drate, y;  // sums over the states; drate is the gradient of dt through the decay, in units of ln 2
  float elapsed;
};

DEVICE void differentiate_state(Shared& shared, Runs& runs, int first_state, int state_in_group) {
  const int state = first_state + state_in_group;
  const float rate = shared.rates[state], entering = shared.entering[state], carried = shared.gradients[state];
  const bool is_first = own_time_lane() == 0, is_last = own_time_lane() == LANES_PER_CHANNEL - 1;
  Run decay, h, b, c;
  shared.matrices.b.read(h, first_state, state_in_group);
  float before = is_first ? entering : 0.f, after = is_last ? carried : 0.f;
#pragma unroll
  for (int i = 0; i < STEPS; ++i) {
    decay[i] = fast_exp2(rate * runs.dt[i]);
    h[i] *= runs.drive[i];
    before = fmaf(decay[i], before, h[i]);
  }
  shared.matrices.c.read(c, first_state, state_in_group);
#pragma unroll
  for (int i = STEPS - 1; i >= 0; --i)
    after = i + 1 < STEPS ? fmaf(decay[i + 1], after, runs.dy[i] * c[i]) : fmaf(runs.dy[i], c[i], after);
  after *= decay[0];

  const float run_decay = fast_exp2(rate * runs.elapsed), leaving = scan_lanes<-1>(run_decay, after);
  before = from_previous_lane<1>(scan_lanes<1>(run_decay, before), entering);
  after = from_previous_lane<-1>(leaving, carried);
  __syncwarp();  // every lane has read what this replaces
  if (is_first) shared.gradients[state] = leaving;

#pragma unroll
  for (int i = 0; i < STEPS; ++i) h[i] = fmaf(decay[i], i ? h[i - 1] : before, h[i]);
  shared.dC.add(state, h, runs.dy);

  // Long runs read B and C again rather than hold them in registers.
  shared.matrices.b.read(b, first_state, state_in_group);
  if (STEPS > 8) shared.matrices.c.read(c, first_state, state_in_group);
  Run dh;
  float dA = 0.f;
#pragma unroll
  for (int i = STEPS - 1; i >= 0; --i) {
    if (GATED) runs.y[i] = fmaf(c[i], h[i], runs.y[i]);
    dh[i] = fmaf(runs.dy[i], c[i], after);
    runs.ddrive[i] = fmaf(dh[i], b[i], runs.ddrive[i]);
    after = decay[i] * dh[i];
    const float dexponent = after * (i ? h[i - 1] : before);
    runs.drate[i] = fmaf(dexponent, rate, runs.drate[i]);
    dA = fmaf(dexponent, runs.dt[i], dA);
  }
  shared.dB.add(state, dh, runs.drive);
  shared.dA.add(state, dA);
}

DEVICE void start_runs(const Params& p, Shared& shared, Stage& stage, Runs& runs, int chunk) {
  const WorkRange& work = shared.work;
  Run gate;
  stage.delta.read(runs.dt, TileView(p, work, DELTA, chunk));
  to_steps(runs.dt, p, TileView(p, work, DELTA, chunk), shared.bias[own_row()]);
  runs.elapsed = elapsed_time(runs.dt);
  stage.u.read(runs.drive, TileView(p, work, U, chunk));
  stage.dy.read(runs.dy, TileView(p, work, Y, chunk));
  if (GATED) stage.z.read(gate, TileView(p, work, Z, chunk));
#pragma unroll
  for (int i = 0; i < STEPS; ++i) {
    if (GATED) runs.dy[i] *= silu(gate[i]);
    runs.y[i] = shared.skip[own_row()] * runs.drive[i];
    runs.drive[i] *= runs.dt[i];
    runs.ddrive[i] = runs.drate[i] = 0.f;
  }
}

// A result's misalignment may differ from its input's, hence the warp's barrier between reading and writing a tile.
DEVICE void finish_runs(const Params& p, Shared& shared, Stage& stage, Runs& runs, int chunk) {
  const WorkRange& work = shared.work;
  Run input, result;
  if (GATED) {
    stage.z.read(input, TileView(p, work, Z, chunk));
    stage.dy.read(result, TileView(p, work, Y, chunk));
#pragma unroll
    for (int i = 0; i < STEPS; ++i) result[i] *= runs.y[i] * silu_slope(input[i], sigmoid(input[i]));
    __syncwarp();
    stage.z.write(result, TileView(p, work, DZ, chunk));
  }

  stage.u.read(input, TileView(p, work, U, chunk));
  float dskip = 0.f;
  Run& ddelta = runs.drate;
#pragma unroll
  for (int i = 0; i < STEPS; ++i) {
    result[i] = fmaf(runs.ddrive[i], runs.dt[i], shared.skip[own_row()] * runs.dy[i]);
    ddelta[i] = fmaf(runs.ddrive[i], input[i], LN_2 * runs.drate[i]);
    dskip = fmaf(runs.dy[i], input[i], dskip);
  }
  __syncwarp();
  stage.u.write(result, TileView(p, work, DU, chunk));

  if (p.softplus) {
    stage.delta.read(input, TileView(p, work, DELTA, chunk));
#pragma unroll
    for (int i = 0; i < STEPS; ++i) ddelta[i] *= sigmoid(input[i] + shared.bias[own_row()]);
  }
  const TileView view(p, work, DDELTA, chunk);
  if (!view.is_plain) view.bounds().zero_outside(ddelta, own_row(), own_time_lane());
  __syncwarp();
  stage.delta.write(ddelta, view);

  const float dbias = sum_over_lanes(sum(ddelta));
  dskip = sum_over_lanes(dskip);
  if (own_time_lane() == 0) shared.dskip[own_row()] += dskip, shared.dbias[own_row()] += dbias;
}

DEVICE void fetch_entering(const Params& p, const WorkRange& work, Table& entering, int chunk) {
  if (i64(chunk) * CHUNK < work.start)
    return entering.fill(p, work,
                         [&](i64 channel, int state) { return p.state.load_or(0.f, work.sequence, channel, state); });
  const float* checkpoint = p.checkpoints.at<float>(work.batch, chunk) + work.channel * p.states;
  Table::for_each([&](int row, int state) {
    const bool exists = row < work.rows && state < int(p.states);
    cp_async<4>(&entering.values[state][row], checkpoint + (exists ? row * int(p.states) + state : 0), exists);
  });
}

// A chunk is the interval between checkpoints, or else the whole row.
KERNEL(THREADS, BLOCKS_PER_SM, Params) {
  Shared& shared = shared_memory<Shared>();
  const WorkRange& work = shared.work;
  shared.work.find(p);

  const auto fetch = [&](int chunk) {
    Stage& stage = shared.stages[chunk & 1];
    stage.u.fetch(TileView(p, work, U, chunk));
    stage.delta.fetch(TileView(p, work, DELTA, chunk));
    stage.dy.fetch(TileView(p, work, Y, chunk));
    if (GATED) stage.z.fetch(TileView(p, work, Z, chunk));
  };
  if (const int last = work.end_chunk - 1; last >= work.first_chunk)
    fetch(last), shared.matrices.fetch(p, work, last, 0), fetch_entering(p, work, shared.entering, last);
  const float skip = own_value(p, p.D, work), bias = own_value(p, p.bias, work);
  load_rates(p, work, shared.rates);
  if (own_time_lane() == 0) {
    shared.skip[own_row()] = skip, shared.bias[own_row()] = bias;
    shared.dskip[own_row()] = shared.dbias[own_row()] = 0.f;
  }
  load_carried(p, work, shared.gradients, -1);
  shared.matrices.start(p, work);
  shared.dA.start(), shared.dB.start(), shared.dC.start();

  for (int chunk = work.end_chunk - 1;; --chunk) {
    await_tiles();
    if (chunk + 1 < work.end_chunk) {
      Stage& done = shared.stages[(chunk + 1) & 1];
      done.u.store(TileView(p, work, DU, chunk + 1));
      done.delta.store(TileView(p, work, DDELTA, chunk + 1));
      if (GATED) done.z.store(TileView(p, work, DZ, chunk + 1));
    }
    if (chunk < work.first_chunk) break;

    Runs runs;
    start_runs(p, shared, shared.stages[chunk & 1], runs, chunk);
    const auto differentiate = [&](int first_state, int count) {
#pragma unroll 1
      for (int state_in_group = 0; state_in_group < count; ++state_in_group) {
        differentiate_state(shared, runs, first_state, state_in_group);
        if (u32(state_in_group + 1) % BATCH && state_in_group + 1 < count) continue;
        __syncthreads();
        const u32 thread = optimization_barrier(int(threadIdx.x));
        shared.dB.flush(p, work, p.dB, chunk, first_state + (state_in_group & -BATCH), thread);
        shared.dC.flush(p, work, p.dC, chunk, first_state + (state_in_group & -BATCH),
                        (thread + THREADS / 2) % THREADS);
      }
    };
    const int next = chunk > work.first_chunk ? chunk - 1 : -1;
    for_each_group(p, work, shared.matrices, chunk, next, [&] { next >= 0 ? fetch(next) : void(); }, differentiate);
    if (next >= 0) fetch_entering(p, work, shared.entering, next);
    finish_runs(p, shared, shared.stages[chunk & 1], runs, chunk);
  }

  if (p.outgoing && work.segment == 0) shared.gradients.store(p, work, p.outgoing, work.sequence);
  shared.dA.finish(p, work, p.dA), shared.dB.finish(p, work, p.dB), shared.dC.finish(p, work, p.dC);
  if (threadIdx.x < work.rows) {
    float& dskip = *p.dD.at<float>(work.partial(p), 0, work.channel + threadIdx.x);
    float& dbias = *p.dbias.at<float>(work.partial(p), 0, work.channel + threadIdx.x);
    dskip = shared.dskip[threadIdx.x] + (p.adds_to_partials ? dskip : 0.f);
    dbias = shared.dbias[threadIdx.x] + (p.adds_to_partials ? dbias : 0.f);
  }
}
