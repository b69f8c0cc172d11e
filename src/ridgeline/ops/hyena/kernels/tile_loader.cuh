// Loads a channel tile into shared memory: by cp.async where its columns are adjacent, and else an element at a time.
#pragma once
#include "channel_tile.cuh"

constexpr int GROUP_VECTORS = (GROUP + SLACK) / VECTOR, ROW_VECTORS = GROUPS * GROUP_VECTORS;
constexpr int ALIKE_ROWS = SHIFTED && RUN < VECTOR ? VECTOR : RUN;  // after which gaps and shifts repeat
constexpr int LOADER_THREADS = SHIFTED ? THREADS : THREADS * 3 / 4;
constexpr int COPY_ROWS = LOADER_THREADS / ROW_VECTORS / ALIKE_ROWS * ALIKE_ROWS;  // that the block copies at once
static_assert(COPY_ROWS > 0, "unsupported channel tile");

// Copies the same 16 bytes of every COPY_ROWS-th row.
struct TileLoader {
  const T* origin;
  int left;         // values from the vector's first to the end of the channels
  bool vectorises;  // the bytes are one aligned run in global memory, or all absent

  static DEVICE int vector() { return threadIdx.x % ROW_VECTORS; }
  static DEVICE int first_row() { return threadIdx.x / ROW_VECTORS; }
  static DEVICE int group() { return vector() / GROUP_VECTORS; }
  static DEVICE int in_group() { return vector() % GROUP_VECTORS * VECTOR; }

  DEVICE TileLoader(const Params& p, const WorkRange& work, i64 first_channel) {
    const Array& array = p.stream(group());
    const int values = clamp(p.channels - first_channel, 0, TILE_CHANNELS) * (GROUP / TILE_CHANNELS);
    if constexpr (SHIFTED) {
      const Group own(p, work, first_channel, group());
      const int first = in_group() - own.shift(first_row());
      origin = own.origin(p, work, first_channel) + first_row() * array.stride[2] + first;
      left = values - first, vectorises = own.is_run;
    } else {
      const int position = vector() * VECTOR;
      const i64 column = column_of(p, slot_at(position), first_channel + channel_at(position));
      origin = array.at<T>(work.batch, column, work.offset + work.first - HALO + first_row());
      left = values - in_group();
      vectorises = has_adjacent_columns(p) && (left <= 0 || left >= VECTOR) && array.stride[1] == 1 &&
                   array.stride[2] % VECTOR == 0 && is_aligned(origin, VECTOR_BYTES);
    }
  }

  DEVICE void fetch(const Params& p, const WorkRange& work, i64 first_channel, int tile, Shared& shared) const {
    if (tile >= work.tiles || first_row() >= COPY_ROWS || !has_stream(group())) return;
    if (STATES_ONLY && !TRIPLES && group() == GATE_SLOT) return;
    const TileBounds bounds = work.bounds(tile);
    const i64 stride = p.stream(SHORT_TAPS ? 0 : group()).stride[2];
    const int own_row = SAVES_CHECKPOINTS && BLOCKS == 4 ? optimization_barrier(first_row())
                                                         : first_row();  // there it can have no register
    T* target = shared.staged[u32(tile) % STAGES] + row_start(own_row) + vector() * VECTOR;
    constexpr int TARGET_STEP = row_start(COPY_ROWS);

    if (vectorises) {
      const T* source = origin + i64(tile) * TILE * stride;
      if (bounds.start >= HALO && bounds.remaining >= (SHIFTED ? TILE + 1 : TILE)) {
#pragma unroll
        for (int row = 0; row < ROWS; row += COPY_ROWS, source += COPY_ROWS * stride, target += TARGET_STEP)
          if (row + COPY_ROWS <= ROWS || row + first_row() < ROWS) cp_async(target, source, left > 0);
        return;
      }
#pragma unroll 1
      for (int row = optimization_barrier(first_row()); row < ROWS;
           row += COPY_ROWS, source += COPY_ROWS * stride, target += TARGET_STEP) {
        // The last row has none to run on into.
        if (SHIFTED && row - HALO == bounds.remaining - 1 && left < VECTOR) {
#pragma unroll 1
          for (int i = 0; i < left; ++i) target[i] = bounds.holds(row - HALO) ? source[i] : T{};
        } else {
          cp_async(target, source, left > 0 && bounds.holds(row - HALO));
        }
      }
      return;
    }
    if (SHIFTED && in_group() == GROUP) return;
    const int first = optimization_barrier(vector() * VECTOR - group() * SLACK);
#pragma unroll 1
    for (int i = 0; i < VECTOR; ++i) {
      const int slot = slot_at(first + i);
      const i64 channel = first_channel + channel_at(first + i);
      const T* source =
          p.stream(slot).at<T>(work.batch, column_of(p, slot, channel), work.offset + work.time(tile) - HALO);
      T* element = target + i;
#pragma unroll 4
      for (int row = optimization_barrier(first_row()); row < ROWS; row += COPY_ROWS, element += TARGET_STEP)
        *element = channel < p.channels && bounds.holds(row - HALO) ? source[row * stride] : T{};
    }
  }
};
