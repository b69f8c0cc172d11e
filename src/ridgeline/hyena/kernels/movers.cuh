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
  static constexpr bool IS_INDEPENDENT = false;

  struct Scratch {
    alignas(LINE_BYTES) T tiles[STAGES][INPUTS][TILE];
  };

  const Gradients& p;
  const int band;
  Scratch& scratch;

  DEVICE T* stage(int index) const { return scratch.tiles[u32(index) % STAGES][0]; }
  DEVICE u32 offset(int, int slot) const { return slot * TILE; }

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
// transposes them into one of the stages. The gradients leave through the same cells, so that this needs no barrier.
struct Mover {
  static constexpr int AHEAD = STAGES;
  static constexpr bool IS_INDEPENDENT = STAGES > 2;  // of the two tiles in use, which are visible a call sooner
  static constexpr int VECTORS = INPUTS * BAND / VECTOR;  // of a step
  static constexpr int RUN = TILE * VECTORS / THREADS;
  static constexpr int PITCH = TILE + LINE_BYTES / VECTORS / sizeof(T);  // spreads a warp over all banks
  static_assert(BAND % VECTOR == 0 && VECTORS <= 8, "unsupported band");
  using Across = Vector<T, VECTOR>;
  using Along = Vector<T, RUN>;

  // Where the vectors lie at the start of the first sequence.
  struct Locations {
    T* origin[VECTORS];  // null unless it is one aligned run of bytes at every step
    i64 batch_stride[VECTORS], step_stride[VECTORS];
  };

  // A thread's share. Worked out anew on each call, it holds no registers in between.
  struct Share {
    const u32 thread = opaque(int(threadIdx.x));
    const int vector = thread % VECTORS, step = thread / VECTORS * RUN;
  };

  struct Scratch {
    alignas(LINE_BYTES) Across fetched[RUN][THREADS];
    T tiles[STAGES][VECTOR][VECTORS][PITCH];
    Locations sources, targets;
    alignas(VECTOR_BYTES) u32 offsets[BAND][INPUTS];  // of each channel's tiles in a stage
  };

  const Gradients& p;
  const int band;
  Scratch& scratch;

  DEVICE T* stage(int index) const { return scratch.tiles[u32(index) % STAGES][0][0]; }
  DEVICE u32 offset(int channel, int slot) const { return scratch.offsets[channel][slot]; }

  DEVICE void prepare() {
    if (threadIdx.x < VECTORS) locate<false>(scratch.sources), locate<true>(scratch.targets);
    const int channel = threadIdx.x / INPUTS, slot = threadIdx.x % INPUTS;
    const int position = slot == OUTPUT_SLOT ? STREAMS * BAND + channel : position_of(slot, channel);
    if (channel < BAND) scratch.offsets[channel][slot] = (position % VECTOR * VECTORS + position / VECTOR) * PITCH;
  }

  DEVICE void advance(int index, Stops& stops) const {
    const Share own;
    const int slot = TRIPLES ? (own.vector < STREAM_VECTORS * STREAMS ? KEY_SLOT : OUTPUT_SLOT) : own.vector / STREAM_VECTORS;
    if (!TRIPLES && !(GATED && VALUED && !STATES_ONLY) && !is_read(slot)) return;
    const bool writes = is_written(slot) && stops.is_owned(index - 1), arrives = stops.is_fetched(index + AHEAD - 1);
    const bool fetches = stops.is_fetched(index + AHEAD);
    T* cells = scratch.tiles[u32(index + AHEAD - 1) % STAGES][0][own.vector] + swizzle<T>(own.step);
    if (writes) write(own, stops[index - 1], cells);
    await_copies<0>();
    if (arrives) transpose(own, cells);
    if (fetches) fetch(own, stops[index + AHEAD]);
  }

 private:
  static constexpr int STREAM_VECTORS = VECTORS / INPUTS;

  static DEVICE Along& cell(T* cells, int element) { return *reinterpret_cast<Along*>(cells + element * VECTORS * PITCH); }

  // Returns the array of a position in the band, and its column, which is negative past the last channel.
  template <bool OUT>
  DEVICE const Array& find(int position, i64& column) const {
    const int slot = position >= STREAMS * BAND ? OUTPUT_SLOT : slot_at(position);
    const i64 channel = band + (slot == OUTPUT_SLOT ? position % BAND : channel_at(position));
    column = channel >= p.channels ? -1 : slot == OUTPUT_SLOT ? channel : column_of(p, slot, channel);
    return slot == OUTPUT_SLOT ? p.y : OUT ? p.gradient(slot) : p.stream(slot);
  }

  template <bool OUT>
  DEVICE void locate(Locations& found) const {
    const int vector = threadIdx.x;
    i64 first, last;
    find<OUT>(vector * VECTOR + VECTOR - 1, last);
    const Array& array = find<OUT>(vector * VECTOR, first);
    T* origin = array.at<T>(0, first);
    const bool is_run = last >= 0 && array.stride[1] == 1 && (&array == &p.y || has_adjacent_columns(p));
    const bool aligned = is_aligned(origin, VECTOR_BYTES) && array.stride[2] % VECTOR == 0 &&
                         (array.stride[0] % VECTOR == 0 || p.sequences == 1 || p.cu_seqlens);
    found.origin[vector] = is_run && aligned ? origin : nullptr;
    found.batch_stride[vector] = array.stride[0], found.step_stride[vector] = array.stride[2];
  }

  // Calls `visit(i, pointer, exists)` for each step of the thread's vector, or returns false if it is no aligned run.
  template <class Visit>
  static DEVICE bool for_vectors(const Share& own, const Stop& stop, const Locations& locations, Visit visit) {
    T* origin = locations.origin[own.vector];
    const i64 stride = locations.step_stride[own.vector];
    T* pointer = origin + stop.batch * locations.batch_stride[own.vector] + (stop.time + own.step) * stride;
    const int steps = stop.start < 0 ? 0 : stop.remaining - own.step;
#pragma unroll
    for (int i = 0; i < RUN; ++i, pointer += stride) visit(i, pointer, origin && i < steps);
    return origin;
  }

  // Calls `visit(element, i, pointer)` for each of the thread's values that exists.
  template <bool OUT, class Visit>
  DEVICE void for_elements(const Share& own, const Stop& stop, Visit visit) const {
#pragma unroll 1
    for (int element = 0; element < VECTOR; ++element) {
      i64 column;
      const Array& array = find<OUT>(own.vector * VECTOR + element, column);
      T* first = array.at<T>(stop.batch, column, stop.time + own.step);
#pragma unroll
      for (int i = 0; i < RUN; ++i)
        if (column >= 0 && stop.place().holds(own.step + i)) visit(element, i, first + i * array.stride[2]);
    }
  }

  DEVICE void fetch(const Share& own, const Stop stop) const {
    Across* first = &scratch.fetched[0][own.thread];
    const bool is_run = scratch.sources.origin[own.vector];
    for_vectors(own, stop, scratch.sources, [&](int i, const T* source, bool exists) {
      if (is_run) copy_async(first + i * THREADS, source, exists);
    });
    if (is_run) return;
#pragma unroll
    for (int i = 0; i < RUN; ++i) first[i * THREADS] = {};
    for_elements<false>(own, stop, [&](int element, int i, const T* source) {
      reinterpret_cast<T*>(first + i * THREADS)[element] = *source;
    });
  }

  // Word `word` of row `row` of the transpose.
  template <class Source>
  static DEVICE u32 transposed(const Source* rows, int row, int word) {
    if constexpr (SAME<T, f32>) return rows[word].word[row];
    else return __byte_perm(rows[2 * word].word[row / 2], rows[2 * word + 1].word[row / 2], row % 2 ? HIGH_HALVES : LOW_HALVES);
  }

  DEVICE void transpose(const Share& own, T* cells) const {
    Across steps[RUN];
#pragma unroll
    for (int i = 0; i < RUN; ++i) steps[i] = scratch.fetched[i][own.thread];
#pragma unroll
    for (int element = 0; element < VECTOR; ++element) {
      Along run;
#pragma unroll
      for (int word = 0; word < sizeof(run) / 4; ++word) run.word[word] = transposed(steps, element, word);
      cell(cells, element) = run;
    }
  }

  DEVICE void write(const Share& own, const Stop stop, T* cells) const {
    Along runs[VECTOR];
#pragma unroll
    for (int element = 0; element < VECTOR; ++element) runs[element] = cell(cells, element);
    const bool is_run = for_vectors(own, stop, scratch.targets, [&](int i, T* target, bool exists) {
      u32 words[4];
#pragma unroll
      for (int word = 0; word < 4; ++word) words[word] = transposed(runs, i, word);
      if (exists) store_words<4>(target, words);
    });
    if (is_run) return;
    for_elements<true>(own, stop, [&](int element, int i, T* target) { *target = cells[element * VECTORS * PITCH + i]; });
  }
};

#endif
