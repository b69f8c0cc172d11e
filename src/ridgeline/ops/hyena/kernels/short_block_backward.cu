// Backward pass of Evo 2's short Hyena block: a filter of up to 7 taps between streams that have 3 each. So few taps
// cost less as multiply-adds than the transposes that tensor cores need.
//
// A CTA of one warp takes 64 channels through a segment of time, and a lane holds sliding windows of two channels in
// registers. A row of the projection's gradient is complete LAG steps after that row was read. It takes the place of
// the row just read in shared memory, from where it leaves in whole vectors.
//
// Stages are counted from each sequence's start, and belong to the segment in which they begin. A stage of zeros
// follows a sequence's last one. It completes the last rows, and leaves the windows empty for the next sequence.
//
// Parameters: ELEMENT (bf16 or f16), FLIPPED, STAGES, BLOCKS_PER_SM.
#include "sequences.cuh"

using T = ELEMENT;
using Pair = Vector<T, 2>;

constexpr int STREAMS = 3, GATE = FLIPPED ? 1 : 0, KEY = 1 - GATE, VALUE = 2;
constexpr int TAPS = 7, SHORT_TAPS = 3, HISTORY = TAPS - 1, HALO = SHORT_TAPS - 1;
constexpr int LAG = HISTORY + HALO;  // and the rows of a stage
constexpr int WARM_UP = 2 * LAG;     // the gate's gradient also needs the LAG rows before its own
constexpr int TILE_CHANNELS = 2 * WARP;
constexpr int VECTOR = VECTOR_BYTES / sizeof(T), Z_LANES = STREAMS * TILE_CHANNELS / VECTOR;

struct Params {
  Array z, dy, dz;                                              // (batch, column, time), with adjacent columns
  Array short_weight, weights, skip;                            // as in params.cuh
  Array short_weight_partials, weight_partials, skip_partials;  // (column or channel, and CTA; -; tap)
  Sequences sequences;
  i64 channels, group_size, taps;
  i64 ctas;      // of each channel tile, over the whole batch
  i64 segments;  // of a row of the batch
  i64 steps;     // of a segment, a multiple of LAG
};

struct alignas(VECTOR_BYTES) Row {
  Pair z[WARP][STREAMS], dy[WARP];
};

// Index i is the value of i steps ago.
template <int COUNT>
struct Window {
  float values[COUNT] = {};

  DEVICE float& operator[](int age) { return values[age]; }

  DEVICE void push(float value) {
#pragma unroll
    for (int i = COUNT - 1; i > 0; --i) values[i] = values[i - 1];
    values[0] = value;
  }

  template <int LAGS>
  DEVICE float filter(const float (&taps)[LAGS]) const {
    float sum = taps[LAGS - 1] * values[LAGS - 1];
#pragma unroll
    for (int lag = LAGS - 2; lag >= 0; --lag) sum = fmaf(taps[lag], values[lag], sum);
    return sum;
  }
};

// A causal filter and its transpose, a step at a time.
template <int LAGS>
struct Filter {
  float taps[LAGS], dtaps[LAGS] = {};  // lag 0 first
  Window<LAGS> dinput;                 // partial sums

  // Takes the gradient of the output whose latest input is `age` steps old. Returns that of its earliest input, which
  // no later output depends on.
  template <int COUNT>
  DEVICE float backward(float gradient, Window<COUNT>& input, int age) {
    dinput.push(taps[0] * gradient);
#pragma unroll
    for (int lag = 0; lag < LAGS; ++lag) {
      dtaps[lag] = fmaf(gradient, input[age + lag], dtaps[lag]);
      if (lag > 0) dinput[lag] = fmaf(taps[lag], gradient, dinput[lag]);
    }
    return dinput[LAGS - 1];
  }

  DEVICE void forget_gradient() {
#pragma unroll
    for (float& each : dtaps) each = 0.f;
  }
};

struct Channel {
  Filter<SHORT_TAPS> short_filters[STREAMS];
  Filter<TAPS> inner;
  Window<LAG + 1> z[STREAMS];
  Window<TAPS> x1, v, u, dgate;

  DEVICE void prepare(const Params& p, u32 channel) {
#pragma unroll
    for (int i = 0; i < STREAMS * SHORT_TAPS; ++i)
      short_filters[i / SHORT_TAPS].taps[i % SHORT_TAPS] =
          p.short_weight.load(STREAMS * channel + i / SHORT_TAPS, HALO - i % SHORT_TAPS);
#pragma unroll
    for (int lag = 0; lag < TAPS; ++lag) {
      const float tap = p.weights.load(channel / u32(p.group_size), min(lag, int(p.taps) - 1));
      inner.taps[lag] = lag < p.taps ? tap : 0.f;
    }
    inner.taps[0] += p.skip.load_or(0.f, channel);
  }

  // Replaces a row's three columns by the gradients of those LAG steps before.
  DEVICE void step(float* columns, float dy) {
    const auto stream = [&](int slot) {
      z[slot].push(columns[slot]);
      return z[slot].filter(short_filters[slot].taps);
    };
    x1.push(stream(KEY)), v.push(stream(VALUE)), u.push(x1[0] * v[0]);
    const float du = inner.backward(dy * stream(GATE), u, 0);
    dgate.push(short_filters[GATE].backward(dy * u.filter(inner.taps), z[GATE], 0));
    columns[GATE] = dgate[HISTORY];
    columns[KEY] = short_filters[KEY].backward(du * v[HISTORY], z[KEY], HISTORY);
    columns[VALUE] = short_filters[VALUE].backward(du * x1[HISTORY], z[VALUE], HISTORY);
  }

  DEVICE void forget_gradients() {
    inner.forget_gradient();
#pragma unroll
    for (auto& each : short_filters) each.forget_gradient();
  }

  DEVICE void finish(const Params& p, i64 channel, u32 cta) const {
#pragma unroll
    for (int i = 0; i < STREAMS * SHORT_TAPS; ++i)
      *p.short_weight_partials.at<f32>((STREAMS * channel + i / SHORT_TAPS) * p.ctas + cta, 0, HALO - i % SHORT_TAPS) =
          short_filters[i / SHORT_TAPS].dtaps[i % SHORT_TAPS];
#pragma unroll
    for (int lag = 0; lag < TAPS; ++lag)
      if (lag < p.taps) *p.weight_partials.at<f32>(channel * p.ctas + cta, 0, lag) = inner.dtaps[lag];
    if (p.skip) *p.skip_partials.at<f32>(channel * p.ctas + cta) = inner.dtaps[0];
  }
};

// Runs a sequence's stages that begin in [first, last). Times are counted from the sequence's start.
DEVICE void sweep(const Params& p, Channel (&channels)[2], u32 first_channel, const Sequence& sequence, int first,
                  int last) {
  auto& ring = shared_memory<Row[STAGES][LAG]>();
  const int length = sequence.end - sequence.start, begin = max(first - WARM_UP, 0);
  const int end = ceil_div(last, LAG) * LAG < length ? last : length + LAG;

  // A lane moves the same vector of every row.
  const int lane = lane_id();
  const bool has_z = lane < Z_LANES;
  const i64 column = has_z ? STREAMS * first_channel + lane * VECTOR : first_channel + (lane - Z_LANES) * VECTOR;
  const T* source =
      has_z ? p.z.at<T>(sequence.batch, column, sequence.start) : p.dy.at<T>(sequence.batch, column, sequence.start);
  const i64 pitch = has_z ? p.z.stride[2] : p.dy.stride[2];
  const auto own_vector = [&](Row& row) { return reinterpret_cast<Vector<T, VECTOR>*>(&row) + lane; };
  const auto fetch = [&](int stage, int time) {
    const int rows = time < end ? length - time : 0;
    const T* row = source + time * pitch;
#pragma unroll
    for (int i = 0; i < LAG; ++i, row += pitch) cp_async(own_vector(ring[stage][i]), row, i < rows);
    cp_async_commit();
  };
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) fetch(stage, begin + stage * LAG);

  int stage = 0;
#pragma unroll 1
  for (int time = begin; time < end; time += LAG, stage = stage + 1 < STAGES ? stage + 1 : 0) {
    // Only a segment's first sequence can have a warm-up.
    if (time == first && first > 0) channels[0].forget_gradients(), channels[1].forget_gradients();
    cp_async_wait<STAGES - 1>();
    __syncwarp();
#pragma unroll
    for (Row& row : ring[stage]) {
      float columns[2 * STREAMS];
      const Pair dy = row.dy[lane];
#pragma unroll
      for (int i = 0; i < STREAMS; ++i) load_vector<2>(columns + 2 * i, reinterpret_cast<T*>(&row.z[lane][i]));
      channels[0].step(columns, dy[0]), channels[1].step(columns + STREAMS, dy[1]);
#pragma unroll
      for (int i = 0; i < STREAMS; ++i) row.z[lane][i] = to_vector<T, 2>(columns + 2 * i);
    }
    __syncwarp();

    const int rows = has_z && time >= max(first, LAG) ? length + LAG - time : 0;
    T* target = p.dz.at<T>(sequence.batch, column, sequence.start + time - LAG);
#pragma unroll
    for (int i = 0; i < LAG; ++i, target += p.dz.stride[2]) {
      const Vector<T, VECTOR> gradient = *own_vector(ring[stage][i]);
      if (i < rows) store_words<4>(target, gradient.word);
    }
    fetch(stage, time + STAGES * LAG);
  }
  cp_async_wait<0>();
}

KERNEL(WARP, BLOCKS_PER_SM, Params) {
  const u32 channel_tiles = p.channels / TILE_CHANNELS, cta = blockIdx.x / channel_tiles;
  const u32 first_channel = blockIdx.x % channel_tiles * TILE_CHANNELS, channel = first_channel + 2 * lane_id();
  const i64 start = cta % u32(p.segments) * p.steps, end = min(start + p.steps, p.sequences.length);

  Channel channels[2];
  channels[0].prepare(p, channel), channels[1].prepare(p, channel + 1);
#pragma unroll 1
  for (int index = p.sequences.holding(cta / u32(p.segments), start).index;; ++index) {
    const Sequence sequence = p.sequences[index];
    const int first = ceil_div(max(start - sequence.start, 0ll), LAG) * LAG;
    const int last = min(end, sequence.end) - sequence.start;
    if (first < last) sweep(p, channels, first_channel, sequence, first, last);
    if (sequence.end >= end) break;
  }
  channels[0].finish(p, channel, cta), channels[1].finish(p, channel + 1, cta);
}
