// Fused backward pass of the gated convolutions and of the Hyena block: all gradients in one sweep from the last step
// to the first, with the forward values recomputed. CTAs are persistent, and tile_scheduler.cuh gives them their tiles.
//
// A warp has one channel. From the staged tile it computes the streams and the filter's output again, and replaces the
// tile by its gradient. The weights' gradients stay in registers until the end, and reduction.cu adds the CTAs' partial
// sums. The filter's output is GATED by x2, and its input is x1 times v if it is VALUED. With STATES_ONLY a modal
// filter gives only its initial state's gradient, or the aggregate that each CTA hands to those before it.
#include "tile_load_store.cuh"
#include "short_filter_backward.cuh"
#if MODAL
#include "modal_backward.cuh"
#else
#include "fir_backward.cuh"
#endif

struct Shared {
  TileLoadStore::Scratch load_store;
  TileInfoRing infos;
  u32 cta;  // registers are scarce
  struct Warp {
    FilterBackward::Scratch inner;
    ShortFilterBackward::Scratch streams;
    u32 offsets[INPUTS];  // of its tiles in a stage
  } warps[WARPS];
};

struct WarpBackward {
  const BackwardParams& p;
  const TileLoadStore& load_store;
  Shared::Warp* own;
  const int channel;
  FilterBackward inner{p, channel, &own->inner};
  ShortFilterBackward streams{p, channel, &own->streams};

  DEVICE T* tile(int index, int slot) const {
    return load_store.stage(index) + (CHANNEL_LAST ? own->offsets[slot] : TileLoadStore::offset(0, slot));
  }

  DEVICE u32 dropped_of(const TileInfo& info) const {
    const int first = optimization_barrier(held_step(0));
    return dropped_steps(p, info.bounds(), info.batch, info.time, first);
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
  DEVICE void approach(int index, const TileInfo& info) {
    if (info.role != NONE && info.is_edge) load_store.trim(index, info);
    if (info.role == NONE || !(MASKS_INPUT || (HALO > 0 && info.start < 0))) return;
#pragma unroll
    for (int slot = 0; slot < STREAMS; ++slot) streams.mend(info, slot, tile(index, slot));
    __syncwarp();
  }

  // The first steps of the tile before lack their own halo, which is still being moved, but the filter does not reach
  // back that far.
  DEVICE void remember(int index, const TileInfo& info) {
#if !MODAL
    float x1[HELD], v[HELD], u[HELD];
    form(x1, index, KEY_SLOT, false, index), form(v, index, VALUE_SLOT, false, index);
    multiply(u, x1, v);
    if (info.is_edge) drop(u, dropped_of(info));
    inner.remember(info, u);
#endif
  }

  DEVICE void differentiate(int index, const TileInfo& info, const TileInfo& before) {
#if !MODAL
    if (info.opens) inner.forget();
    else remember(index + 1, before);
#endif
    float x1[HELD], v[HELD], x2[HELD], dy[HELD], u[HELD], g[HELD], y[HELD], du[HELD];
    form(x1, index, KEY_SLOT, !info.opens), form(v, index, VALUE_SLOT, !info.opens);
    form(x2, index, GATE_SLOT, !info.opens);
    load_held(dy, tile(index, OUTPUT_SLOT));
    const u32 dropped = info.is_edge ? dropped_of(info) : 0;
    multiply(u, x1, v), multiply(g, dy, x2);
    if (info.is_edge) drop(u, dropped), drop(g, dropped);
    inner.apply(index, info, u, g, y, du);
    if (STATES_ONLY) return;

    // What is cheap to get again, or has no room, holds no registers while the filter runs.
    load_held(dy, tile(index, OUTPUT_SLOT));
    if (SHORT_TAPS == 0 || IS_CROWDED) form(x1, index, KEY_SLOT, !info.opens);
    if (SHORT_TAPS == 0 || (IS_CROWDED && MODAL)) form(v, index, VALUE_SLOT, !info.opens);
    multiply(x2, dy, y), multiply(g, du, v), multiply(u, du, x1);
    if (info.is_edge) drop(x2, dropped), drop(g, dropped), drop(u, dropped);
    if (GATED) streams.backward(info, dropped, x2, GATE_SLOT, tile(index, GATE_SLOT));
    streams.backward(info, dropped, g, KEY_SLOT, tile(index, KEY_SLOT));
    if (VALUED) streams.backward(info, dropped, u, VALUE_SLOT, tile(index, VALUE_SLOT));
  }

  DEVICE void take(int index, TileInfoRing& infos) {
    // Pinned anew for each tile, or every address that comes from it would hold a register for good.
    if (WARPS > 1) own = pinned_shared(own), inner.scratch = &own->inner, streams.scratch = &own->streams;
    if (index >= -1) approach(index + 1, infos[index + 1]);
    if (index < 0) return;
    // Plain tiles are compiled without the checks.
    if (infos[index].is_plain) differentiate(index, infos[index].as_plain(), TileInfo{2 * TILE});
    else if (infos[index].role < HISTORY) differentiate(index, infos[index], infos[index + 1]);
  }
};

KERNEL(THREADS, BLOCKS_PER_SM, BackwardParams) {
  // Channel tiles vary fastest, so that the blocks in flight read whole rows of channel-last input between them.
  const u32 channel_tiles = ceil_div(p.channels, TILE_CHANNELS);
  const int first_channel = blockIdx.x % channel_tiles * TILE_CHANNELS;
  if (p.aggregates_only && blockIdx.x < channel_tiles) return;

  Shared& shared = shared_memory<Shared>();
  TileInfoRing& infos = shared.infos;
  // After a shuffle the compiler knows that it is the same in all lanes.
  const int local_channel = WARPS == 1 ? 0 : __shfl_sync(ALL_LANES, int(threadIdx.x) / WARP, 0);
  const int channel = first_channel + local_channel;
  const bool exists = channel < int(p.channels);
  TileLoadStore load_store{p, first_channel, shared.load_store};
  WarpBackward warp{p, load_store, shared.warps + local_channel, channel};
  const auto scheduler = [&] { return TileScheduler{p, first_channel, shared.cta}; };
  load_store.prepare();
  if (lane_id() < INPUTS) warp.own->offsets[lane_id()] = TileLoadStore::offset(local_channel, lane_id());
  if (threadIdx.x == 0) shared.cta = blockIdx.x / channel_tiles, infos[0] = scheduler().first();
  __syncthreads();
  if (exists) warp.inner.prepare(scheduler(), infos[0]), warp.streams.prepare();

  // Where moving and computing touch different tiles, half of each scheduler's warps move last, so the two overlap.
  const int moving_phase = TileLoadStore::IS_INDEPENDENT ? (local_channel & WARP_SCHEDULERS) != 0 : 0;
#pragma unroll 1
  for (int turn = -2 * TileLoadStore::PREFETCH_DISTANCE;; ++turn) {
    const int index = turn >> 1, phase = turn & 1;
    if (phase == moving_phase) {
      load_store.advance(index, infos);
      const int coming = index + TileLoadStore::PREFETCH_DISTANCE;
      if (exists && infos.is_fetched(coming)) warp.inner.fetch(coming, infos[coming]);
      cp_async_commit();
      cp_async_wait<TileLoadStore::PREFETCH_DISTANCE - 1>();
    } else {
      if (threadIdx.x == 0)
        infos[index + TileLoadStore::PREFETCH_DISTANCE + 1] =
            scheduler().next(infos[index + TileLoadStore::PREFETCH_DISTANCE]);
      if (exists) warp.take(index, infos);
    }
    if (phase == 0 && TileLoadStore::IS_INDEPENDENT) continue;
    __syncthreads();
    if (phase == 1 && index >= 0 && infos[index].role >= HISTORY) break;
  }
  cp_async_wait<0>();
  if (exists) warp.inner.finish(scheduler()), warp.streams.finish(scheduler());
}
