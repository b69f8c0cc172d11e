// Gives each warp of the backward kernel its channel's tiles, time-contiguous in shared memory, and writes out the
// gradients that replace them. There is a mover for each layout. Tiles are numbered in the order of the walk.
//
// `advance(i)` writes out tile i - 1 and starts to fetch tile i + AHEAD. Once the copies of the calls before the
// last AHEAD - 1 are awaited, a barrier makes tile i + 1 visible.
#pragma once
#include "streams.cuh"
#include "walk.cuh"

constexpr int OUTPUT_SLOT = STREAMS;  // the output's gradient
constexpr int INPUTS = STREAMS + 1;

DEVICE constexpr bool is_read(int slot) {
  return slot == OUTPUT_SLOT || (slot == GATE_SLOT ? GATED : !STATES_ONLY && (slot == KEY_SLOT || VALUED));
}

DEVICE constexpr bool is_written(int slot) { return slot != OUTPUT_SLOT && !STATES_ONLY && is_read(slot); }

// Where a channel's tiles lie in a stage.
struct alignas(VECTOR_BYTES) Offsets {
  u32 of[INPUTS];
};

struct Stops {
  static constexpr int KEPT = 8;
  Stop ring[KEPT];

  DEVICE Stop& operator[](int tile) { return ring[u32(tile) % KEPT]; }
  DEVICE bool is_fetched(int tile) { return tile >= 0 && (*this)[tile].role != NONE; }
  DEVICE bool is_owned(int tile) { return tile >= 0 && (*this)[tile].role == OWN; }
};

#if !CHANNEL_LAST

// One warp, and a ring of tiles. It takes any strides.
struct Mover {
  static constexpr int AHEAD = STAGES - 1;

  struct Scratch {
    alignas(LINE_BYTES) T tiles[STAGES][INPUTS][TILE];
  };

  const Gradients& p;
  const i64 band;
  Scratch& scratch;

  DEVICE T* stage(int index) const { return scratch.tiles[u32(index) % STAGES][0]; }
  DEVICE Offsets offsets(int) const { return {0, TILE, 2 * TILE, 3 * TILE}; }

  DEVICE void prepare() {
#pragma unroll
    for (int slot = 0; slot < INPUTS; ++slot) is_dense &= !is_read(slot) || input(slot).stride[2] == 1;
#pragma unroll
    for (int slot = 0; slot < STREAMS; ++slot) is_dense &= !is_written(slot) || p.gradient(slot).stride[2] == 1;
  }

  DEVICE void advance(int index, Stops& stops) const {
    if (stops.is_owned(index - 1)) move<true>(index - 1, stops[index - 1]);
    __syncwarp();
    if (stops.is_fetched(index + AHEAD)) move<false>(index + AHEAD, stops[index + AHEAD]);
  }

  bool is_dense = true;

 private:
  DEVICE const Array& input(int slot) const { return slot == OUTPUT_SLOT ? p.y : p.stream(slot); }

  template <bool OUT>
  DEVICE void move(int index, const Stop& stop) const {
    const auto is_moved = [](int slot) { return OUT ? is_written(slot) : is_read(slot); };
    const auto array = [&](int slot) -> const Array& { return OUT ? p.gradient(slot) : input(slot); };
    const auto column = [&](int slot) { return slot == OUTPUT_SLOT ? band : column_of(p, slot, band); };
    T* origins[INPUTS];
    u32 addresses = 0;
#pragma unroll
    for (int slot = 0; slot < INPUTS; ++slot) {
      if (!is_moved(slot)) continue;
      origins[slot] = array(slot).template at<T>(stop.batch, column(slot)) + stop.time;
      addresses |= reinterpret_cast<i64>(origins[slot]);
    }
    // Without a short filter, what is read outside the sequence is dropped anyway.
    const bool in_row = !OUT && SHORT_TAPS == 0 && stop.time >= 0 && stop.time + TILE <= p.length;
    if (is_dense && addresses % VECTOR_BYTES == 0 && (OUT || in_row || stop.place().is_inside())) {
      const bool is_whole = !OUT || stop.place().is_inside();
#pragma unroll
      for (int slot = 0; slot < INPUTS; ++slot)
        if (is_moved(slot) && is_whole) move_row<OUT, true>(Row(origins[slot]), array(slot), Place::far(), stage(index) + slot * TILE);
#pragma unroll
      for (int slot = 0; slot < INPUTS; ++slot)
        if (is_moved(slot) && !is_whole) move_row<OUT, false>(Row(origins[slot]), array(slot), stop.place(), stage(index) + slot * TILE);
      return;
    }
#pragma unroll 1
    for (int slot = 0; slot < INPUTS; ++slot) {
      if (!is_moved(slot)) continue;
      const Row row(array(slot), stop.batch, column(slot), stop.time);
      move_row<OUT, false>(row, array(slot), stop.place(), stage(index) + slot * TILE);
    }
  }

  template <bool OUT, bool ALIGNED>
  static DEVICE void move_row(const Row& row, const Array& array, Place place, T* staged) {
    if (OUT) row.write<ALIGNED>(array, 0, place, staged);
    else row.fetch<ALIGNED>(array, 0, place, false, staged);
  }
};

#else

// A thread owns one vector of the band over a run of steps. It copies them to a place of its own, and from there
// transposes them into one of two tiles. The gradients leave through the same cells, so that this needs no barrier.
struct Mover {
  static constexpr int AHEAD = 2;
  static constexpr int VECTORS = INPUTS * BAND / VECTOR;  // of a step
  static constexpr int RUN = TILE * VECTORS / THREADS;
  static constexpr int PITCH = TILE + LINE_BYTES / VECTORS / sizeof(T);  // spreads a warp over all banks
  static_assert(BAND % VECTOR == 0 && VECTORS <= 8, "unsupported band");
  using Across = Vector<T, VECTOR>;
  using Along = Vector<T, RUN>;

  // Where a vector lies at the start of the first sequence.
  struct alignas(VECTOR_BYTES) Location {
    T* origin;  // null unless it is one aligned run of bytes at every step
    i64 batch_stride, step_stride;

    DEVICE T* at(const Stop& stop) const { return origin + stop.batch * batch_stride + (stop.time + first_step()) * step_stride; }
  };

  struct Scratch {
    alignas(LINE_BYTES) Across fetched[RUN][THREADS];
    T tiles[2][VECTOR][VECTORS][PITCH];
    Location sources[VECTORS], targets[VECTORS];
    Offsets offsets[BAND];
  };

  const Gradients& p;
  const i64 band;
  Scratch& scratch;

  DEVICE T* stage(int index) const { return scratch.tiles[index % 2u][0][0]; }
  DEVICE Offsets offsets(int channel) const { return scratch.offsets[channel]; }

  DEVICE void prepare() {
    if (threadIdx.x < VECTORS) scratch.sources[vector()] = locate<false>(), scratch.targets[vector()] = locate<true>();
    const int channel = threadIdx.x / INPUTS, slot = threadIdx.x % INPUTS;
    const int position = slot == OUTPUT_SLOT ? STREAMS * BAND + channel : position_of(slot, channel);
    if (channel < BAND) scratch.offsets[channel].of[slot] = (position % VECTOR * VECTORS + position / VECTOR) * PITCH;
  }

  DEVICE void advance(int index, Stops& stops) const {
    if (!is_moved<false>()) return;
    if (is_moved<true>() && stops.is_owned(index - 1)) write(index - 1, stops[index - 1]);
    await_copies<0>();
    if (stops.is_fetched(index + 1)) transpose(index + 1);
    if (stops.is_fetched(index + AHEAD)) fetch(stops[index + AHEAD]);
  }

 private:
  static DEVICE int vector() { return threadIdx.x % VECTORS; }
  static DEVICE int first_step() { return threadIdx.x / VECTORS * RUN; }
  static DEVICE int slot_of(int position) { return position >= STREAMS * BAND ? OUTPUT_SLOT : slot_at(position); }

  template <bool OUT>
  static DEVICE bool is_moved() {
    const int slot = TRIPLES ? (vector() < VECTORS / INPUTS * STREAMS ? KEY_SLOT : OUTPUT_SLOT) : vector() / (VECTORS / INPUTS);
    return OUT ? is_written(slot) : TRIPLES || (GATED && VALUED && !STATES_ONLY) || is_read(slot);
  }

  DEVICE Along& cell(int index, int element) const {
    return *reinterpret_cast<Along*>(scratch.tiles[index % 2u][element][vector()] + swizzle<T>(first_step()));
  }

  // Returns the array of one of the vector's elements, and its column, which is negative past the last channel.
  template <bool OUT>
  DEVICE const Array& find(int element, i64& column) const {
    const int position = vector() * VECTOR + element, slot = slot_of(position);
    const i64 channel = band + (slot == OUTPUT_SLOT ? position % BAND : channel_at(position));
    column = channel >= p.channels ? -1 : slot == OUTPUT_SLOT ? channel : column_of(p, slot, channel);
    return slot == OUTPUT_SLOT ? p.y : OUT ? p.gradient(slot) : p.stream(slot);
  }

  template <bool OUT>
  DEVICE Location locate() const {
    i64 first, last;
    find<OUT>(VECTOR - 1, last);
    const Array& array = find<OUT>(0, first);
    T* origin = array.at<T>(0, first);
    const bool is_run = last >= 0 && array.stride[1] == 1 && (&array == &p.y || has_adjacent_columns(p));
    const bool aligned = is_aligned(origin, VECTOR_BYTES) && array.stride[2] % VECTOR == 0 &&
                         (array.stride[0] % VECTOR == 0 || p.sequences == 1 || p.cu_seqlens);
    return {is_run && aligned ? origin : nullptr, array.stride[0], array.stride[2]};
  }

  // Calls `visit(element, step, pointer)` for each value of the thread that exists.
  template <bool OUT, class Visit>
  DEVICE void for_elements(const Stop& stop, Visit visit) const {
#pragma unroll 1
    for (int element = 0; element < VECTOR; ++element) {
      i64 column;
      const Array& array = find<OUT>(opaque(element), column);
      const int step = opaque(first_step());
      T* first = array.at<T>(stop.batch, column, stop.time + step);
#pragma unroll
      for (int i = 0; i < RUN; ++i)
        if (column >= 0 && stop.place().holds(step + i)) visit(element, i, first + i * array.stride[2]);
    }
  }

  DEVICE void fetch(const Stop& stop) const {
    const Location location = scratch.sources[vector()];
    if (location.origin) {
      const T* source = location.at(stop);
      const int steps = stop.start < 0 ? 0 : stop.remaining - first_step();
#pragma unroll
      for (int i = 0; i < RUN; ++i, source += location.step_stride)
        copy_async(&scratch.fetched[i][threadIdx.x], source, i < steps);
      return;
    }
#pragma unroll
    for (int i = 0; i < RUN; ++i) scratch.fetched[i][threadIdx.x] = {};
    for_elements<false>(stop, [&](int element, int i, const T* source) {
      reinterpret_cast<T*>(&scratch.fetched[i][threadIdx.x])[element] = *source;
    });
  }

  // Word `word` of row `row` of the transpose.
  template <class Source>
  static DEVICE u32 transposed(const Source* rows, int row, int word) {
    if constexpr (SAME<T, f32>) return rows[word].word[row];
    else return __byte_perm(rows[2 * word].word[row / 2], rows[2 * word + 1].word[row / 2], row % 2 ? HIGH_HALVES : LOW_HALVES);
  }

  DEVICE void transpose(int index) const {
    Across steps[RUN];
#pragma unroll
    for (int i = 0; i < RUN; ++i) steps[i] = scratch.fetched[i][threadIdx.x];
#pragma unroll
    for (int element = 0; element < VECTOR; ++element) {
      Along run;
#pragma unroll
      for (int word = 0; word < sizeof(run) / 4; ++word) run.word[word] = transposed(steps, element, word);
      cell(index, element) = run;
    }
  }

  DEVICE void write(int index, const Stop& stop) const {
    const Location location = scratch.targets[vector()];
    if (!location.origin) {
      return for_elements<true>(
          stop, [&](int element, int i, T* target) { *target = reinterpret_cast<T*>(&cell(index, element))[i]; });
    }
    Along runs[VECTOR];
#pragma unroll
    for (int element = 0; element < VECTOR; ++element) runs[element] = cell(index, element);
    T* target = location.at(stop);
    const int steps = stop.start < 0 ? 0 : stop.remaining - first_step();
#pragma unroll
    for (int i = 0; i < RUN; ++i, target += location.step_stride) {
      u32 words[4];
#pragma unroll
      for (int word = 0; word < 4; ++word) words[word] = transposed(runs, i, word);
      if (i < steps) store_words<4>(target, words);
    }
  }
};

#endif
