// The overlapped epilogue of persistent_gemm.cu.
//
// A tile's accumulators are rounded to 16 bits, which halves their registers. The epilogue then takes them a fragment
// at a time while the next tile's WGMMAs run. So the tensor cores never wait for the activation or for memory.
#pragma once
#include "epilogue.cuh"

constexpr int WARPGROUP_ROWS = 64, WARPGROUP_WARPS = 4, WARP_ROWS = 16;
constexpr int WARPS = (ROWS + WARPGROUP_ROWS - 1) / WARPGROUP_ROWS * WARPGROUP_WARPS;  // that multiply
constexpr int OUTPUTS = WIDTH / MATRICES;

// A fragment is 8 rows by 32 outputs of a warp's tile, of which each lane takes 8 adjacent outputs.
constexpr int FRAGMENT_OUTPUTS = 32, LANE_OUTPUTS = 8;
constexpr int ROW_FRAGMENTS = (OUTPUTS + FRAGMENT_OUTPUTS - 1) / FRAGMENT_OUTPUTS, FRAGMENTS = 2 * ROW_FRAGMENTS;
using Fragment = Vector<INPUT, LANE_OUTPUTS>;

// BACKWARD fetches gate and up so many fragments ahead. Loads into registers would be awaited before the next WGMMA.
constexpr int PREFETCH_DISTANCE = 3;
using Fetched = Fragment[PREFETCH_DISTANCE][2][MODE == BACKWARD ? WARPS * WARP : 1];

// With BIT 1 and then 2, word j of lane i becomes word i of lane j, among each four lanes.
template <int BIT>
DEVICE void exchange(Fragment& fragment) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i & BIT) continue;
    u32 &low = fragment.word[i], &high = fragment.word[i + BIT];
    const bool upper = lane_id() & BIT;
    const u32 received = __shfl_xor_sync(ALL_LANES, upper ? low : high, BIT);
    low = upper ? received : low, high = upper ? high : received;
  }
}

// The tile whose epilogue is pending.
struct OverlappedEpilogue {
  const EpilogueParams& epilogue;
  Fetched& fetched;
  Fragment fragments[FRAGMENTS][MATRICES];
  int row, output;  // the warp's first
  u32 fragment = FRAGMENTS;

  DEVICE bool is_empty() const { return fragment == FRAGMENTS; }

  struct FragmentBounds {
    OutputVector<LANE_OUTPUTS> out;
    bool exists;
  };

  DEVICE FragmentBounds bounds(u32 own) const {
    const u32 lane = optimization_barrier(lane_id());
    const int own_row = row + own / ROW_FRAGMENTS * 8 + lane / 4;
    const int in_tile = own % ROW_FRAGMENTS * FRAGMENT_OUTPUTS + lane % 4 * LANE_OUTPUTS;
    const bool inside = (own_row < int(epilogue.rows)) & (output + in_tile < int(epilogue.outputs));
    return {{epilogue, own_row, output + in_tile}, inside && (OUTPUTS % FRAGMENT_OUTPUTS == 0 || in_tile < OUTPUTS)};
  }

  DEVICE void fetch(u32 own) {
    if constexpr (MODE == BACKWARD) {
      const auto [out, exists] = bounds(own);
      if (own < FRAGMENTS) {
#pragma unroll
        for (int i = 0; i < 2; ++i)
          cp_async(&fetched[own % PREFETCH_DISTANCE][i][threadIdx.x], out.in(epilogue.saved[i]), exists);
      }
      cp_async_commit();
    }
  }

  // Registers have no run-time index, so this searches for the fragment. The shuffles keep its branches apart.
  template <int FIRST = 0, int END = FRAGMENTS>
  DEVICE void find(Fragment (&own)[MATRICES]) const {
    if constexpr (END - FIRST == 1) {
#pragma unroll
      for (int matrix = 0; matrix < MATRICES; ++matrix) exchange<1>(own[matrix] = fragments[FIRST][matrix]);
    } else if (fragment < (FIRST + END) / 2) find<FIRST, (FIRST + END) / 2>(own);
    else find<(FIRST + END) / 2, END>(own);
  }

  // A bias comes before the rounding, since it may cancel most of a sum. Adding it in place would make ptxas run the
  // WGMMAs one at a time. Each lane loads one value of a fragment for the whole warp.
  template <bool BIASED>
  DEVICE void round(const float* acc, int matrix, int first_output) {
    float loaded[ROW_FRAGMENTS] = {};
#pragma unroll
    for (int i = 0; i < (BIASED ? ROW_FRAGMENTS : 0); ++i)
      loaded[i] = epilogue.bias[matrix].load(
          min(first_output + i * FRAGMENT_OUTPUTS + optimization_barrier(lane_id()), int(epilogue.outputs) - 1));
#pragma unroll
    for (int n = 0; n < ROW_FRAGMENTS * 4; ++n) {
      float bias[2] = {-0.f, -0.f};
#pragma unroll
      for (int i = 0; i < (BIASED ? 2 : 0); ++i)
        bias[i] = __shfl_sync(ALL_LANES, loaded[n / 4], n % 4 * 8 + lane_id() % 4 * 2 + i);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* pair = acc + matrix * OUTPUTS / 2 + 4 * n + 2 * half;
        fragments[half * ROW_FRAGMENTS + n / 4][matrix].word[n % 4] =
            8 * n < OUTPUTS ? pack_pair<INPUT>(pair[0] + bias[0], pair[1] + bias[1]) : 0;
      }
    }
  }

  DEVICE void take(const float* acc, int first_row, int first_output) {
#pragma unroll
    for (int matrix = 0; matrix < MATRICES; ++matrix) {
      if (MODE != BACKWARD && epilogue.bias[matrix]) round<true>(acc, matrix, first_output);
      else round<false>(acc, matrix, first_output);
    }
    row = first_row, output = first_output, fragment = 0;
#pragma unroll
    for (int i = 0; i < PREFETCH_DISTANCE; ++i) fetch(i);
  }

  DEVICE void apply_fragment() {
    Fragment own[MATRICES];
    float acc[MATRICES][LANE_OUTPUTS];
    find(own);
#pragma unroll
    for (int matrix = 0; matrix < MATRICES; ++matrix) {
      exchange<2>(own[matrix]);
      widen_all(acc[matrix], own[matrix]);
    }
    const auto [out, exists] = bounds(fragment);
    if constexpr (MODE == BACKWARD) {
      cp_async_wait<PREFETCH_DISTANCE - 1>();
      const Fragment gate = fetched[fragment % PREFETCH_DISTANCE][0][threadIdx.x],
                     up = fetched[fragment % PREFETCH_DISTANCE][1][threadIdx.x];
      if (exists) out.apply(own[0], gate, up);
    } else if (exists) out.apply(acc);
    __syncwarp();
    fetch(fragment + PREFETCH_DISTANCE);
    ++fragment;
  }
};
