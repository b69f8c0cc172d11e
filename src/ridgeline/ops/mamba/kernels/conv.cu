// Causal depthwise conv1d of a few taps, y = act(conv(x, weight) + bias), forward or BACKWARD, as a sliding window in
// registers.
//
// A thread takes a range of time in patches, loading the next while it works on this one. Channel-last, its patches
// follow one another, and the filter warms up once. Time-contiguous, they alternate with its neighbours', and each
// loads its own halo again, from the cache. Threads never wait for each other. Backward, a thread also sums the
// weights' gradient over its range, and reduction.cu adds those partial sums.
#include "conv_patch.cuh"

// Each row's taps, then its bias.
using Filters = float[ROWS][TAPS + 1];

// Nothing here waits for a load, so they are all in flight together with the first patch's.
struct RawFilters {
  WEIGHT taps[ROWS][TAPS];
  BIAS bias[ROWS];

  DEVICE RawFilters(const Params& p, const PatchBounds& bounds) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const u32 channel = bounds.channel + min(row, bounds.rows - 1);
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

struct Cursors {
  Cursor x, y, dx;
};

// A step's dx needs the HISTORY steps after it, so backward the inputs run that far ahead of the results.
constexpr int LEAD = BACKWARD ? HISTORY : 0;

template <int FROM, int TO>
struct Inputs {
  Window<FROM, TO, true> x;
  Window<(FROM > 0 ? FROM : 0), TO, false> dy;

  DEVICE void load(const Params& p, const Cursors& at, const PatchBounds& bounds, int start) {
    x.load(at.x, p.state, bounds, start);
    if (BACKWARD) dy.load(at.y, p.state, bounds, start);
  }
};

using WarmUp = Inputs<-HISTORY, LEAD>;
using Patch = Inputs<CHANNEL_LAST ? LEAD : -HISTORY, STEPS + LEAD>;

// The filter as a machine that is fed one step at a time.
struct Filter {
  static constexpr float SCALE =
      SILU && !BACKWARD ? -LOG2_E : 1.f;  // of the weights, which saves the sigmoid a product
  Filters weights, dweights;
  float x[ROWS][TAPS], dsums[ROWS][TAPS];  // the newest last

  template <class Inputs>
  DEVICE void warm_up(const Inputs& inputs, const PatchBounds& bounds, int start) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
#pragma unroll
      for (int step = -HISTORY; step < 0; ++step) push(x[row], inputs.x(row, step));
      // The weights' gradient has these steps from the patch before, if that one was in the sequence.
#pragma unroll
      for (int step = 0; step < LEAD; ++step) differentiate(inputs, row, step, bounds.low >= start);
    }
  }

  DEVICE void run(const Patch& patch, const Cursors& at, const PatchBounds& bounds, int start) {
    store_patch(BACKWARD ? at.dx : at.y, bounds, start, [&](int row, int step) {
      if (!BACKWARD) {
        const float sum = feed(row, patch.x(row, step));
        return SILU ? sum * fast_reciprocal(fmaf(fast_exp2(sum), SCALE, SCALE)) : sum;
      }
      differentiate(patch, row, step + LEAD, true);
      float dx = weights[row][0] * dsums[row][HISTORY];
#pragma unroll
      for (int tap = 1; tap < TAPS; ++tap) dx = fmaf(weights[row][tap], dsums[row][HISTORY - tap], dx);
      return dx;
    });
  }

 private:
  static DEVICE void push(float (&values)[TAPS], float value) {
#pragma unroll
    for (int i = 0; i < TAPS; ++i) values[i] = i < HISTORY ? values[(i + 1) % TAPS] : value;
  }

  DEVICE float feed(int row, float value) {
    push(x[row], value);
    float sum = weights[row][TAPS];
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) sum = fmaf(weights[row][tap], x[row][tap], sum);
    return sum;
  }

  template <class Inputs>
  DEVICE void differentiate(const Inputs& inputs, int row, int step, bool counts) {
    const float sum = feed(row, inputs.x(row, step));
    const float dsum = inputs.dy(row, step) * (SILU ? silu_slope(sum, sigmoid(sum)) : 1.f);
    push(dsums[row], dsum);
    if (!counts) return;
    dweights[row][TAPS] += dsum;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) dweights[row][tap] = fmaf(dsum, x[row][tap], dweights[row][tap]);
  }
};

// Asks L2 for the patch that is L2_PREFETCH_DISTANCE ahead, and on a thread's first turn for those on the way.
DEVICE void prefetch(const Cursors& at, int start, int stride, int end, bool is_first) {
  for (int ahead = is_first ? 2 : L2_PREFETCH_DISTANCE; ahead <= L2_PREFETCH_DISTANCE && start + ahead * stride < end;
       ++ahead) {
    prefetch_l2(at.x.origin + start + ahead * stride);
    if (BACKWARD) prefetch_l2(at.y.origin + start + ahead * stride);
  }
}

DEVICE void store_partial(const Params& p, Filters& dfilters, i64 partial, u32 channel, int lanes, bool writes) {
#pragma unroll
  for (int other = 1; other < WARP && !CHANNEL_LAST; other *= 2) {
    if (other >= lanes) break;
#pragma unroll
    for (int tap = 0; tap <= TAPS; ++tap) dfilters[0][tap] += __shfl_xor_sync(ALL_LANES, dfilters[0][tap], other);
  }
  if (!writes) return;
  float* target = p.dweight.at<float>(partial) + channel;
#pragma unroll
  for (int tap = 0; tap <= TAPS; ++tap, target += p.dweight.stride[1]) {
    float sums[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) sums[row] = dfilters[row][tap];
    if constexpr (CHANNEL_LAST) store_vector<ROWS>(target, sums);
    else *target = sums[0];
  }
}

KERNEL(THREADS, BLOCKS_PER_SM, Params) {
  // Threads are numbered by time lane, then along the contiguous axis, then the other, then by row of the batch.
  const u32 lane_bits = CHANNEL_LAST ? 0 : p.lane_bits, lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
  u32 batch = blockIdx.x * (THREADS >> lane_bits) + (threadIdx.x >> lane_bits);
  const u32 first = (CHANNEL_LAST ? p.row_groups : p.ranges).take(batch);
  const u32 second = (CHANNEL_LAST ? p.ranges : p.row_groups).take(batch);
  const u32 work_range = CHANNEL_LAST ? second : first, channel = (CHANNEL_LAST ? first : second) * ROWS;
  PatchBounds bounds = {channel, batch, int(min(u32(p.channels) - channel, u32(ROWS))), p.channels};
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const RawFilters raw(p, bounds);

  // Patches lie where the row's address is aligned, so that rows of any length move as vectors.
  const u32 address = u32(reinterpret_cast<i64>(p.x.data)) / sizeof(Element) + u32(p.x.offset(batch, channel, 0));
  const i64 range_start = i64(work_range) * u32(p.range_steps) - (CHANNEL_LAST ? 0 : address % WIDTH);
  const bool is_last = work_range + 1 == u32(p.ranges.value), exists = batch < u32(p.batch);
  const int range_steps = !exists   ? 0
                          : is_last ? p.sequences.length - range_start
                                    : p.range_steps,
            stride = lanes * STEPS;
  const Cursors at = {
      {p.x, batch, bounds, range_start}, {p.y, batch, bounds, range_start}, {p.dx, batch, bounds, range_start}};

  Filter filter = {};
  Sequence sequence = {batch, batch, 0, p.sequences.length};
  if (PACKED) sequence = p.sequences.holding(0, range_start);
  while (true) {
    constexpr i64 FAR = 1 << 30;
    bounds.sequence = sequence.index;
    bounds.low = clamp(sequence.start - range_start, -FAR, FAR),
    bounds.high = clamp(sequence.end - range_start, -FAR, FAR);
    const int end = min(range_steps, bounds.high);
    int start = (PACKED ? max(bounds.low, 0) / STEPS + lane : lane) * STEPS;

    if (start < end) {
      WarmUp first;
      Patch patch, next;
      if (CHANNEL_LAST) first.load(p, at, bounds, start);
      patch.load(p, at, bounds, start);
      raw.widen_to(filter.weights, Filter::SCALE);
      if (CHANNEL_LAST) filter.warm_up(first, bounds, start);
      for (; start < end; start += stride) {
        if (start + stride < end) next.load(p, at, bounds, start + stride);
        if (L2_PREFETCH_DISTANCE) prefetch(at, start, stride, end, start == lane * STEPS);
        if constexpr (!CHANNEL_LAST) filter.warm_up(patch, bounds, start);
        filter.run(patch, at, bounds, start);
        patch = next;
      }
    }
    if (!PACKED || bounds.high >= range_steps) break;
    sequence = p.sequences[sequence.index + 1];
  }
  if (BACKWARD)
    store_partial(p, filter.dweights, i64(batch) * p.ranges.value + work_range, channel, lanes, exists && lane == 0);
}
