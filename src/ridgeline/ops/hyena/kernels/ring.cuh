// The tiles that a warp of time_contiguous.cu has in shared memory, and the gating round its filter.
#pragma once
#include "row.cuh"
#if MODAL
#include "modal.cuh"
#else
#include "fir.cuh"
#endif

constexpr int RING = STAGES * BURST;
constexpr int STAGED = TILE + (BATCH > 1 ? VECTOR : 0);  // the tiles of a batch keep their misalignment

struct Staged {
  T x1[STAGED], v[STAGED], gate[STAGED];
};

struct Shared {
  alignas(CACHE_LINE_BYTES) Staged ring[RING];
  Filter::Scratch scratch;
};

DEVICE void load_input(float (&u)[HELD], const Staged& staged) {
  load_held(u, staged.x1);
  if (!VALUED) return;
  float v[HELD];
  load_held(v, staged.v);
#pragma unroll
  for (int i = 0; i < HELD; ++i) u[i] *= v[i];
}

// Replaces the gate by the output. `dropped` has a bit for each held step that is to be zero.
DEVICE void store_output(Staged& staged, float (&y)[HELD], u32 dropped) {
  float gate[HELD];
  if (GATED) load_held(gate, staged.gate);
#pragma unroll
  for (int i = 0; i < HELD; ++i) y[i] = dropped >> i & 1 ? 0.f : GATED ? y[i] * gate[i] : y[i];
  store_held(staged.gate, y);
  __syncwarp();
}
