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
// Parameters: ELEMENT, the types COS, SIN, Q_NORM and K_NORM, THREADS, LANES, HEADS, UNROLL (keys that a slot has in
// flight), SOFTCAP.
#include "activations.cuh"

constexpr int N = 8, DIM = LANES * N, SLOTS = THREADS / LANES;
constexpr int ROUND = UNROLL * SLOTS;                    // keys that a CTA has in flight. A split is whole rounds.
constexpr int LANE_PAIRS = (DIM / 2 + WARP - 1) / WARP;  // of a head that one warp prepares
constexpr int NEW_KEY = HEADS, NEW_VALUE = HEADS + 1;
constexpr int PARTIAL = DIM + 2;  // a split's values for a head, with the maximum and the total behind them
constexpr float LOWEST = -3e38f;  // finite, so that the difference of two is a number
using Values = Vector<ELEMENT, N>;
static_assert(NEW_VALUE < THREADS / WARP, "each of the token's heads needs a warp");

struct Params {
  Array q, k, v, keys, values, y;  // by (row, head), and the cache also by position. A head's values are dense.
  Array positions, cos, sin, q_norm, k_norm;
  Array partials, counters;  // contiguous (CTA, HEADS, PARTIAL); zeros
  i64 group, dim, pairs, capacity, window;
  double scale, softcap, eps;
  Divisor splits, head_tiles, key_heads;
};

struct Shared {
  alignas(32) ELEMENT token[NEW_VALUE + 1][DIM];
  alignas(16) float acc[SLOTS][HEADS][DIM];
  float maxima[SLOTS][HEADS], totals[SLOTS][HEADS];
  int is_last;
};

// One warp's head of the new token. What does not depend on the token is loaded first, and not touched until the token
// is on its way too: each wait for memory would add a tenth to the launch.
struct Head {
  const bool is_query, normalises;
  const int pairs, half;
  Prefetched<COS> cos[LANE_PAIRS];
  Prefetched<SIN> sin[LANE_PAIRS];
  Prefetched<Q_NORM> q_weights[2 * LANE_PAIRS];
  Prefetched<K_NORM> k_weights[2 * LANE_PAIRS];

  // The pairs that turn come first, and the other values are paired too.
  DEVICE static int pair(int i) { return i * WARP + lane_id(); }
  DEVICE int column(int i, int side) const {
    const int own = min(pair(i), half - 1);
    return own < pairs ? own + side * pairs : own + (side ? half : pairs);
  }

  DEVICE Head(const Params& p, int warp, int position)
      : is_query(warp < NEW_KEY),
        normalises(is_query ? bool(p.q_norm) : warp == NEW_KEY && p.k_norm),
        pairs(warp < NEW_VALUE ? p.pairs : 0),
        half(int(p.dim) / 2) {
    if (pairs > 0) {
#pragma unroll
      for (int i = 0; i < LANE_PAIRS; ++i) {
        const int own = min(pair(i), pairs - 1);
        cos[i].load(p.cos.at<COS>(position, own)), sin[i].load(p.sin.at<SIN>(position, own));
      }
    }
    if (!normalises) return;
    const Array norm = is_query ? p.q_norm : p.k_norm;
#pragma unroll
    for (int i = 0; i < 2 * LANE_PAIRS; ++i) {
      const int own = column(i / 2, i % 2);
      q_weights[i].load(norm.at<Q_NORM>(own), is_query), k_weights[i].load(norm.at<K_NORM>(own), !is_query);
    }
  }

  DEVICE void prepare(const Params& p, ELEMENT* target, const ELEMENT* source) const {
    float values[LANE_PAIRS][2];
#pragma unroll
    for (int i = 0; i < 2 * LANE_PAIRS; ++i) values[i / 2][i % 2] = widen(source[column(i / 2, i % 2)]);
    if (normalises) {
      float squares = 0.f;
#pragma unroll
      for (int i = 0; i < LANE_PAIRS; ++i)
        squares += pair(i) < half ? values[i][0] * values[i][0] + values[i][1] * values[i][1] : 0.f;
#pragma unroll
      for (int lanes = 1; lanes < WARP; lanes *= 2) squares += __shfl_xor_sync(ALL_LANES, squares, lanes);
      const float scale = fast_reciprocal(fast_sqrt(squares * fast_reciprocal(2 * half) + float(p.eps)));
#pragma unroll
      for (int i = 0; i < 2 * LANE_PAIRS; ++i)
        values[i / 2][i % 2] *= scale * (is_query ? q_weights[i].value() : k_weights[i].value());
    }
#pragma unroll
    for (int i = 0; i < LANE_PAIRS; ++i) {
      const float a = values[i][0], b = values[i][1], c = cos[i].value(), s = sin[i].value();
      const float turned[] = {a * c - b * s, a * s + b * c};
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const float value = pair(i) < pairs ? turned[side] : pair(i) < half ? values[i][side] : 0.f;
        if (pair(i) < DIM / 2) target[pair(i) < half ? column(i, side) : 2 * pair(i) + side] = narrow<ELEMENT>(value);
      }
    }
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

  DEVICE void insert(int first, int position, const Values& token) {
#pragma unroll
    for (int i = 0; i < UNROLL; ++i)
      if (first + i * SLOTS == position) held[i] = token;
  }
};

// A softmax over some of the keys, in base 2.
struct Softmax {
  float maximum, total, value;
};

// Merges `count` of them in order. It takes them in batches, whose loads and exponentials do not wait for each other.
template <int BATCH, class Part>
DEVICE Softmax merge(int count, Part part) {
  Softmax merged = {LOWEST, 0.f, 0.f};
#pragma unroll 1
  for (int first = 0; first < count; first += BATCH) {
    Softmax parts[BATCH];
    float highest = merged.maximum;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) parts[i] = first + i < count ? part(first + i) : Softmax{LOWEST, 0.f, 0.f};
#pragma unroll
    for (const Softmax& each : parts) highest = fmaxf(highest, each.maximum);
    const float old_share = fast_exp2(merged.maximum - highest);
    merged = {highest, merged.total * old_share, merged.value * old_share};
#pragma unroll
    for (const Softmax& each : parts) {
      const float share = fast_exp2(each.maximum - highest);
      merged.total = fmaf(each.total, share, merged.total), merged.value = fmaf(each.value, share, merged.value);
    }
  }
  return merged;
}

KERNEL(THREADS, 2, Params) {
  Shared& shared = shared_memory<Shared>();
  u32 row = blockIdx.x;
  const int split = p.splits.take(row), tile = row, first_head = p.head_tiles.take(row) * HEADS;
  const int key_head = p.key_heads.take(row), heads = min(HEADS, int(p.group) - first_head);
  const int first_query = key_head * int(p.group) + first_head, dim = p.dim;
  griddepcontrol_launch_dependents();

  const int position = clamp(*p.positions.at<i64>(row), 0, p.capacity - 1);
  const int oldest = max(position + 1 - int(p.window), 0);
  u32 last_round = u32(position - oldest) / ROUND;
  p.splits.take(last_round);
  const int split_keys = (last_round + 1) * ROUND;
  if (i64(split) * split_keys > position - oldest) return;
  const int begin = oldest + split * split_keys, end = min(begin + split_keys, position + 1);

  const int warp = threadIdx.x / WARP, slot = threadIdx.x / LANES, column = threadIdx.x % LANES * N;
  const int cached = column < dim ? min(end, position) : 0;
  Fragments keys(p.keys, row, key_head, column), values(p.values, row, key_head, column);
  keys.load(begin + slot, cached), values.load(begin + slot, cached);
  const Head head(p, warp, position);
  const ELEMENT* source = warp < NEW_KEY ? p.q.at<ELEMENT>(row, first_query + min(warp, heads - 1))
                                         : (warp == NEW_KEY ? p.k : p.v).at<ELEMENT>(row, key_head);
  griddepcontrol_wait();

  if (warp <= NEW_VALUE) head.prepare(p, shared.token[warp], source);
  __syncthreads();

  const int splits = u32(position - oldest) / split_keys + 1;
  const bool has_token = end > position;
  const Values& new_key = *reinterpret_cast<const Values*>(&shared.token[NEW_KEY][column]);
  const Values& new_value = *reinterpret_cast<const Values*>(&shared.token[NEW_VALUE][column]);
  if (has_token && first_head == 0 && slot == 0 && column < dim) {
    *reinterpret_cast<Values*>(keys.at(position)) = new_key;
    *reinterpret_cast<Values*>(values.at(position)) = new_value;
  }

  float acc[HEADS][N] = {}, maximum[HEADS], total[HEADS] = {};
#pragma unroll
  for (float& each : maximum) each = LOWEST;
  const float scale = p.scale, cap = p.softcap;
#pragma unroll 1
  for (int base = begin; base < end; base += ROUND) {
    const int first = base + slot;
    if (has_token && base + ROUND > position) {
      keys.insert(first, position, new_key), values.insert(first, position, new_value);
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
    keys.load(first + ROUND, cached);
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
    values.load(first + ROUND, cached);
  }

#pragma unroll
  for (int h = 0; h < HEADS; ++h) {
    store_vector<N>(&shared.acc[slot][h][column], acc[h]);
    if (column == 0) shared.maxima[slot][h] = maximum[h], shared.totals[slot][h] = total[h];
  }
  __syncthreads();
  for (int h = threadIdx.x / DIM, at = threadIdx.x % DIM; h < heads && at < dim; h += THREADS / DIM) {
    const auto of_slot = [&](int i) { return Softmax{shared.maxima[i][h], shared.totals[i][h], shared.acc[i][h][at]}; };
    const Softmax merged = merge<(SLOTS < 16 ? SLOTS : 16)>(SLOTS, of_slot);
    if (splits == 1) {
      p.y.at<ELEMENT>(row, first_query + h)[at] = narrow<ELEMENT>(merged.value * fast_reciprocal(merged.total));
      continue;
    }
    float* partial = p.partials.at<float>(blockIdx.x, h);
    partial[at] = merged.value;
    if (at == 0) partial[DIM] = merged.maximum, partial[DIM + 1] = merged.total;
  }
  if (splits == 1) return;

  __syncthreads();
  if (threadIdx.x == 0) shared.is_last = arrive_at_counter(p.counters.at<u32>(tile), splits);
  __syncthreads();
  if (!shared.is_last) return;
  for (int h = threadIdx.x / DIM, at = threadIdx.x % DIM; h < heads && at < dim; h += THREADS / DIM) {
    const float* first = p.partials.at<float>(blockIdx.x - split, h);
    const Softmax merged = merge<8>(splits, [&](int i) {
      const float* partial = first + i * HEADS * PARTIAL;
      return Softmax{partial[DIM], partial[DIM + 1], partial[at]};
    });
    p.y.at<ELEMENT>(row, first_query + h)[at] = narrow<ELEMENT>(merged.value * fast_reciprocal(merged.total));
  }
}
