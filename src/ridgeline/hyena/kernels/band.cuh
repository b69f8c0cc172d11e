// A band of adjacent channels in shared memory, and the copies that stage it. Rows that are SHIFTED against
// each other go through registers, and any other misaligned input an element at a time.
#pragma once
#include "streams.cuh"
#if MODAL
#include "modal.cuh"
#else
#include "fir.cuh"
#endif

constexpr int PAIRS = BAND / 2;
constexpr int RUN = TILE * PAIRS / THREADS;  // steps a thread takes
constexpr int ROWS = HALO + TILE;
constexpr int ROW_VECTORS = STREAMS * BAND / VECTOR;
constexpr int COPY_ROWS = THREADS * 3 / 4 / ROW_VECTORS;  // rows that the block copies at once
static_assert(HALO <= RUN && COPY_ROWS % RUN == 0 && BAND % VECTOR == 0, "unsupported band");

using Exchanged = Choose<SAME<T, bf16>, bf16, f32>::Type;

// A spare row after each run, and 16 spare bytes after each channel, spread a warp over all banks.
DEVICE constexpr int padded_row(int row) { return row + row / RUN; }

struct Shared {
  alignas(128) T staged[STAGES][ROWS + ROWS / RUN][STREAMS * BAND];
  alignas(VECTOR_BYTES) Exchanged exchange[2][PAIRS][TILE + VECTOR_BYTES / sizeof(Exchanged)];
  Filter::Scratch scratch[BAND];
};

// Copies the same 16 bytes of every COPY_ROWS-th row.
struct Copier {
  const T* origin;
  bool exists, vectorises;  // the second: the bytes are one aligned run in global memory, or all absent

  static DEVICE int position() { return threadIdx.x % ROW_VECTORS * VECTOR; }
  static DEVICE int first_row() { return threadIdx.x / ROW_VECTORS; }

  static constexpr bool SHIFTS = SHIFTED && !(JOINED && SAME<T, f32>);  // which has no register to spare
  static constexpr int BATCH = !SAME<T, bf16> || BLOCKS > (MODAL ? 1 : 9) ? 1 : MODAL ? 4 : 6;  // loads in flight

  DEVICE Copier(const Params& p, const Span& span, i64 band) {
    const int slot = slot_at(position());
    const i64 channel = band + channel_at(position());
    const Array& array = p.stream(slot);
    origin = array.at<T>(span.batch, column_of(p, slot, channel), span.offset + span.first - HALO + first_row());
    const i64 left = TRIPLES ? STREAMS * (p.channels - band) - position() : p.channels - channel;
    exists = left > 0;
    vectorises = has_adjacent_columns(p) && (!exists || left >= VECTOR) && array.stride[1] == 1 &&
                 array.stride[2] % VECTOR == 0 && is_aligned(origin, VECTOR_BYTES);
  }

  DEVICE void fetch(const Params& p, const Span& span, i64 band, int tile, Shared& shared) const {
    if (tile >= span.tiles || first_row() >= COPY_ROWS || (!GATED && slot_at(position()) != KEY_SLOT)) return;
    if (STATES_ONLY && !TRIPLES && slot_at(position()) == GATE_SLOT) return;
    const Place place = span.place(tile);
    const i64 stride = p.stream(SHORT_TAPS ? 0 : slot_at(position())).stride[2];
    T* target = shared.staged[u32(tile) % STAGES][padded_row(first_row())] + position();
    constexpr int TARGET_STEP = padded_row(COPY_ROWS) * STREAMS * BAND;

    if (vectorises) {
      const T* source = origin + i64(tile) * TILE * stride;
      const bool inside = place.start >= HALO && place.remaining >= TILE;
      if (inside) {
#pragma unroll
        for (int row = 0; row < ROWS; row += COPY_ROWS, source += COPY_ROWS * stride, target += TARGET_STEP)
          if (row + COPY_ROWS <= ROWS || row + first_row() < ROWS) copy_async(target, source, exists);
      } else {
#pragma unroll 1
        for (int row = opaque(first_row()); row < ROWS;
             row += COPY_ROWS, source += COPY_ROWS * stride, target += TARGET_STEP)
          copy_async(target, source, exists && place.holds(row - HALO));
      }
      return;
    }
    const int first = opaque(position());
    // The rows on either side hold the bytes that a shifted load reads beyond its own. Absent channels take any values.
    const bool is_inner = place.start > HALO && place.remaining > TILE && stride >= 2 * VECTOR;
    if (SHIFTS && is_inner && has_adjacent_columns(p) && p.stream(slot_at(first)).stride[1] == 1) {
      if (!exists) return;
      const T* source = origin + i64(opaque(tile)) * TILE * stride;
#pragma unroll 1
      for (int row = opaque(first_row()); row < ROWS; row += BATCH * COPY_ROWS) {
        Vector<T, VECTOR> loaded[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          if (row + i * COPY_ROWS < ROWS) load_shifted(loaded[i].word, source);
          if (row + i * COPY_ROWS < min(ROWS, place.remaining - TILE)) prefetch_line(source + TILE * stride);
          source += COPY_ROWS * stride;
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i, target += TARGET_STEP)
          if (row + i * COPY_ROWS < ROWS) *reinterpret_cast<Vector<T, VECTOR>*>(target) = loaded[i];
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; i < VECTOR; ++i) {
      const int slot = slot_at(first + i);
      const i64 channel = band + channel_at(first + i);
      const T* source =
          p.stream(slot).at<T>(span.batch, column_of(p, slot, channel), span.offset + span.time(tile) - HALO);
      T* element = target + i;
#pragma unroll 4
      for (int row = opaque(first_row()); row < ROWS; row += COPY_ROWS, element += TARGET_STEP)
        *element = channel < p.channels && place.holds(row - HALO) ? source[row * stride] : T{};
    }
  }
};
