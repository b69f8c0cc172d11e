// Backward pass of the selective scan: a reverse parallel scan with recomputation from checkpoints, chunk by chunk.
//
// Threads are laid out as in scan_forward.cu. For each state, a thread recomputes its run's states from the chunk's
// checkpoint, and a second scan over the lanes, backwards, gives the gradient that enters the run. The gradients of B
// and C are sums over channels: they are reduced over a warp's four channels in registers, then over the warps in
// shared memory, and leave as one partial sum for the channel tile. reduction.cu adds those, so every sum has a fixed
// order.
//
// The warps take turns to add up a state's rows, FLUSH_LAG states after they were written. They meet at mbarriers, so
// none waits for the others unless it is that far ahead.
#include "mbarrier.cuh"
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

constexpr u32 SLOTS = 2 * FLUSH_LAG;  // states whose rows are in shared memory

// The gradient of B or C.
template <MatrixLayout LAYOUT>
struct MatrixGradient {
  alignas(VECTOR_BYTES) float rows[SLOTS][WARPS][CHUNK];

  DEVICE void start() {}
  DEVICE void finish(const Params&, const WorkRange&, const Array&) {}

  DEVICE void add(int, u32 slot, const Run& a, const Run& b) {
    float share[SHARE];
    reduce_channels(share, a, b);
    store_vector<SHARE>(&rows[slot][threadIdx.x / WARP][lane_id() * SHARE], share);
  }

  // One warp calls this.
  template <class At>
  DEVICE void flush(const At& at, const Array& partials, int chunk, int state, u32 slot) {
    const int step = optimization_barrier(lane_id()) * SHARE;
    float total[SHARE], term[SHARE];
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      load_vector<SHARE>(term, &rows[slot][warp][step]);
#pragma unroll
      for (int k = 0; k < SHARE; ++k) total[k] = warp ? total[k] + term[k] : term[k];
    }
    const TileBounds bounds = at.work.bounds(chunk);
    float* target = partials.at<float>(at.work.batch * at.work.channel_tiles + at.work.channel_tile, state) +
                    (i64(chunk) * CHUNK - at.p.window_start + step);
    if (At::ARE_PLAIN || (step >= bounds.low && step + SHARE <= bounds.high)) {
      store_words<SHARE>(target, to_vector<f32, SHARE>(total).word);
    } else {
#pragma unroll
      for (int k = 0; k < SHARE; ++k)
        if (step + k >= bounds.low && step + k < bounds.high) target[k] = total[k];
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

  DEVICE void add(int state, u32, const Run& a, const Run& b) {
    float value = 0.f;
#pragma unroll
    for (int i = 0; i < STEPS; ++i) value = fmaf(a[i], b[i], value);
    add(state, value);
  }

  template <class At>
  DEVICE void flush(const At&, const Array&, int, int, u32) {}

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

  template <class At, class Visit>
  DEVICE void for_each_input(const At& at, int chunk, Visit visit) {
    visit(u, at(U, chunk)), visit(delta, at(DELTA, chunk)), visit(dy, at(Y, chunk));
    if (GATED) visit(z, at(Z, chunk));
  }

  template <class At>
  DEVICE void fetch(const At& at, int chunk) {
    for_each_input(at, chunk, [](auto& tile, const TileView& view) { tile.fetch(view); });
  }

  template <class At>
  DEVICE void prefetch(const At& at, int chunk) {
    for_each_input(at, chunk, [](auto& tile, const TileView& view) { tile.prefetch(view); });
  }

  template <class At>
  DEVICE void store(const At& at, int chunk) {
    u.store(at(DU, chunk)), delta.store(at(DDELTA, chunk));
    if (GATED) z.store(at(DZ, chunk));
  }
};

struct Shared {
  WorkRange work;
  Mbarrier written[SLOTS];  // by all threads
  Stage stages[STAGES];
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

DEVICE void differentiate_state(Shared& shared, Runs& runs, int first_state, int state_in_group, u32 slot) {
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
  shared.dC.add(state, slot, h, runs.dy);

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
  shared.dA.add(state, dA);
  shared.dB.add(state, slot, dh, runs.drive);
}

template <class At>
DEVICE void start_runs(const At& at, Shared& shared, Stage& stage, Runs& runs, int chunk) {
  const Params& p = at.p;
  Run gate;
  stage.delta.read(runs.dt, at(DELTA, chunk));
  to_steps(runs.dt, p, at(DELTA, chunk), shared.bias[own_row()]);
  runs.elapsed = pinned(sum(runs.dt));
  stage.u.read(runs.drive, at(U, chunk));
  stage.dy.read(runs.dy, at(Y, chunk));
  if (GATED) stage.z.read(gate, at(Z, chunk));
#pragma unroll
  for (int i = 0; i < STEPS; ++i) {
    if (GATED) runs.dy[i] *= silu(gate[i]);
    runs.y[i] = shared.skip[own_row()] * runs.drive[i];
    runs.drive[i] *= runs.dt[i];
    if (At::ARE_PLAIN) runs.drive[i] = pinned(runs.drive[i]);
    runs.ddrive[i] = runs.drate[i] = 0.f;
  }
}

// A result's misalignment may differ from its input's, hence the warp's barrier between reading and writing a tile.
template <class At>
DEVICE void finish_runs(const At& at, Shared& shared, Stage& stage, Runs& runs, int chunk) {
  const Params& p = at.p;
  Run input, result;
  if (GATED) {
    stage.z.read(input, at(Z, chunk));
    stage.dy.read(result, at(Y, chunk));
#pragma unroll
    for (int i = 0; i < STEPS; ++i) result[i] *= runs.y[i] * silu_slope(input[i], sigmoid(input[i]));
    __syncwarp();
    stage.z.write(result, at(DZ, chunk));
  }

  stage.u.read(input, at(U, chunk));
  float dskip = 0.f;
  Run& ddelta = runs.drate;
#pragma unroll
  for (int i = 0; i < STEPS; ++i) {
    result[i] = fmaf(runs.ddrive[i], runs.dt[i], shared.skip[own_row()] * runs.dy[i]);
    ddelta[i] = fmaf(runs.ddrive[i], input[i], LN_2 * runs.drate[i]);
    dskip = fmaf(runs.dy[i], input[i], dskip);
  }
  __syncwarp();
  stage.u.write(result, at(DU, chunk));

  if (p.softplus) {
    stage.delta.read(input, at(DELTA, chunk));
#pragma unroll
    for (int i = 0; i < STEPS; ++i) ddelta[i] *= sigmoid(input[i] + shared.bias[own_row()]);
  }
  const TileView view = at(DDELTA, chunk);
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

// Adds up the rows of the block's turn-th state, counted through all its chunks.
template <class At>
DEVICE void flush(const At& at, Shared& shared, u32 turn) {
  const u32 place = (turn + threadIdx.x / WARP) % WARPS, states = at.p.states;
  if (place != 0 && place != WARPS / 2) return;
  const int chunk = at.work.end_chunk - 1 - turn / states, state = turn % states;
  if (place == 0) shared.dB.flush(at, at.p.dB, chunk, state, turn % SLOTS);
  if (place == WARPS / 2) shared.dC.flush(at, at.p.dC, chunk, state, turn % SLOTS);
}

template <class At>
DEVICE void mainloop(const At& at, Shared& shared) {
  const WorkRange& work = shared.work;
  const auto stage = [&](int chunk) -> Stage& { return shared.stages[u32(chunk) % STAGES]; };
  u32 turn = 0;
  for (int chunk = work.end_chunk - 1;; --chunk) {
    await_tiles();
    if (chunk + 1 < work.end_chunk) stage(chunk + 1).store(at, chunk + 1);
    if (chunk < work.first_chunk) break;
    if (STAGES == 1 && chunk + 1 < work.end_chunk) __syncthreads(), stage(chunk).fetch(at, chunk), await_tiles();

    Runs runs;
    start_runs(at, shared, stage(chunk), runs, chunk);
    const int next = chunk > work.first_chunk ? chunk - 1 : -1;
    const auto release = [&] {
      if (next >= 0) STAGES == 1 ? stage(next).prefetch(at, next) : stage(next).fetch(at, next);
    };
    const auto differentiate = [&](int first_state, int count) {
#pragma unroll 1
      for (int state_in_group = 0; state_in_group < count; ++state_in_group, ++turn) {
        // A warp flushes before it arrives, so this also tells that the slot for these rows is free.
        const int earlier = turn - FLUSH_LAG;
        if (earlier >= 0) shared.written[u32(earlier) % SLOTS].wait(u32(earlier) / SLOTS), flush(at, shared, earlier);
        differentiate_state(shared, runs, first_state, state_in_group, turn % SLOTS);
        shared.written[turn % SLOTS].arrive();
      }
    };
    for_each_group(at, shared.matrices, chunk, next, release, differentiate);
    __syncwarp();  // every lane has read what this replaces
    if (next >= 0) fetch_entering(at.p, work, shared.entering, next);
    finish_runs(at, shared, stage(chunk), runs, chunk);
  }
#pragma unroll 1
  for (u32 left = min(turn, u32(FLUSH_LAG)); left > 0; --left) flush(at, shared, turn - left);
}

// A chunk is the interval between checkpoints, or else the whole row.
KERNEL(THREADS, BLOCKS_PER_SM, Params) {
  Shared& shared = shared_memory<Shared>();
  const WorkRange& work = shared.work;
  if (threadIdx.x < SLOTS) shared.written[threadIdx.x].init(THREADS);
  shared.work.find(p);

  const Views<false> at{p, work};
  if (const int last = work.end_chunk - 1; last >= work.first_chunk) {
    shared.stages[u32(last) % STAGES].fetch(at, last);
    shared.matrices.fetch(at, last, 0), fetch_entering(p, work, shared.entering, last);
  }
  const float skip = own_value(p, p.D, work), bias = own_value(p, p.bias, work);
  load_rates(p, work, shared.rates);
  if (own_time_lane() == 0) {
    shared.skip[own_row()] = skip, shared.bias[own_row()] = bias;
    shared.dskip[own_row()] = shared.dbias[own_row()] = 0.f;
  }
  load_carried(p, work, shared.gradients, -1);
  shared.matrices.start(p, work);
  shared.dA.start(), shared.dB.start(), shared.dC.start();

  if (work.is_plain()) mainloop(Views<true>{p, work}, shared);
  else mainloop(at, shared);

  if (p.outgoing && work.segment == 0) shared.gradients.store(p, work, p.outgoing, work.sequence);
  shared.dA.finish(p, work, p.dA), shared.dB.finish(p, work, p.dB), shared.dC.finish(p, work, p.dC);
  if (threadIdx.x < work.rows) {
    float& dskip = *p.dD.at<float>(work.partial(p), 0, work.channel + threadIdx.x);
    float& dbias = *p.dbias.at<float>(work.partial(p), 0, work.channel + threadIdx.x);
    dskip = shared.dskip[threadIdx.x] + (p.adds_to_partials ? dskip : 0.f);
    dbias = shared.dbias[threadIdx.x] + (p.adds_to_partials ? dbias : 0.f);
  }
}
