// The backward kernel's tile loader and storer, one for each layout. It gives each warp its channel's tiles,
// time-contiguous in shared memory, and writes out the gradients that replace them. Tiles are numbered in the
// scheduler's order.
//
// `advance(i)` writes out tile i - 1 and starts to fetch tile i + PREFETCH_DISTANCE. Once the copies of the calls
// before the last PREFETCH_DISTANCE - 1 are awaited, a barrier makes tile i + 1 visible.
#pragma once
#include "streams.cuh"
#include "tile_scheduler.cuh"

constexpr int OUTPUT_SLOT = STREAMS;  // the output's gradient
constexpr int INPUTS = STREAMS + 1;

DEVICE constexpr bool is_read(int slot) {
  return slot == OUTPUT_SLOT || (slot == GATE_SLOT ? GATED : !STATES_ONLY && (slot == KEY_SLOT || VALUED));
}

DEVICE constexpr bool is_written(int slot) { return slot != OUTPUT_SLOT && !STATES_ONLY && is_read(slot); }

struct TileInfoRing {
  static constexpr int SIZE = 8;
  TileInfo ring[SIZE];

  DEVICE TileInfo& operator[](int tile) { return ring[u32(tile) % SIZE]; }
  DEVICE bool is_fetched(int tile) { return tile >= 0 && (*this)[tile].role != NONE; }
  DEVICE bool is_owned(int tile) { return tile >= 0 && (*this)[tile].role == OWN; }
};

#if !CHANNEL_LAST

// One warp, and a ring of tiles. It takes any strides.
struct TileLoadStore {
  static constexpr int PREFETCH_DISTANCE = STAGES - 1;
  static constexpr bool IS_INDEPENDENT = false;

  // The channel's rows in one row of the batch.
  struct alignas(VECTOR_BYTES) Origins {
    T* of[INPUTS];
    i64 batch;
    int vectorise;
  };

  struct Scratch {
    alignas(CACHE_LINE_BYTES) T tiles[STAGES][INPUTS][TILE];
    Origins origins[2];  // to read, and to write
  };

  const BackwardParams& p;
  const int first_channel;
  Scratch& scratch;

  DEVICE T* stage(int index) const { return scratch.tiles[u32(index) % STAGES][0]; }
  static DEVICE u32 offset(int, int slot) { return slot * TILE; }

  DEVICE void prepare() {
    if (lane_id() < 2) scratch.origins[lane_id()].batch = -1;
  }

  DEVICE void advance(int index, TileInfoRing& infos) const {
    if (!STATES_ONLY && infos.is_owned(index - 1)) move<true>(stage(index - 1), infos[index - 1]);
    __syncwarp();
    if (infos.is_fetched(index + PREFETCH_DISTANCE))
      move<false>(stage(index + PREFETCH_DISTANCE), infos[index + PREFETCH_DISTANCE]);
  }

  // Zeroes what was fetched from beside the sequence.
  DEVICE void trim(int index, const TileInfo& info) const {
    constexpr int WORD_STEPS = sizeof(u32) / sizeof(T), BITS = 8 * sizeof(T);
    const TileBounds bounds = info.bounds();
#pragma unroll
    for (int base = 0; base < TILE; base += WARP * VECTOR) {
      const int step = base + optimization_barrier(lane_id()) * VECTOR;
      if (bounds.holds(step) && bounds.holds(step + VECTOR - 1)) continue;
      u32 masks[4] = {};
#pragma unroll
      for (int i = 0; i < VECTOR; ++i)
        masks[i / WORD_STEPS] |= bounds.holds(step + i) ? ~0u >> (32 - BITS) << i % WORD_STEPS * BITS : 0;
#pragma unroll
      for (int slot = 0; slot < INPUTS; ++slot) {
        if (!is_read(slot)) continue;
        auto& cell = *reinterpret_cast<Vector<T, VECTOR>*>(stage(index) + slot * TILE + swizzle<T>(step));
        Vector<T, VECTOR> values = cell;
#pragma unroll
        for (int word = 0; word < 4; ++word) values.word[word] &= masks[word];
        cell = values;
      }
    }
    __syncwarp();
  }

 private:
  template <bool OUT>
  static DEVICE constexpr bool is_moved(int slot) {
    return OUT ? is_written(slot) : is_read(slot);
  }

  template <bool OUT>
  DEVICE const Array& array(int slot) const {
    return slot == OUTPUT_SLOT ? p.y : OUT ? p.gradient(slot) : p.stream(slot);
  }

  DEVICE i64 column(int slot) const {
    return slot == OUTPUT_SLOT ? optimization_barrier(first_channel)
                               : column_of(p, slot, optimization_barrier(first_channel));
  }

  DEVICE bool runs_on(int slot) const {
    return SHORT_TAPS == 0 && optimization_barrier(first_channel) + 1 < int(p.channels) &&
           array<false>(slot).can_run_on(1, VECTOR);
  }

  // Tiles are aligned in x1, and so in every tensor that lies a whole number of vectors from it.
  template <bool OUT>
  DEVICE void locate(i64 batch) const {
    const int slot = optimization_barrier(lane_id()) % INPUTS;
    T* origin = array<OUT>(slot).template at<T>(batch, column(slot));
    const bool vectorises = array<OUT>(slot).stride[2] == 1 &&
                            (origin - p.x1.at<T>(batch, optimization_barrier(first_channel))) % VECTOR == 0;
    const u32 misfits = __ballot_sync(ALL_LANES, is_moved<OUT>(slot) && !vectorises);
    Origins& origins = scratch.origins[OUT];
    __syncwarp();  // every lane has read the old ones
    if (lane_id() < INPUTS) origins.of[slot] = origin;
    const bool tiles_align =
        p.leads ||
        (MODAL && !p.cu_seqlens && is_aligned(p.x1.at<T>(batch, optimization_barrier(first_channel)), VECTOR_BYTES));
    if (lane_id() == 0) origins.batch = batch, origins.vectorise = !misfits && tiles_align && p.x1.stride[2] == 1;
    // Without a lead, misaligned rows are loaded through registers, so the next one had better be in L2.
    const int step = optimization_barrier(lane_id()) / INPUTS * (CACHE_LINE_BYTES / sizeof(T));
    if (MODAL && !OUT && !p.leads && batch > 0 && is_read(slot) && step < p.length + VECTOR)
      prefetch_l2(origin - array<OUT>(slot).stride[0] + step);
    __syncwarp();
  }

  template <bool OUT>
  DEVICE void move(T* staged, const TileInfo& info) const {
    const Origins& origins = scratch.origins[OUT];
    if (origins.batch != info.batch) locate<OUT>(info.batch);
    const i64 time = info.time;
    const TileBounds bounds = info.bounds();
    const int lane = optimization_barrier(lane_id());
    // What a whole tile brings from beside the sequence is trimmed later.
    if (origins.vectorise && (OUT ? bounds.is_inside() : time >= 0 && time + TILE <= p.length)) {
      const Origins rows = origins;
#pragma unroll
      for (int i = 0; i < TILE / (WARP * VECTOR) * INPUTS; ++i) {
        const int slot = i % INPUTS, step = (i / INPUTS * WARP + lane) * VECTOR;
        T *cell = staged + swizzle<T>(step) + slot * TILE, *global = rows.of[slot] + time + step;
        if (!is_moved<OUT>(slot)) continue;
        if (OUT) store_words<4>(global, Vector<T, VECTOR>(*reinterpret_cast<Vector<T, VECTOR>*>(cell)).word);
        else cp_async(cell, global);
      }
      return;
    }
#pragma unroll 1
    for (int slot = 0; slot < INPUTS; ++slot) {
      if (!is_moved<OUT>(slot)) continue;
      const Row row(array<OUT>(slot), origins.of[slot], time);
      if (OUT) row.write<false>(array<OUT>(slot), 0, bounds, staged + slot * TILE);
      else row.fetch<false>(array<OUT>(slot), 0, bounds, runs_on(slot), staged + slot * TILE);
    }
  }
};

#else

// A thread owns one vector of the channel tile over a run of steps. It copies them to a place of its own, and from
// there transposes them into one of the stages. The gradients leave through the same cells, so that this needs no
// barrier. Where rows are SHIFTED against each other, it copies both vectors that its own lies in, and a warp writes
// its gradients together, with a lane for each channel.
struct TileLoadStore {
  static constexpr int PREFETCH_DISTANCE = STAGES;
  static constexpr bool IS_INDEPENDENT = STAGES > 2;  // of the two tiles in use, which are visible a call sooner
  static constexpr int VECTORS = INPUTS * TILE_CHANNELS / VECTOR;  // of a step
  static constexpr int RUN = TILE * VECTORS / THREADS;
  static constexpr int PITCH = TILE + CACHE_LINE_BYTES / VECTORS / sizeof(T);  // spreads a warp over all banks
  static constexpr int LAYER = VECTORS * PITCH + (SHIFTED ? VECTOR : 0);       // the same element of every vector
  static_assert(TILE_CHANNELS % VECTOR == 0 && VECTORS <= 8, "unsupported channel tile");
  using Across = Vector<T, VECTOR>;
  using Along = Vector<T, RUN>;

  // Where the vectors lie at the start of the first sequence.
  struct Locations {
    T* origin[VECTORS];   // null unless it is one aligned run of bytes at every step
    T* shifted[VECTORS];  // null unless it is one run that is not aligned
    i64 batch_stride[VECTORS], step_stride[VECTORS];
  };

  // A thread's share. Worked out anew on each call, it holds no registers in between.
  struct Share {
    const u32 thread = optimization_barrier(int(threadIdx.x));
    const int vector = thread % VECTORS, step = thread / VECTORS * RUN;
  };

  struct Scratch {
    alignas(CACHE_LINE_BYTES) Across fetched[SHIFTED ? 2 * RUN : RUN][THREADS];
    T tiles[STAGES][VECTOR][LAYER];
    Locations sources, targets;
  };

  const BackwardParams& p;
  const int first_channel;
  Scratch& scratch;

  DEVICE T* stage(int index) const { return scratch.tiles[u32(index) % STAGES][0]; }

  // Where a channel's tile lies in a stage.
  static DEVICE u32 offset(int channel, int slot) {
    return offset(slot == OUTPUT_SLOT ? STREAMS * TILE_CHANNELS + channel : position_of(slot, channel));
  }

  DEVICE void trim(int, const TileInfo&) const {}  // nothing is fetched from beside the sequence

  DEVICE void prepare() {
    if (threadIdx.x < VECTORS) locate<false>(scratch.sources), locate<true>(scratch.targets);
  }

  DEVICE void advance(int index, TileInfoRing& infos) const {
    if (SHIFTED && !STATES_ONLY && infos.is_owned(index - 1)) write_by_channels(infos[index - 1], stage(index - 1));
    const Share own;
    const int slot =
        TRIPLES ? (own.vector < STREAM_VECTORS * STREAMS ? KEY_SLOT : OUTPUT_SLOT) : own.vector / STREAM_VECTORS;
    if (!TRIPLES && !(GATED && VALUED && !STATES_ONLY) && !is_read(slot)) return;
    const bool writes = is_written(slot) && infos.is_owned(index - 1),
               arrives = infos.is_fetched(index + PREFETCH_DISTANCE - 1);
    const bool fetches = infos.is_fetched(index + PREFETCH_DISTANCE);
    T* cells = stage(index + PREFETCH_DISTANCE - 1) + own.vector * PITCH + swizzle<T>(own.step);
    if (!SHIFTED && writes) write(own, infos[index - 1], cells);
    cp_async_wait<0>();
    if (SHIFTED && arrives) align(own, infos[index + PREFETCH_DISTANCE - 1]);
    if (arrives) transpose(own, cells);
    if (fetches) fetch(own, infos[index + PREFETCH_DISTANCE]);
  }

 private:
  static constexpr int STREAM_VECTORS = VECTORS / INPUTS;

  static DEVICE u32 offset(u32 position) { return position % VECTOR * LAYER + position / VECTOR * PITCH; }
  static DEVICE Along& cell(T* cells, int element) { return *reinterpret_cast<Along*>(cells + element * LAYER); }

  // Returns the array of a position in the channel tile, and its column, which is negative past the last channel.
  template <bool OUT>
  DEVICE const Array& find(int position, i64& column) const {
    const int slot = position >= STREAMS * TILE_CHANNELS ? OUTPUT_SLOT : slot_at(position);
    const i64 channel = first_channel + (slot == OUTPUT_SLOT ? position % TILE_CHANNELS : channel_at(position));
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
    const bool is_adjacent = array.stride[1] == 1 && (&array == &p.y || has_adjacent_columns(p));
    const bool is_run = last >= 0 && is_adjacent;
    const bool aligned = is_aligned(origin, VECTOR_BYTES) && array.stride[2] % VECTOR == 0 &&
                         (array.stride[0] % VECTOR == 0 || p.sequences == 1 || p.cu_seqlens);
    found.origin[vector] = is_run && aligned ? origin : nullptr;
    // A load may run on past the last channel, into the next step.
    const bool shifts = !(is_run && aligned) && first >= 0 && is_adjacent && array.can_run_on(2, 2 * VECTOR);
    found.shifted[vector] = shifts ? origin : nullptr;
    found.batch_stride[vector] = array.stride[0], found.step_stride[vector] = array.stride[2];
  }

  // Calls `visit(i, pointer, exists)` for each step of the thread's vector, or returns false if it is no aligned run.
  template <class Visit>
  static DEVICE bool for_vectors(const Share& own, const TileInfo& info, const Locations& locations, Visit visit) {
    T* origin = locations.origin[own.vector];
    const i64 stride = locations.step_stride[own.vector];
    T* pointer = origin + info.batch * locations.batch_stride[own.vector] + (info.time + own.step) * stride;
    const int steps = info.start < 0 ? 0 : info.remaining - own.step;
#pragma unroll
    for (int i = 0; i < RUN; ++i, pointer += stride) visit(i, pointer, origin && i < steps);
    return origin;
  }

  // Returns the thread's first step if its vector is a misaligned run, and the steps on either side of its own exist.
  static DEVICE T* shifted_run(const Share& own, const TileInfo& info, const Locations& locations) {
    T* origin = locations.shifted[own.vector];
    if (!SHIFTED || !origin || info.start < 0 || info.time + own.step == 0 || own.step + RUN >= info.remaining)
      return nullptr;
    return origin + info.batch * locations.batch_stride[own.vector] +
           (info.time + own.step) * locations.step_stride[own.vector];
  }

  // Calls `visit(element, i, pointer)` for each of the thread's values that exists.
  template <bool OUT, class Visit>
  DEVICE void for_elements(const Share& own, const TileInfo& info, Visit visit) const {
#pragma unroll 1
    for (int element = 0; element < VECTOR; ++element) {
      i64 column;
      const Array& array = find<OUT>(own.vector * VECTOR + element, column);
      T* first = array.at<T>(info.batch, column, info.time + own.step);
#pragma unroll
      for (int i = 0; i < RUN; ++i)
        if (column >= 0 && info.bounds().holds(own.step + i)) visit(element, i, first + i * array.stride[2]);
    }
  }

  DEVICE void fetch(const Share& own, const TileInfo info) const {
    Across* first = &scratch.fetched[0][own.thread];
    const bool is_run = scratch.sources.origin[own.vector];
    for_vectors(own, info, scratch.sources, [&](int i, const T* source, bool exists) {
      if (is_run) cp_async(first + i * THREADS, source, exists);
    });
    if (is_run) return;
    if (const T* source = shifted_run(own, info, scratch.sources)) {
      const i64 stride = scratch.sources.step_stride[own.vector];
#pragma unroll
      for (int i = 0; i < RUN; ++i, source += stride) {
        const T* aligned = reinterpret_cast<const T*>(reinterpret_cast<i64>(source) & -VECTOR_BYTES);
        cp_async(first + i * THREADS, aligned);
        cp_async(first + (RUN + i) * THREADS, aligned + VECTOR, aligned != source);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < RUN; ++i) first[i * THREADS] = {};
    for_elements<false>(own, info, [&](int element, int i, const T* source) {
      reinterpret_cast<T*>(first + i * THREADS)[element] = *source;
    });
  }

  DEVICE void align(const Share& own, const TileInfo& info) const {
    const T* source = shifted_run(own, info, scratch.sources);
    if (!source) return;
    Across* cell = &scratch.fetched[0][own.thread];
    const u32 step = scratch.sources.step_stride[own.vector] * sizeof(T);
    u32 shift = reinterpret_cast<i64>(source);
#pragma unroll 1
    for (int i = 0; i < RUN; ++i, cell += THREADS, shift += step) {
      Across whole;
      cut_out(whole.word, cell[0], cell[RUN * THREADS], shift);
      *cell = whole;
    }
  }

  // Word `word` of row `row` of the transpose.
  template <class Source>
  static DEVICE u32 transposed(const Source* rows, int row, int word) {
    if constexpr (SAME<T, f32>) return rows[word].word[row];
    else
      return __byte_perm(rows[2 * word].word[row / 2], rows[2 * word + 1].word[row / 2],
                         row % 2 ? HIGH_HALVES : LOW_HALVES);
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

  DEVICE void write(const Share& own, const TileInfo info, T* cells) const {
    Along runs[VECTOR];
#pragma unroll
    for (int element = 0; element < VECTOR; ++element) runs[element] = cell(cells, element);
    const bool is_run = for_vectors(own, info, scratch.targets, [&](int i, T* target, bool exists) {
      u32 words[4];
#pragma unroll
      for (int word = 0; word < 4; ++word) words[word] = transposed(runs, i, word);
      if (exists) store_words<4>(target, words);
    });
    if (is_run) return;
    for_elements<true>(own, info, [&](int element, int i, T* target) { *target = cells[element * LAYER + i]; });
  }

  // A warp takes the steps whose cells its own threads fill.
  DEVICE void write_by_channels(const TileInfo& info, const T* staged) const {
    const u32 thread = optimization_barrier(int(threadIdx.x));
    const int step = thread / TILE_CHANNELS * HELD, steps = info.start < 0 ? 0 : info.remaining - step;
#pragma unroll 1
    for (int third = 0; third < STREAMS; ++third) {
      const int position = third * TILE_CHANNELS + thread % TILE_CHANNELS;
      i64 column;
      const Array& array = find<true>(position, column);
      if (column < 0 || !(TRIPLES || is_written(third))) continue;
      const auto values = *reinterpret_cast<const Vector<T, HELD>*>(staged + offset(position) + swizzle<T>(step));
      T* target = array.at<T>(info.batch, column, info.time + step);
#pragma unroll
      for (int i = 0; i < HELD; ++i, target += array.stride[2])
        if (i < steps) *target = values.element(i);
    }
    __syncwarp();
  }
};

#endif
