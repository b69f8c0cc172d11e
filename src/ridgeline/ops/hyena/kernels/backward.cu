// The backward pass of the gated filters and of the whole block, in one walk from the last step to the first.
//
// A warp has one channel. From the staged tile it computes the streams and the filter's output again, and replaces the
// tile by its gradient. The weights' gradients stay in registers until the walk ends, and reduction.cu adds up the workers'
// parts. The filter's output is GATED by x2, and its input is x1 times v if it is VALUED. With STATES_ONLY a modal
// filter gives only its initial state's gradient, or what each worker hands to those before it.
#include "tile_load_store.cuh"
#include "short_filter_backward.cuh"
#if MODAL
#include "modal_backward.cuh"
#else
#include "fir_backward.cuh"
#endif

constexpr int SCHEDULERS = 4;

struct Shared {
  Mover::Scratch mover;
  Stops stops;
  u32 worker;  // registers are scarce
  struct Warp {
    Adjoint::Scratch inner;
    ShortAdjoint::Scratch streams;
    u32 offsets[INPUTS];  // of its tiles in a stage
  } warps[WARPS];
};

struct Worker {
  const Gradients& p;
  const Mover& mover;
  Shared::Warp* own;
  const int channel;
  Adjoint inner{p, channel, &own->inner};
  ShortAdjoint streams{p, channel, &own->streams};

  DEVICE T* tile(int index, int slot) const {
    return mover.stage(index) + (CHANNEL_LAST ? own->offsets[slot] : Mover::offset(0, slot));
  }

  // Returns a bit for each held step that is padding or lies outside the sequence.
  DEVICE u32 dropped_steps(const Stop& stop) const {
    u32 dropped = 0;
    const int first = opaque(held_step(0));
    const i64 batch = stop.batch, time = stop.time;
#pragma unroll
    for (int i = 0; i < HELD; ++i) dropped |= u32(!stop.place().holds(first + held_offset(i))) << i;
    if (!p.mask) return dropped;
#pragma unroll
    for (int i = 0; i < HELD; ++i)
      if (!(dropped >> i & 1)) dropped |= u32(!p.is_token(batch, time + first + held_offset(i))) << i;
    return dropped;
  }

  static DEVICE void drop(float (&values)[HELD], u32 dropped) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) values[i] = dropped >> i & 1 ? 0.f : values[i];
  }

  static DEVICE void multiply(float (&product)[HELD], const float (&a)[HELD], const float (&b)[HELD]) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) product[i] = a[i] * b[i];
  }

  // A stream that is absent is 1. The halo is read from the tile `before`, and dropped unless the sequence `continues`.
  DEVICE void form(float (&stream)[HELD], int index, int slot, bool continues, int before) const {
    if (is_read(slot)) return streams.apply(stream, slot, tile(index, slot), tile(before, slot), continues);
#pragma unroll
    for (int i = 0; i < HELD; ++i) stream[i] = 1.f;
  }

  DEVICE void form(float (&stream)[HELD], int index, int slot, bool continues) const {
    form(stream, index, slot, continues, index + 1);
  }

  // Makes a tile zero outside its sequence, which is all that a plain one needs.
  DEVICE void approach(int index, const Stop& stop) {
    if (stop.role != NONE && stop.is_edge) mover.trim(index, stop);
    if (stop.role == NONE || !(MASKS_INPUT || (HALO > 0 && stop.start < 0))) return;
#pragma unroll
    for (int slot = 0; slot < STREAMS; ++slot) streams.mend(stop, slot, tile(index, slot));
    __syncwarp();
  }

  // The first steps of the tile before lack their own halo, which is still being moved, but the filter does not reach
  // back that far.
  DEVICE void remember(int index, const Stop& stop) {
#if !MODAL
    float x1[HELD], v[HELD], u[HELD];
    form(x1, index, KEY_SLOT, false, index), form(v, index, VALUE_SLOT, false, index);
    multiply(u, x1, v);
    if (stop.is_edge) drop(u, dropped_steps(stop));
    inner.remember(stop, u);
#endif
  }

  DEVICE void differentiate(int index, const Stop& stop, const Stop& before) {
#if !MODAL
    if (stop.opens) inner.forget();
    else remember(index + 1, before);
#endif
    float x1[HELD], v[HELD], x2[HELD], dy[HELD], u[HELD], g[HELD], y[HELD], du[HELD];
    form(x1, index, KEY_SLOT, !stop.opens), form(v, index, VALUE_SLOT, !stop.opens);
    form(x2, index, GATE_SLOT, !stop.opens);
    load_held(dy, tile(index, OUTPUT_SLOT));
    const u32 dropped = stop.is_edge ? dropped_steps(stop) : 0;
    multiply(u, x1, v), multiply(g, dy, x2);
    if (stop.is_edge) drop(u, dropped), drop(g, dropped);
    inner.apply(index, stop, u, g, y, du);
    if (STATES_ONLY) return;

    // What is cheap to get again, or has no room, holds no registers while the filter runs.
    load_held(dy, tile(index, OUTPUT_SLOT));
    if (SHORT_TAPS == 0 || IS_CROWDED) form(x1, index, KEY_SLOT, !stop.opens);
    if (SHORT_TAPS == 0 || (IS_CROWDED && MODAL)) form(v, index, VALUE_SLOT, !stop.opens);
    multiply(x2, dy, y), multiply(g, du, v), multiply(u, du, x1);
    if (stop.is_edge) drop(x2, dropped), drop(g, dropped), drop(u, dropped);
    if (GATED) streams.pull_back(stop, dropped, x2, GATE_SLOT, tile(index, GATE_SLOT));
    streams.pull_back(stop, dropped, g, KEY_SLOT, tile(index, KEY_SLOT));
    if (VALUED) streams.pull_back(stop, dropped, u, VALUE_SLOT, tile(index, VALUE_SLOT));
  }

  DEVICE void take(int index, Stops& stops) {
    // Pinned anew for each tile, or every address that comes from it would hold a register for good.
    if (WARPS > 1) own = pinned_shared(own), inner.scratch = &own->inner, streams.scratch = &own->streams;
    if (index >= -1) approach(index + 1, stops[index + 1]);
    if (index < 0) return;
    // Plain tiles are compiled without the checks.
    if (stops[index].is_plain) differentiate(index, stops[index].as_plain(), Stop{2 * TILE});
    else if (stops[index].role < HISTORY) differentiate(index, stops[index], stops[index + 1]);
  }
};

KERNEL(THREADS, RESIDENT_BLOCKS, Gradients) {
  // Bands vary fastest, so that the blocks in flight read whole rows of channel-last input between them.
  const u32 bands = ceil_div(p.channels, BAND);
  const int band = blockIdx.x % bands * BAND;
  if (p.summarise && blockIdx.x < bands) return;

  Shared& shared = shared_memory<Shared>();
  Stops& stops = shared.stops;
  // After a shuffle the compiler knows that it is the same in all lanes.
  const int member = WARPS == 1 ? 0 : __shfl_sync(ALL_LANES, int(threadIdx.x) / WARP, 0);
  const int channel = band + member;
  const bool exists = channel < int(p.channels);
  Mover mover{p, band, shared.mover};
  Worker worker{p, mover, shared.warps + member, channel};
  const auto walk = [&] { return Walk{p, band, shared.worker}; };
  mover.prepare();
  if (lane_id() < INPUTS) worker.own->offsets[lane_id()] = Mover::offset(member, lane_id());
  if (threadIdx.x == 0) shared.worker = blockIdx.x / bands, stops[0] = walk().first();
  __syncthreads();
  if (exists) worker.inner.prepare(walk(), stops[0]), worker.streams.prepare();

  // Where moving and computing touch different tiles, half of each scheduler's warps move last, so the two overlap.
  const int moving_phase = Mover::IS_INDEPENDENT ? (member & SCHEDULERS) != 0 : 0;
#pragma unroll 1
  for (int turn = -2 * Mover::AHEAD;; ++turn) {
    const int index = turn >> 1, phase = turn & 1;
    if (phase == moving_phase) {
      mover.advance(index, stops);
      const int coming = index + Mover::AHEAD;
      if (exists && stops.is_fetched(coming)) worker.inner.fetch(coming, stops[coming]);
      commit_copies();
      await_copies<Mover::AHEAD - 1>();
    } else {
      if (threadIdx.x == 0) stops[index + Mover::AHEAD + 1] = walk().next(stops[index + Mover::AHEAD]);
      if (exists) worker.take(index, stops);
    }
    if (phase == 0 && Mover::IS_INDEPENDENT) continue;
    __syncthreads();
    if (phase == 1 && index >= 0 && stops[index].role >= HISTORY) break;
  }
  await_copies<0>();
  if (exists) worker.inner.finish(walk()), worker.streams.finish(walk());
}
