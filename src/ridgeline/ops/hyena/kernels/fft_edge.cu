// The outermost pass of a multi-pass (Cooley-Tukey) FFT. It splits windows that are too long for a thread block into
// RADIX segments in a workspace plane of fp32 pairs, or if INVERSE merges them back into the tensor. A thread has one
// point of every segment, so nothing is exchanged.
//
// POINTS, unless 0, is that of `Params`, and promises contiguous time or CHANNEL_LAST. With HALF, the second half of
// every window is empty.
#include "windows.cuh"

constexpr int THIRDS = RADIX % 3 ? 1 : 3;
constexpr int HALVINGS = RADIX / THIRDS;
// Adjacent channels of a block, and of a warp. With 8, its 4 adjacent points still fill a sector of the plane.
constexpr int TILE_CHANNELS = CHANNEL_LAST ? 32 : 1, WARP_TILE_CHANNELS = CHANNEL_LAST ? 8 : 1;

struct Params {
  Signal signal;
  Array plane;  // (row and part, segment and point)
  Chunk chunk;
  i64 points;  // of a segment
  i64 parts;   // rows of the plane that are added up for each window
  Divisor channel_tiles, runs;
};

DEVICE void transform_thirds(Complex* x) {
  constexpr Level LEVEL{true, 0};
#pragma unroll
  for (int i = 0; i < HALVINGS; ++i) {
    const Complex given[3] = {x[i], x[i + HALVINGS], x[i + 2 * HALVINGS]};
#pragma unroll
    for (int to = 0; to < 3; ++to) {
      Complex sum{};
#pragma unroll
      for (int from = 0; from < 3; ++from)
        sum = sum.plus_product(given[from],
                               half_turns(INVERSE ? -2 * to * LEVEL.angle(from) : 2 * from * LEVEL.angle(to)));
      x[i + to * HALVINGS] = sum;
    }
  }
}

KERNEL(THREADS, BLOCKS_PER_SM, Params) {
  constexpr int WARP_POINTS = WARP / WARP_TILE_CHANNELS, SIDE_BY_SIDE = TILE_CHANNELS / WARP_TILE_CHANNELS;
  u32 index = blockIdx.x;
  const u32 warp = threadIdx.x / WARP, channel_tile = CHANNEL_LAST ? p.channel_tiles.take(index) : 0;
  const u32 point =
      p.runs.take(index) * (THREADS / TILE_CHANNELS) + warp / SIDE_BY_SIDE * WARP_POINTS + lane_id() % WARP_POINTS;
  const u32 channel =
      CHANNEL_LAST ? channel_tile * TILE_CHANNELS + warp % SIDE_BY_SIDE * WARP_TILE_CHANNELS + lane_id() / WARP_POINTS
                   : p.channel_tiles.take(index);
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (channel >= p.chunk.channels) return;

  const Window window = p.chunk.at(index, channel);
  const i64 points = POINTS ? POINTS : p.points;
  const Steps<ELEMENT, RADIX, POINTS && !CHANNEL_LAST, HALF> steps{p.signal, window, point, u32(points)};
  const auto cell = [&](int part, int segment) -> Complex& {
    return reinterpret_cast<Complex*>(p.plane.at<float>(window.row * p.parts + part))[point + segment * points];
  };
  const auto splitter = [](int third) { return Splitter<HALVINGS>::at(Level{THIRDS > 1, 0}.angle(third)); };
  Complex x[RADIX];

#if INVERSE
#pragma unroll
  for (int i = 0; i < RADIX; ++i) x[i] = cell(0, i);
#pragma unroll 1
  for (int part = 1; part < p.parts; ++part)
#pragma unroll
    for (int i = 0; i < RADIX; ++i) x[i] = x[i] + cell(part, i);
  const auto factor = steps.load_factor();
#pragma unroll
  for (int third = 0; third < THIRDS; ++third) splitter(third).merge(x + third * HALVINGS);
  if (THIRDS > 1) transform_thirds(x);
  steps.apply_factor(x, factor);
  steps.write(x);
#else
  steps.read<true>(x);
  if (THIRDS > 1) transform_thirds(x);
#pragma unroll
  for (int third = 0; third < THIRDS; ++third) splitter(third).split(x + third * HALVINGS);
#pragma unroll
  for (int i = 0; i < RADIX; ++i) cell(0, i) = x[i];
#endif
}
