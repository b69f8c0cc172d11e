// A stable counting sort of (token, slot) pairs by their experts, in two launches. Each expert's rows start at a
// multiple of eight. A pair whose index names no expert gets no row.
//
// A CTA takes one expert, and each of its warps a stretch of all the pairs. The first launch counts. The second, with
// PLACES, adds up what comes before, gives out the rows, and writes the expert's tiles for grouped_gemm.cu.
//
// Parameters: PLACES, WARPS.
#include "arrays.cuh"

constexpr int THREADS = WARPS * WARP, AT_ONCE = 8;
constexpr int ROW_ALIGNMENT = 8, ROW_MULTIPLE = 32;  // as in grouped_gemm.cu
static_assert(WARPS <= WARP);

struct Params {
  Array indices;             // (pair)
  Array counts;              // (expert, warp), and last in each row their sum
  Array positions, sources;  // each pair's row or -1, and each row's token or -1
  Array tiles;
  i64 pairs, experts, capacity, stretch, tile_rows;
  Divisor top_k;
};

struct Shared {
  int counts[WARPS];
};

DEVICE int sum_of_warp(int value) {
#pragma unroll
  for (int lanes = 1; lanes < WARP; lanes *= 2) value += __shfl_xor_sync(ALL_LANES, value, lanes);
  return value;
}

DEVICE int divide_up(int a, int b) { return (a + b - 1) / b; }

// Calls `visit(pair, index, exists)` in all lanes, for the warp's pairs in order. Beyond the last pair, the index is
// -1.
template <class Visit>
DEVICE void for_own_pairs(const Params& p, Visit visit) {
  const int first = threadIdx.x / WARP * int(p.stretch), end = min(first + int(p.stretch), int(p.pairs));
  for (int start = first; start < end; start += AT_ONCE * WARP) {
    i64 indices[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const int pair = start + i * WARP + lane_id();
      indices[i] = pair < end ? p.indices.load_integer(pair) : -1;
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const int pair = start + i * WARP + lane_id();
      visit(pair, indices[i], pair < end);
    }
  }
}

DEVICE void count(const Params& p, int expert, int warp) {
  Shared& shared = shared_memory<Shared>();
  int own = 0;
  for_own_pairs(p, [&](int pair, i64 index, bool exists) {
    own += index == expert;
    if (expert == 0 && exists && (index < 0 || index >= p.experts)) *p.positions.at<int>(pair) = -1;
  });
  own = sum_of_warp(own);
  if (lane_id() == 0) shared.counts[warp] = *p.counts.at<int>(expert, warp) = own;
  __syncthreads();
  const int total = sum_of_warp(lane_id() < WARPS ? shared.counts[lane_id()] : 0);
  if (threadIdx.x == 0) *p.counts.at<int>(expert, WARPS) = total;
}

DEVICE void place(const Params& p, int expert, int warp) {
  const int lane = lane_id(), total = *p.counts.at<int>(expert, WARPS), tile_rows = p.tile_rows;
  int first_row = 0, first_tile = 0;
  for (int earlier = lane; earlier < expert; earlier += WARP) {
    const int rows = *p.counts.at<int>(earlier, WARPS);
    first_row += divide_up(rows, ROW_ALIGNMENT) * ROW_ALIGNMENT, first_tile += divide_up(rows, tile_rows);
  }
  first_row = sum_of_warp(first_row), first_tile = sum_of_warp(first_tile);
  int row = first_row + sum_of_warp(lane < warp ? *p.counts.at<int>(expert, lane) : 0);
  if (total > 0)
    for_own_pairs(p, [&](u32 pair, i64 index, bool) {
      const u32 matches = __ballot_sync(ALL_LANES, index == expert);
      if (index == expert) {
        const int own = *p.positions.at<int>(pair) = row + __popc(matches & (1u << lane) - 1);
        p.top_k.take(pair), *p.sources.at<int>(own) = pair;
      }
      row += __popc(matches);
    });

  const bool is_last = expert == int(p.experts) - 1;
  const int end = is_last ? int(p.capacity) : first_row + divide_up(total, ROW_ALIGNMENT) * ROW_ALIGNMENT;
  for (int padding = first_row + total + threadIdx.x; padding < end; padding += THREADS)
    *p.sources.at<int>(padding) = -1;
  // An expert's tiles are about equally high, since a low one costs nearly half of a full one.
  const int tiles = divide_up(total, tile_rows), height = divide_up(total, max(tiles, 1) * ROW_MULTIPLE) * ROW_MULTIPLE;
  for (int i = threadIdx.x; i < tiles; i += THREADS) {
    int* tile = p.tiles.at<int>(1 + first_tile + i);
    tile[0] = expert, tile[1] = first_row + i * height, tile[2] = min(total - i * height, height);
  }
  if (is_last && threadIdx.x == 0) *p.tiles.at<int>(0) = first_tile + tiles;
}

KERNEL(THREADS, 1, Params) {
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if constexpr (PLACES) place(p, blockIdx.x, threadIdx.x / WARP);
  else count(p, blockIdx.x, threadIdx.x / WARP);
}
