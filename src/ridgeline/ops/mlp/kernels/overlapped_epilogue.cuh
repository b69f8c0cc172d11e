// The end of a tile in persistent_gemm.cu.
//
// A finished tile is rounded to 16 bits, which halves its registers, and is finished piece by piece while the next
// tile's products run. So the tensor cores never wait for the activation or for memory.
#pragma once
#include "epilogue.cuh"

constexpr int GROUP_ROWS = 64, GROUP_WARPS = 4, WARP_ROWS = 16;
constexpr int WARPS = (ROWS + GROUP_ROWS - 1) / GROUP_ROWS * GROUP_WARPS;  // that multiply
constexpr int OUTPUTS = WIDTH / MATRICES;

// A piece is 8 rows by 32 outputs of a warp's tile, of which each lane finishes 8 adjacent outputs.
constexpr int PIECE_OUTPUTS = 32, LANE_OUTPUTS = 8;
constexpr int ROW_PIECES = (OUTPUTS + PIECE_OUTPUTS - 1) / PIECE_OUTPUTS, PIECES = 2 * ROW_PIECES;
using Unit = Vector<INPUT, LANE_OUTPUTS>;

// GRADIENT fetches gate and up so many pieces ahead. Loads into registers would be awaited before the next product.
constexpr int AHEAD = 3;
using Fetched = Unit[AHEAD][2][MODE == GRADIENT ? WARPS * WARP : 1];

// With BIT 1 and then 2, word j of lane i becomes word i of lane j, among each four lanes.
template <int BIT>
DEVICE void exchange(Unit& unit) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i & BIT) continue;
    u32 &low = unit.word[i], &high = unit.word[i + BIT];
    const bool upper = lane_id() & BIT;
    const u32 received = __shfl_xor_sync(ALL_LANES, upper ? low : high, BIT);
    low = upper ? received : low, high = upper ? high : received;
  }
}

// The tile that is being finished.
struct Backlog {
  const Targets& targets;
  Fetched& fetched;
  Unit units[PIECES][MATRICES];
  int row, output;  // the warp's first
  u32 piece = PIECES;

  DEVICE bool is_empty() const { return piece == PIECES; }

  struct Place {
    Span<LANE_OUTPUTS> span;
    bool exists;
  };

  DEVICE Place place(u32 own) const {
    const u32 lane = opaque(lane_id());
    const int own_row = row + own / ROW_PIECES * 8 + lane / 4;
    const int in_tile = own % ROW_PIECES * PIECE_OUTPUTS + lane % 4 * LANE_OUTPUTS;
    const bool inside = (own_row < int(targets.rows)) & (output + in_tile < int(targets.outputs));
    return {{targets, own_row, output + in_tile}, inside && (OUTPUTS % PIECE_OUTPUTS == 0 || in_tile < OUTPUTS)};
  }

  DEVICE void fetch(u32 own) {
    if constexpr (MODE == GRADIENT) {
      const auto [span, exists] = place(own);
      if (own < PIECES) {
#pragma unroll
        for (int i = 0; i < 2; ++i) copy_async(&fetched[own % AHEAD][i][threadIdx.x], span.in(targets.kept[i]), exists);
      }
      commit_copies();
    }
  }

  // Registers have no run-time index, so this searches for the piece. The shuffles keep its branches apart.
  template <int FIRST = 0, int END = PIECES>
  DEVICE void find(Unit (&own)[MATRICES]) const {
    if constexpr (END - FIRST == 1) {
#pragma unroll
      for (int matrix = 0; matrix < MATRICES; ++matrix) exchange<1>(own[matrix] = units[FIRST][matrix]);
    } else if (piece < (FIRST + END) / 2) find<FIRST, (FIRST + END) / 2>(own);
    else find<(FIRST + END) / 2, END>(own);
  }

  // A bias comes before the rounding, since it may cancel most of a sum. Adding it in place would make ptxas run the
  // products one at a time. Each lane loads one value of a piece for the whole warp.
  template <bool BIASED>
  DEVICE void round(const float* sums, int matrix, int first_output) {
    float loaded[ROW_PIECES] = {};
#pragma unroll
    for (int i = 0; i < BIASED * ROW_PIECES; ++i)
      loaded[i] = targets.bias[matrix].load(
          min(first_output + i * PIECE_OUTPUTS + opaque(lane_id()), int(targets.outputs) - 1));
#pragma unroll
    for (int n = 0; n < ROW_PIECES * 4; ++n) {
      float bias[2] = {-0.f, -0.f};
#pragma unroll
      for (int i = 0; i < BIASED * 2; ++i)
        bias[i] = __shfl_sync(ALL_LANES, loaded[n / 4], n % 4 * 8 + lane_id() % 4 * 2 + i);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* pair = sums + matrix * OUTPUTS / 2 + 4 * n + 2 * half;
        units[half * ROW_PIECES + n / 4][matrix].word[n % 4] =
            8 * n < OUTPUTS ? pack_pair<INPUT>(pair[0] + bias[0], pair[1] + bias[1]) : 0;
      }
    }
  }

  DEVICE void take(const float* sums, int first_row, int first_output) {
#pragma unroll
    for (int matrix = 0; matrix < MATRICES; ++matrix) {
      if (MODE != GRADIENT && targets.bias[matrix]) round<true>(sums, matrix, first_output);
      else round<false>(sums, matrix, first_output);
    }
    row = first_row, output = first_output, piece = 0;
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) fetch(i);
  }

  DEVICE void finish_piece() {
    Unit own[MATRICES];
    float sums[MATRICES][LANE_OUTPUTS];
    find(own);
#pragma unroll
    for (int matrix = 0; matrix < MATRICES; ++matrix) {
      exchange<2>(own[matrix]);
      widen_all(sums[matrix], own[matrix]);
    }
    const auto [span, exists] = place(piece);
    if constexpr (MODE == GRADIENT) {
      await_copies<AHEAD - 1>();
      const Unit gate = fetched[piece % AHEAD][0][threadIdx.x], up = fetched[piece % AHEAD][1][threadIdx.x];
      if (exists) span.finish(own[0], gate, up);
    } else if (exists) span.finish(sums);
    __syncwarp();
    fetch(piece + AHEAD);
    ++piece;
  }
};
