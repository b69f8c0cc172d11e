// A tile of adjacent channels in shared memory.
//
// Rows that are SHIFTED against each other keep their misalignment there, so that they can be copied in whole vectors.
// Each group of adjacent columns then has room for one vector more.
#pragma once
#include "streams.cuh"
#if MODAL
#include "modal.cuh"
#else
#include "fir.cuh"
#endif

constexpr int PAIRS = TILE_CHANNELS / 2;
constexpr int RUN = TILE * PAIRS / THREADS;  // steps a thread takes
constexpr int ROWS = HALO + TILE;
constexpr int POSITIONS = STREAMS * TILE_CHANNELS;
constexpr int GROUPS = TRIPLES ? 1 : STREAMS, GROUP = POSITIONS / GROUPS;
constexpr int SLACK = SHIFTED ? VECTOR : 0;
static_assert(HALO <= RUN && TILE_CHANNELS % VECTOR == 0, "unsupported channel tile");

using Exchanged = Choose<SAME<T, bf16>, bf16, f32>::Type;

// A gap after each run, and 16 spare bytes after each channel, spread a warp over all banks.
DEVICE constexpr int row_start(int row) { return row * (POSITIONS + GROUPS * SLACK) + row / RUN * POSITIONS; }

struct Shared {
  alignas(128) T staged[STAGES][row_start(ROWS)];
  alignas(VECTOR_BYTES) Exchanged exchange[2][PAIRS][TILE + VECTOR_BYTES / sizeof(Exchanged)];
  Filter::Scratch scratch[TILE_CHANNELS];
};

// Where a group's values lie in each row, which is the same in every tile.
struct Group {
  int index;
  u32 first_shift = 0, shift_step = 0;
  bool is_run = false;  // of adjacent columns, in rows at least a vector apart

  DEVICE Group(const Params& p, const WorkRange& work, i64 first_channel, int index) : index(index) {
    if (!SHIFTED) return;
    const Array& array = p.stream(index);
    const bool in_one_head = !p.interleaved && (p.head_size % TILE_CHANNELS == 0 || p.head_size == p.channels);
    is_run = (TRIPLES || SHORT_TAPS == 0 || in_one_head) && array.stride[1] == 1 && array.can_run_on(2, VECTOR);
    if (is_run)
      first_shift = reinterpret_cast<i64>(origin(p, work, first_channel)) / sizeof(T), shift_step = array.stride[2];
  }

  DEVICE const T* origin(const Params& p, const WorkRange& work, i64 first_channel) const {
    return p.stream(index).at<T>(work.batch, column_of(p, index, first_channel), work.offset + work.first - HALO);
  }

  DEVICE int shift(int row) const { return (first_shift + row * shift_step) % VECTOR; }

  // Add this to the row's start and a position in the channel tile.
  DEVICE int offset(int row) const { return index * SLACK + shift(row); }
};
