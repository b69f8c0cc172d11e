// Decode attention (flash-decoding) with grouped queries: one new token a row. Its query and key get their RMSNorm and
// rotary embedding, its key and value go into the cache, and it attends to the cache up to its position.
//
// A CTA has HEADS query heads of one key head, and one split of the keys. LANES lanes share a key, eight values each,
// and each such slot keeps an online softmax of its own. The position is read from the device, and decides how many of
// the splits are used. The last of them to finish merges their results, always in the same order.
//
// Under PDL the first keys and values are loaded before the wait. So no kernel that is still running may write the
// cache, the positions or the tables.
//
// Parameters: ELEMENT, THREADS, LANES, HEADS, UNROLL (keys that a slot has in flight), SOFTCAP.
#include "activations.cuh"

constexpr int N = 8, DIM = LANES * N, SLOTS = THREADS / LANES;
constexpr int LANE_VALUES = (DIM + WARP - 1) / WARP;  // of a head that one warp prepares
constexpr int NEW_KEY = HEADS, NEW_VALUE = HEADS + 1;
constexpr float LOWEST = -3e38f;  // finite, so that the difference of two is a number
using Values = Vector<ELEMENT, N>;
static_assert(NEW_VALUE < THREADS / WARP, "each of the token's heads needs a warp");

struct Params {
  Array q, k, v, keys, values, y;  // by (row, head), and the cache also by position. A head's values are dense.
  Array positions, cos, sin, q_norm, k_norm;
  Array partials, counters;  // (CTA, head, value) with the maximum and the total behind the values; zeros
  i64 group, dim, pairs, capacity, window, fewest_keys;
  double scale, softcap, eps;
  Divisor splits, head_tiles, key_heads;
};

struct Shared {
  alignas(32) ELEMENT token[NEW_VALUE + 1][DIM];
  alignas(16) float acc[SLOTS][HEADS][DIM];
  float maxima[SLOTS][HEADS], totals[SLOTS][HEADS];
  int is_last;
};

// One warp's head of the new token. What does not depend on the token is loaded first.
struct Head {
  float own_factor[LANE_VALUES], partner_factor[LANE_VALUES];

  DEVICE static int column(int i) { return i * WARP + lane_id(); }
  DEVICE static int partner(int column, int pairs) {
    return column < pairs ? column + pairs : column < 2 * pairs ? column - pairs : column;
  }

  DEVICE Head(const Params& p, const Array& norm, int pairs, int position) {
#pragma unroll
    for (int i = 0; i < LANE_VALUES; ++i) {
      const int own = min(column(i), int(p.dim) - 1), other = partner(own, pairs);
      own_factor[i] = 1.f, partner_factor[i] = 0.f;
      if (own != other) {
        own_factor[i] = p.cos.load(position, min(own, other));
        partner_factor[i] = p.sin.load(position, min(own, other)) * (own < other ? -1.f : 1.f);
      }
      if (norm) own_factor[i] *= norm.load(own), partner_factor[i] *= norm.load(other);
    }
  }

  DEVICE void prepare(const Params& p, ELEMENT* target, const ELEMENT* source, bool normalises, int pairs) const {
    float turned[LANE_VALUES], squares = 0.f;
#pragma unroll
    for (int i = 0; i < LANE_VALUES; ++i) {
      const int own = min(column(i), int(p.dim) - 1);
      const float value = widen(source[own]), other = widen(source[partner(own, pairs)]);
      turned[i] = value * own_factor[i] + other * partner_factor[i];
      squares += column(i) < p.dim ? value * value : 0.f;
    }
    float scale = 1.f;
    if (normalises) {
#pragma unroll
      for (int lanes = 1; lanes < WARP; lanes *= 2) squares += __shfl_xor_sync(ALL_LANES, squares, lanes);
      scale = 1.f / sqrtf(squares / int(p.dim) + float(p.eps));
    }
#pragma unroll
    for (int i = 0; i < LANE_VALUES; ++i)
      if (column(i) < DIM) target[column(i)] = narrow<ELEMENT>(column(i) < p.dim ? turned[i] * scale : 0.f);
  }
};

// A lane's eight values of UNROLL keys, or of as many values.
struct Fragments {
  Values held[UNROLL];
  ELEMENT* start;
  int stride;

  DEVICE Fragments(const Array& cache, int row, int head, int column)
      : start(cache.at<ELEMENT>(row, head) + column), stride(cache.stride[2]) {}

  DEVICE ELEMENT* at(int position) const { return start + i64(position) * stride; }

  DEVICE void load(int first, int end) {
    char* source = reinterpret_cast<char*>(at(optimization_barrier(first)));
#pragma unroll
    for (int i = 0; i < UNROLL; ++i)
#pragma unroll
      for (int byte = 0; byte < sizeof(Values); byte += VECTOR_BYTES)
        load_or_zeros<true>(held[i].word + byte / 4, advance(source, i * SLOTS * sizeof(ELEMENT), stride) + byte,
                            first + i * SLOTS < end);
  }

  DEVICE void insert(int first, int position, const ELEMENT* token, bool stores) {
#pragma unroll
    for (int i = 0; i < UNROLL; ++i)
      if (first + i * SLOTS == position) {
        held[i] = *reinterpret_cast<const Values*>(token);
        if (stores) *reinterpret_cast<Values*>(at(position)) = held[i];
      }
  }
};

// Softmaxes over parts of the keys, in base 2, merged into one.
struct Merged {
  float maximum = LOWEST, total = 0.f, value = 0.f;

  DEVICE void add(float part_maximum, float part_total, float part_value) {
    const float highest = fmaxf(maximum, part_maximum);
    const float old_share = fast_exp2(maximum - highest), share = fast_exp2(part_maximum - highest);
    maximum = highest, total = total * old_share + part_total * share, value = value * old_share + part_value * share;
  }
};

KERNEL(THREADS, 2, Params) {
  Shared& shared = shared_memory<Shared>();
  u32 row = blockIdx.x;
  const int split = p.splits.take(row), tile = row, first_head = p.head_tiles.take(row) * HEADS;
  const int key_head = p.key_heads.take(row), heads = min(HEADS, int(p.group) - first_head);
  const int first_query = key_head * int(p.group) + first_head, dim = p.dim;
  griddepcontrol_launch_dependents();

  const int position = clamp(*p.positions.at<i64>(row), 0, p.capacity - 1);
  const int oldest = max(position + 1 - int(p.window), 0), span = position + 1 - oldest;
  const int wanted_splits = min((span - 1) / int(p.fewest_keys) + 1, int(p.splits.value));
  const int split_keys = (span - 1) / wanted_splits + 1, splits = (span - 1) / split_keys + 1;
  if (split >= splits) return;
  const int begin = oldest + split * split_keys, end = min(begin + split_keys, position + 1);

  const int warp = threadIdx.x / WARP, slot = threadIdx.x / LANES, column = threadIdx.x % LANES * N;
  const int cached = column < dim ? min(end, position) : 0;
  Fragments keys(p.keys, row, key_head, column), values(p.values, row, key_head, column);
  keys.load(begin + slot, cached), values.load(begin + slot, cached);
  const Array norm = warp < NEW_KEY ? p.q_norm : warp == NEW_KEY ? p.k_norm : Array{};
  const int pairs = warp < NEW_VALUE ? p.pairs : 0;
  const Head head(p, norm, pairs, position);
  griddepcontrol_wait();

  if (warp <= NEW_VALUE) {
    const ELEMENT* source = warp < NEW_KEY ? p.q.at<ELEMENT>(row, first_query + min(warp, heads - 1))
                                           : (warp == NEW_KEY ? p.k : p.v).at<ELEMENT>(row, key_head);
    head.prepare(p, shared.token[warp], source, bool(norm), pairs);
  }
  __syncthreads();

  float acc[HEADS][N] = {}, maximum[HEADS], total[HEADS] = {};
#pragma unroll
  for (float& each : maximum) each = LOWEST;
  const float scale = p.scale, cap = p.softcap;
#pragma unroll 1
  for (int base = begin; base < end; base += UNROLL * SLOTS) {
    const int first = base + slot;
    if (end > position && base + UNROLL * SLOTS > position) {
      keys.insert(first, position, &shared.token[NEW_KEY][column], first_head == 0 && column < dim);
      values.insert(first, position, &shared.token[NEW_VALUE][column], first_head == 0 && column < dim);
    }
    float scores[HEADS][UNROLL] = {};
#pragma unroll
    for (int j = 0; j < N; j += 2) {
      float q[HEADS][2];  // read anew, since the queries and the accumulators would not both fit the registers
#pragma unroll
      for (int h = 0; h < HEADS; ++h) load_vector<2>(q[h], &shared.token[h][optimization_barrier(column) + j]);
#pragma unroll
      for (int n = 0; n < 2 * UNROLL * HEADS; ++n) {
        const int h = n % HEADS, i = n / HEADS % UNROLL, half = n / HEADS / UNROLL;
        scores[h][i] = fmaf(q[h][half], keys.held[i][j + half], scores[h][i]);
      }
    }
    keys.load(first + UNROLL * SLOTS, cached);
#pragma unroll
    for (int h = 0; h < HEADS; ++h) {
      float highest = maximum[h];
#pragma unroll
      for (int lanes = 1; lanes < LANES; lanes *= 2)
#pragma unroll
        for (float& score : scores[h]) score += __shfl_xor_sync(ALL_LANES, score, lanes);
      if (SOFTCAP) {
#pragma unroll
        for (float& score : scores[h]) score = tanhf(score * (scale / cap)) * (cap / scale);
      }
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        scores[h][i] *= scale * LOG2_E;
        if (first + i * SLOTS < end) highest = fmaxf(highest, scores[h][i]);
      }
      const float old_share = fast_exp2(maximum[h] - highest);
      maximum[h] = highest, total[h] *= old_share;
#pragma unroll
      for (float& value : acc[h]) value *= old_share;
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        scores[h][i] = first + i * SLOTS < end ? fast_exp2(scores[h][i] - highest) : 0.f;
        total[h] += scores[h][i];
      }
    }
#pragma unroll
    for (int n = 0; n < UNROLL * N * HEADS; ++n) {
      const int h = n % HEADS, j = n / HEADS % N, i = n / HEADS / N;
      acc[h][j] = fmaf(scores[h][i], values.held[i][j], acc[h][j]);
    }
    values.load(first + UNROLL * SLOTS, cached);
  }

#pragma unroll
  for (int h = 0; h < HEADS; ++h) {
    store_vector<N>(&shared.acc[slot][h][column], acc[h]);
    if (column == 0) shared.maxima[slot][h] = maximum[h], shared.totals[slot][h] = total[h];
  }
  __syncthreads();
  for (int h = threadIdx.x / DIM, at = threadIdx.x % DIM; h < heads && at < dim; h += THREADS / DIM) {
    Merged merged;
#pragma unroll 16
    for (int i = 0; i < SLOTS; ++i) merged.add(shared.maxima[i][h], shared.totals[i][h], shared.acc[i][h][at]);
    if (splits == 1) {
      p.y.at<ELEMENT>(row, first_query + h)[at] = narrow<ELEMENT>(merged.value / merged.total);
      continue;
    }
    float* partial = p.partials.at<float>(blockIdx.x, h);
    partial[at] = merged.value;
    if (at == 0) partial[dim] = merged.maximum, partial[dim + 1] = merged.total;
  }
  if (splits == 1) return;

  __syncthreads();
  if (threadIdx.x == 0) shared.is_last = arrive_at_counter(p.counters.at<u32>(tile), splits);
  __syncthreads();
  if (!shared.is_last) return;
  for (int h = threadIdx.x / DIM, at = threadIdx.x % DIM; h < heads && at < dim; h += THREADS / DIM) {
    Merged merged;
#pragma unroll 4
    for (int i = 0; i < splits; ++i) {
      const float* partial = p.partials.at<float>(blockIdx.x - split + i, h);
      merged.add(partial[dim], partial[dim + 1], partial[at]);
    }
    p.y.at<ELEMENT>(row, first_query + h)[at] = narrow<ELEMENT>(merged.value / merged.total);
  }
}
