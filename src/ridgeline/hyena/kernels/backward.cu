// The backward pass of the gated filters and of the whole block, in one walk from the last step to the first.
//
// A warp has one channel. From the staged tile it computes the streams and the filter's output again, and replaces the
// tile by its gradient. The weights' gradients stay in registers until the walk ends, and fold.cu adds up the workers'
// parts. The filter's output is GATED by x2, and its input is x1 times v if it is VALUED.
#include "movers.cuh"
#include "short_adjoint.cuh"
#if MODAL
#include "modal_adjoint.cuh"
#else
#include "fir_adjoint.cuh"
#endif

using Kept = Choose<SAME<T, bf16> && (MODAL || BLOCKS > 2), bf16, f32>::Type;  // x1 and v while the filter runs

struct Shared {
  Mover::Scratch mover;
  Stops stops;
  struct Warp {
    Adjoint::Scratch inner;
    ShortAdjoint::Scratch streams;
  } warps[WARPS];
};

struct Worker {
  const Gradients& p;
  const Mover& mover;
  const int member;  // of the band
  Adjoint inner;
  ShortAdjoint streams;
  Offsets offsets{};

  DEVICE T* tile(int index, int slot) const { return mover.stage(index) + offsets.of[slot]; }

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

  // A stream that is absent is 1.
  DEVICE void form(float (&stream)[HELD], int index, int slot, bool continues) const {
    if (is_read(slot)) return streams.apply(stream, slot, tile(index, slot), continues ? tile(index + 1, slot) : nullptr);
#pragma unroll
    for (int i = 0; i < HELD; ++i) stream[i] = 1.f;
  }

  DEVICE void approach(int index, const Stop& stop) {
    offsets = mover.offsets(member);
    if (stop.role == NONE || !(MASKS_INPUT || (HALO > 0 && stop.start < 0))) return;
#pragma unroll
    for (int slot = 0; slot < STREAMS; ++slot) streams.mend(stop, slot, tile(index, slot));
    __syncwarp();
  }

  // The first steps of the tile before lack their own halo, but the filter does not reach back that far.
  DEVICE void remember(int index, const Stop& stop) {
#if !MODAL
    float x1[HELD], v[HELD], u[HELD];
    form(x1, index, KEY_SLOT, false), form(v, index, VALUE_SLOT, false);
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
    const Vector<Kept, HELD> kept[2] = {to_vector<Kept, HELD>(x1), to_vector<Kept, HELD>(v)};
    inner.apply(index, stop, u, g, y, du);
    if (STATES_ONLY) return;

    // Registers are scarce, so what is still in shared memory is read again.
    load_held(dy, tile(index, OUTPUT_SLOT));
#pragma unroll
    for (int i = 0; i < HELD; ++i) x1[i] = kept[0][i], v[i] = kept[1][i];
    if (SHORT_TAPS == 0) form(x1, index, KEY_SLOT, false), form(v, index, VALUE_SLOT, false);
    multiply(x2, dy, y), multiply(g, du, v), multiply(u, du, x1);
    if (stop.is_edge) drop(x2, dropped), drop(g, dropped), drop(u, dropped);
    if (GATED) streams.pull_back(stop, dropped, x2, GATE_SLOT, tile(index, GATE_SLOT));
    streams.pull_back(stop, dropped, g, KEY_SLOT, tile(index, KEY_SLOT));
    if (VALUED) streams.pull_back(stop, dropped, u, VALUE_SLOT, tile(index, VALUE_SLOT));
  }
};

KERNEL(THREADS, RESIDENT_BLOCKS, Gradients) {
  // Bands vary fastest, so that the blocks in flight read whole rows of channel-last input between them.
  const u32 bands = ceil_div(p.channels, BAND);
  const i64 band = i64(blockIdx.x % bands) * BAND;
  const Walk walk{p, band, blockIdx.x / bands};
  if (p.summarise && walk.worker == 0) return;

  Shared& shared = shared_memory<Shared>();
  Stops& stops = shared.stops;
  // After a shuffle the compiler knows that it is the same in all lanes.
  const int member = WARPS == 1 ? 0 : __shfl_sync(ALL_LANES, int(threadIdx.x) / WARP, 0);
  const i64 channel = band + member;
  const bool exists = channel < p.channels;
  Mover mover{p, band, shared.mover};
  Shared::Warp& own = WARPS == 1 ? shared.warps[0] : *pinned_shared(shared.warps + member);
  Worker worker{p, mover, member, {p, channel, own.inner}, {p, channel, own.streams}};
  mover.prepare();
  if (threadIdx.x == 0) stops[0] = walk.first();
  __syncthreads();
  if (exists) worker.inner.prepare(walk, stops[0]), worker.streams.prepare();

#pragma unroll 1
  for (int index = -Mover::AHEAD;; ++index) {
    mover.advance(index, stops);
    if (exists && stops.is_fetched(index + Mover::AHEAD)) worker.inner.fetch(index + Mover::AHEAD, stops[index + Mover::AHEAD]);
    commit_copies();
    await_copies<Mover::AHEAD - 1>();
    __syncthreads();
    if (index >= 0 && stops[index].role >= HISTORY) break;
    if (threadIdx.x == 0) stops[index + Mover::AHEAD + 1] = walk.next(stops[index + Mover::AHEAD]);
    if (exists && index >= -1) worker.approach(index + 1, stops[index + 1]);
    if (exists && index >= 0) {
      if (stops[index].is_plain) worker.differentiate(index, Stop::plain(), Stop::plain());  // compiled without the checks
      else worker.differentiate(index, stops[index], stops[index + 1]);
    }
    __syncthreads();
  }
  await_copies<0>();
  if (exists) worker.inner.finish(walk), worker.streams.finish(walk);
}
