// A causal depthwise convolution of a few taps, forward or BACKWARD, in registers.
//
// A thread walks a span of time in patches, loading the next while it works on this one. The few steps that a patch
// needs on either side are loaded again, from the cache, so threads never wait for each other. Backward, a thread also
// sums the weights' gradient over its span, and fold.cu adds the spans.
#include "conv_patch.cuh"

// Each row's taps, then its bias.
using Filters = float[ROWS][TAPS + 1];

// Nothing here waits for a load, so they are all in flight together with the first patch's.
struct RawFilters {
  WEIGHT taps[ROWS][TAPS];
  BIAS bias[ROWS];

  DEVICE RawFilters(const Params& p, const Place& place) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const u32 channel = place.channel + min(row, place.rows - 1);
      const WEIGHT* source = p.weight.at<WEIGHT>(channel);
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap, source += p.weight.stride[1]) taps[row][tap] = *source;
      bias[row] = p.bias ? *p.bias.at<BIAS>(channel) : BIAS{};
    }
  }

  DEVICE void widen_to(Filters& filters, float scale) const {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) filters[row][tap] = scale * widen(taps[row][tap]);
      filters[row][TAPS] = scale * widen(bias[row]);
    }
  }
};

template <class Input>
DEVICE float convolve(const Filters& filters, const Input& x, int row, int step) {
  float sum = filters[row][TAPS];
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) sum = fmaf(filters[row][tap], x(row, step + tap - HISTORY), sum);
  return sum;
}

struct Cursors {
  Cursor x, y, dx;
};

struct Forward {
  static constexpr float SCALE = SILU ? -LOG2_E : 1.f;  // of the filters, which saves the sigmoid a product
  Window<HISTORY, 0> x;

  DEVICE void load(const Params& p, const Cursors& at, const Place& place, int start) {
    x.load(at.x, p.state, place, start);
  }

  DEVICE void run(const Cursors& at, const Place& place, int start, const Filters& filters, Filters&) {
    store_patch(at.y, place, start, [&](int row, int step) {
      const float sum = convolve(filters, x, row, step);
      return SILU ? sum * fast_reciprocal(fmaf(fast_exp2(sum), SCALE, SCALE)) : sum;
    });
  }
};

struct Backward {
  static constexpr float SCALE = 1.f;
  Window<HISTORY, SILU ? HISTORY : 0> x;
  Window<0, HISTORY> dy;

  DEVICE void load(const Params& p, const Cursors& at, const Place& place, int start) {
    x.load(at.x, p.state, place, start), dy.load(at.y, p.state, place, start);
  }

  DEVICE void run(const Cursors& at, const Place& place, int start, const Filters& filters, Filters& dfilters) {
    float dsums[ROWS][STEPS + HISTORY];
    const auto differentiate = [&](int row, int step) {
      float dsum = dy(row, step);
      if constexpr (SILU) {
        const float sum = convolve(filters, x, row, step);
        dsum *= silu_slope(sum, sigmoid(sum));
      }
      dsums[row][step] = dsum;
      if (step >= STEPS) return;
      dfilters[row][TAPS] += dsum;
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap)
        dfilters[row][tap] = fmaf(dsum, x(row, step + tap - HISTORY), dfilters[row][tap]);
    };
#pragma unroll
    for (int i = 0; i < ROWS * HISTORY; ++i) differentiate(i % ROWS, i / ROWS);
    store_patch(at.dx, place, start, [&](int row, int step) {
      differentiate(row, step + HISTORY);
      float dx = 0.f;
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) dx = fmaf(filters[row][tap], dsums[row][step + HISTORY - tap], dx);
      return dx;
    });
  }
};

using Patch = Choose<BACKWARD, Backward, Forward>::Type;

DEVICE void store_part(const Params& p, Filters& dfilters, i64 part, u32 channel, int lanes, bool writes) {
#pragma unroll
  for (int other = 1; other < WARP && !CHANNEL_LAST; other *= 2) {
    if (other >= lanes) break;
#pragma unroll
    for (int tap = 0; tap <= TAPS; ++tap) dfilters[0][tap] += __shfl_xor_sync(ALL_LANES, dfilters[0][tap], other);
  }
  if (!writes) return;
  float* target = p.dweight.at<float>(part) + channel;
#pragma unroll
  for (int tap = 0; tap <= TAPS; ++tap, target += p.dweight.stride[1]) {
    float sums[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) sums[row] = dfilters[row][tap];
    if constexpr (CHANNEL_LAST) store_vector<ROWS>(target, sums);
    else *target = sums[0];
  }
}

KERNEL(THREADS, RESIDENT_BLOCKS, Params) {
  // Threads are numbered by time lane, then along the contiguous axis, then the other, then by row of the batch.
  const u32 lane_bits = CHANNEL_LAST ? 0 : p.lane_bits, lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
  u32 batch = blockIdx.x * (THREADS >> lane_bits) + (threadIdx.x >> lane_bits);
  const u32 first = (CHANNEL_LAST ? p.row_groups : p.spans).take(batch);
  const u32 second = (CHANNEL_LAST ? p.spans : p.row_groups).take(batch);
  const u32 span = CHANNEL_LAST ? second : first, channel = (CHANNEL_LAST ? first : second) * ROWS;
  Place place = {channel, batch, int(min(u32(p.channels) - channel, u32(ROWS)))};
  const RawFilters raw(p, place);

  // Patches lie where the row's address is aligned, so that rows of any length move as vectors.
  const u32 address = u32(reinterpret_cast<i64>(p.x.data)) / sizeof(Element) + u32(p.x.offset(batch, channel, 0));
  const i64 span_start = i64(span) * u32(p.span_steps) - (CHANNEL_LAST ? 0 : address % WIDTH);
  const bool is_last = span + 1 == u32(p.spans.value), exists = batch < u32(p.batch);
  const int span_steps = !exists ? 0 : is_last ? p.sequences.length - span_start : p.span_steps, stride = lanes * STEPS;
  const Cursors at = {
      {p.x, batch, place, span_start}, {p.y, batch, place, span_start}, {p.dx, batch, place, span_start}};

  Filters filters, dfilters = {};
  Sequence sequence = {batch, batch, 0, p.sequences.length};
  if (PACKED) sequence = p.sequences.holding(0, span_start);
  while (true) {
    constexpr i64 FAR = 1 << 30;
    place.sequence = sequence.index;
    place.low = clamp(sequence.start - span_start, -FAR, FAR), place.high = clamp(sequence.end - span_start, -FAR, FAR);
    const int end = min(span_steps, place.high);
    int start = (PACKED ? max(place.low, 0) / STEPS + lane : lane) * STEPS;

    Patch patch, next;
    if (start < end) patch.load(p, at, place, start);
    raw.widen_to(filters, Patch::SCALE);
    for (; start < end; start += stride) {
      if (start + stride < end) next.load(p, at, place, start + stride);
      patch.run(at, place, start, filters, dfilters);
      patch = next;
    }
    if (!PACKED || place.high >= span_steps) break;
    sequence = p.sequences[sequence.index + 1];
  }
  if (BACKWARD) store_part(p, dfilters, i64(batch) * p.spans.value + span, channel, lanes, exists && lane == 0);
}
