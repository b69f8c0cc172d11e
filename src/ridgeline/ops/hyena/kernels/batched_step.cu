// Decoding step of a Hyena block in Evo 2's form, in place, for batches. step.cu spends up to a warp on a channel,
// which hides latency for one row and is bound by its instructions for many. Here a thread has a channel of one row.
//
// A warp's 32 histories are adjacent in memory, so they move as vectors through shared memory, where each thread
// shifts its own. Modes are whole vectors for each thread.
//
// Parameters: ELEMENT (of all but the modes), THREADS, MODAL, TERMS (taps or modes).
#include "arrays.cuh"

constexpr int STREAMS = 3, SHORT_HISTORY = 2, HISTORY = MODAL ? 0 : TERMS - 1, QUAD = 4;
constexpr int WARP_VECTORS = WARP * HISTORY * sizeof(ELEMENT) / VECTOR_BYTES;
using Words = Vector<f32, QUAD>;

struct Params {
  Array z, y, short_weight, short_state, weights, log_poles, skip, state;  // all but z are contiguous
  Divisor channel_tiles, group_size;
};

struct Shared {
  Words histories[THREADS / WARP][WARP_VECTORS + 1];
};

// Filters one stream, and shifts its state.
struct ShortFilter {
  ELEMENT token, weights[SHORT_HISTORY + 1], past[SHORT_HISTORY];

  DEVICE void load(const Params& p, int row, int column) {
    token = *p.z.at<ELEMENT>(row, column);
#pragma unroll
    for (int i = 0; i <= SHORT_HISTORY; ++i) weights[i] = p.short_weight.at<ELEMENT>(column)[i];
#pragma unroll
    for (int i = 0; i < SHORT_HISTORY; ++i) past[i] = p.short_state.at<ELEMENT>(row, column)[i];
  }

  DEVICE float step(ELEMENT* state) const {
    state[0] = past[1], state[1] = token;
    return widen(weights[0]) * widen(past[0]) + widen(weights[1]) * widen(past[1]) + widen(weights[2]) * widen(token);
  }
};

// All are loaded at once and kept packed, since a load among the stores would wait for them.
struct Taps {
  static constexpr int N = TERMS % 8 ? 1 : 8;
  typename Choose<N == 1, ELEMENT, Vector<ELEMENT, 8>>::Type parts[TERMS / N];

  template <class Part>
  DEVICE static float value(const Part& part, int i) {
    if constexpr (SAME<Part, ELEMENT>) return widen(part);
    else return part[i];
  }

  DEVICE void load(ELEMENT* source) {
#pragma unroll
    for (int i = 0; i < TERMS / N; ++i) parts[i] = reinterpret_cast<decltype(&parts[0])>(source)[i];
  }

  DEVICE float operator[](int lag) const { return value(parts[lag / N], lag % N); }
};

KERNEL(THREADS, 4, Params) {
  u32 row = blockIdx.x;
  const int channel = p.channel_tiles.take(row) * THREADS + threadIdx.x;
  u32 group = channel;
  p.group_size.take(group);
  griddepcontrol_launch_dependents();  // first, so that the GEMM that follows can prefetch its weights
  prefetch_l2(p.short_weight.at<ELEMENT>(STREAMS * channel));
  prefetch_l2(p.short_state.at<ELEMENT>(row, STREAMS * channel));
  if (p.skip) prefetch_l2(p.skip.at<ELEMENT>(channel));
  if (MODAL) prefetch_l2(p.state.at<float>(row, channel)), prefetch_l2(p.log_poles.at<float>(group));
  using Weight = Choose<MODAL, float, ELEMENT>::Type;
#pragma unroll
  for (int i = 0; i < TERMS; i += 128 / sizeof(Weight)) {
    prefetch_l2(p.weights.at<Weight>(group) + i);
    if (!MODAL) prefetch_l2(p.state.at<ELEMENT>(row, channel) + min(i, TERMS - 2));
  }
  griddepcontrol_wait();

  Words* staged = shared_memory<Shared>().histories[threadIdx.x / WARP];
  Words* histories = reinterpret_cast<Words*>(p.state.at<ELEMENT>(row, channel - lane_id()));
  for (int i = lane_id(); i < WARP_VECTORS; i += WARP) cp_async(staged + i, histories + i);
  cp_async_commit();
  ShortFilter filters[STREAMS];
#pragma unroll
  for (int i = 0; i < STREAMS; ++i) filters[i].load(p, row, STREAMS * channel + i);
  const float skip = p.skip ? widen(*p.skip.at<ELEMENT>(channel)) : 0.f;
  Taps taps;
  if constexpr (!MODAL) taps.load(p.weights.at<ELEMENT>(group));
  float modes[MODAL ? TERMS : 1], log_poles[MODAL ? TERMS : 1], residues[MODAL ? TERMS : 1];
  if constexpr (MODAL) {
    load_vector<MODAL ? TERMS : QUAD>(modes, p.state.at<float>(row, channel));
    load_vector<MODAL ? TERMS : QUAD>(log_poles, p.log_poles.at<float>(group));
    load_vector<MODAL ? TERMS : QUAD>(residues, p.weights.at<float>(group));
  }

  float streams[STREAMS];
#pragma unroll
  for (int i = 0; i < STREAMS; ++i) streams[i] = filters[i].step(p.short_state.at<ELEMENT>(row, STREAMS * channel + i));
  const float u = streams[1] * streams[2];
  float sum = skip * u;
  if constexpr (MODAL) {
#pragma unroll
    for (int i = 0; i < TERMS; ++i) {
      modes[i] += expm1f(log_poles[i]) * modes[i] + u;  // a pole next to 1, rounded to fp32, would drift
      sum += residues[i] * modes[i];
    }
    store_vector<MODAL ? TERMS : QUAD>(p.state.at<float>(row, channel), modes);
  } else {
    ELEMENT* own = reinterpret_cast<ELEMENT*>(staged) + lane_id() * HISTORY;
    cp_async_wait<0>();
    __syncwarp();
    float sums[QUAD] = {taps[0] * u};
#pragma unroll
    for (int slot = 0; slot < HISTORY; ++slot) {  // from the oldest step on
      const ELEMENT value = own[slot];
      sums[slot % QUAD] += taps[HISTORY - slot] * widen(value);
      if (slot > 0) own[slot - 1] = value;
    }
    own[HISTORY - 1] = narrow<ELEMENT>(u);
    sum += sums[0] + sums[1] + sums[2] + sums[3];
    __syncwarp();
    for (int i = lane_id(); i < WARP_VECTORS; i += WARP) store_words<QUAD>(histories + i, staged[i].word);
  }
  *p.y.at<ELEMENT>(row, channel) = narrow<ELEMENT>(streams[0] * sum);
}
