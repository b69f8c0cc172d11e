// Mamba's selective scan, h = exp(dt * A) * h + dt * B * u and y = (C . h + D * u) * silu(z), as a chunked parallel
// scan (reduce, then scan).
//
// A thread holds STEPS consecutive steps of one channel in registers and takes the states one after another. For each,
// it runs its steps from zero, a warp scan over the lanes of its channel gives the state that enters its run, and it
// runs them again from there. Each exponential is computed once, and they are what bounds the time. The next chunk is
// copied while this one is scanned.
#include "scan.cuh"

struct Shared {
  WorkRange work;
  Activations<U_LAST> u, y;
  Activations<DELTA_LAST> delta;
  Activations<Z_LAST> z;
  Matrices matrices;
  Table rates, states;
};

// What a thread knows of its run across the states.
struct Runs {
  Run dt, drive, y;  // drive is dt * u
  float elapsed;
  float* checkpoint;  // of the run's start, or null
};

// One state of one run, in two halves. The first is bound by the exponentials and the second by the shuffles'
// latency, so each state's first half is issued together with the second half of the state before it.
struct Pass {
  Run decay, input;
  float carried, run_decay, from_zero;

  DEVICE void begin(Shared& shared, const Runs& runs, int first_state, int state_in_group) {
    const float rate = shared.rates[first_state + state_in_group];
    carried = shared.states[first_state + state_in_group];
    shared.matrices.b.read(input, first_state, state_in_group);
    run_decay = fast_exp2(rate * runs.elapsed);
    from_zero = own_time_lane() == 0 ? carried : 0.f;
#pragma unroll
    for (int i = 0; i < STEPS; ++i) {
      decay[i] = fast_exp2(rate * runs.dt[i]);
      input[i] *= runs.drive[i];
      from_zero = fmaf(decay[i], from_zero, input[i]);
    }
  }

  DEVICE void end(Shared& shared, Runs& runs, int first_state, int state_in_group, bool exists = true) {
    Run c;
    const float leaving = scan_lanes<1>(run_decay, from_zero);
    float h = from_previous_lane<1>(leaving, carried);
    if (runs.checkpoint && exists) runs.checkpoint[first_state + state_in_group] = h;
    shared.matrices.c.read(c, first_state, state_in_group);
#pragma unroll
    for (int i = 0; i < STEPS; ++i) {
      h = fmaf(decay[i], h, input[i]);
      runs.y[i] = fmaf(c[i], h, runs.y[i]);
    }
    if (own_time_lane() == LANES_PER_CHANNEL - 1) shared.states[first_state + state_in_group] = leaving;
  }
};

// An odd count is made up with a state whose A, B and C are zero. `between` hears every other state but the last.
template <class Between>
DEVICE void scan_group(Shared& shared, Runs& runs, int first_state, int count, Between between) {
  Pass even, odd;
  even.begin(shared, runs, first_state, 0);
  int state_in_group = 0;
#pragma unroll 1
  for (; state_in_group + 2 < count; state_in_group += 2) {
    between(first_state + state_in_group);
    odd.begin(shared, runs, first_state, state_in_group + 1), even.end(shared, runs, first_state, state_in_group);
    even.begin(shared, runs, first_state, state_in_group + 2), odd.end(shared, runs, first_state, state_in_group + 1);
  }
  state_in_group =
      optimization_barrier(state_in_group);  // or the compiler would merge the next line's start into the loop's end
  odd.begin(shared, runs, first_state, state_in_group + 1), even.end(shared, runs, first_state, state_in_group);
  odd.end(shared, runs, first_state, state_in_group + 1, state_in_group + 1 < count);
}

DEVICE float* checkpoint_of_run(const Params& p, const WorkRange& work, int chunk) {
  if (!p.checkpoints) return nullptr;
  const i64 time = i64(chunk) * CHUNK + own_time_lane() * STEPS;
  if (time % INTERVAL || time < work.start || time >= work.end || own_row() >= work.rows) return nullptr;
  return p.checkpoints.at<float>(work.batch, time / INTERVAL) + (work.channel + own_row()) * p.states;
}

template <class At>
DEVICE void fetch(const At& at, Shared& shared, int chunk) {
  shared.u.fetch(at(U, chunk)), shared.delta.fetch(at(DELTA, chunk));
}

template <class At>
DEVICE void mainloop(const At& at, Shared& shared, float skip, float bias) {
  const Params& p = at.p;
  const WorkRange& work = shared.work;
  // The gate arrives while its chunk is scanned, and is applied at the start of the next turn.
  Runs runs;
  for (int chunk = work.first_chunk;; ++chunk) {
    await_tiles();
    if (chunk > work.first_chunk) {
      Run gate;
      if (GATED) shared.z.read(gate, at(Z, chunk - 1));
#pragma unroll
      for (int i = 0; i < STEPS && GATED; ++i) runs.y[i] *= silu(gate[i]);
      shared.y.write(runs.y, at(Y, chunk - 1));
    }
    if (chunk == work.end_chunk) break;

    shared.delta.read(runs.dt, at(DELTA, chunk));
    shared.u.read(runs.drive, at(U, chunk));
    to_steps(runs.dt, p, at(DELTA, chunk), bias);
#pragma unroll
    for (int i = 0; i < STEPS; ++i) runs.y[i] = skip * runs.drive[i], runs.drive[i] *= runs.dt[i];
    runs.elapsed = pinned(sum(runs.dt));
    runs.checkpoint = checkpoint_of_run(p, work, chunk);

    const int next = chunk + 1 < work.end_chunk ? chunk + 1 : -1;
    const auto move = [&] {
      if (GATED) shared.z.fetch(at(Z, chunk));
      if (next >= 0) fetch(at, shared, next);
      if (chunk > work.first_chunk) shared.y.store(at(Y, chunk - 1));
    };
    // Moving tiles is all latency. So a scheduler's warps do it at different states, while the others scan.
    constexpr bool STAGGERS = At::ARE_PLAIN && WARPS > WARP_SCHEDULERS;
    const int moving_state = threadIdx.x / (WARP_SCHEDULERS * WARP) * (GROUP / 4);
    const auto scan = [&](int first_state, int count) {
      scan_group(shared, runs, first_state, count, [&](int state) {
        if (STAGGERS && state == moving_state) move();
      });
    };
    for_each_group(at, shared.matrices, chunk, next, [&] { STAGGERS ? void() : move(); }, scan);
  }
  __syncthreads();
  if (work.first_chunk < work.end_chunk) shared.y.store(at(Y, work.end_chunk - 1));
}

KERNEL(THREADS, BLOCKS_PER_SM, Params) {
  Shared& shared = shared_memory<Shared>();
  const WorkRange& work = shared.work;
  shared.work.find(p);

  const Views<false> at{p, work};
  if (work.first_chunk < work.end_chunk)
    fetch(at, shared, work.first_chunk), shared.matrices.fetch(at, work.first_chunk, 0);
  const float skip = own_value(p, p.D, work), bias = own_value(p, p.bias, work);
  load_rates(p, work, shared.rates);
  load_carried(p, work, shared.states, 1);
  shared.matrices.start(p, work);

  if (work.is_plain()) mainloop(Views<true>{p, work}, shared, skip, bias);
  else mainloop(at, shared, skip, bias);
  if (p.outgoing && work.segment == p.segments - 1) shared.states.store(p, work, p.outgoing, work.sequence);
}
