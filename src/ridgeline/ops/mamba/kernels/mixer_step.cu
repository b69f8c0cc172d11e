// Decoding step of a Mamba mixer between its two large projections, in two launches: the convolution with SiLU,
// x_proj, dt_proj and the scan. Such a step is bound by the latency of its launches, and would otherwise take four.
//
// Without SCANS, a CTA convolves 128 channels, a thread each. Its warps multiply them by 16 rows of x_proj each, and
// write partial sums. With SCANS, a CTA adds all partial sums in a fixed order, and four lanes share a channel's row of
// dt_proj and its states. Several CTAs of the first launch read a channel's convolution state, so the second shifts it.
//
// Under PDL a CTA loads its weights before it waits, so no kernel that is still running may write them. The first
// launch's fit beside two CTAs of fused_gemv.cu.
//
// Parameters: ELEMENT, SCANS, RANK (of dt_proj), TILES (of 128 channels).
#include "activations.cuh"
#include "rates.cuh"

constexpr int THREADS = 128, TAPS = 4, STATES = 16, QUAD = 4;
constexpr int PROJECTED = RANK + 2 * STATES, MMA_ROWS = 16, CTA_ROWS = THREADS / WARP * MMA_ROWS;
static_assert(RANK % MMA_ROWS == 0 && TILES % QUAD == 0);

struct Params {
  Array x, z, y;                                      // (batch, channel)
  Array conv_weight, conv_bias, x_weight, dt_weight;  // the last two are contiguous
  Array dt_bias, A, D;
  Array conv_state, new_conv_state, state, new_state;  // (batch, channel, step or state)
  Array partials;                                      // (batch, row of x_proj, tile)
};

struct Convolution {
  float taps[TAPS], bias, window[TAPS];

  DEVICE Convolution(const Params& p, int channel) : bias(p.conv_bias.load_or(0.f, channel)) {
#pragma unroll
    for (int i = 0; i < TAPS; ++i) taps[i] = p.conv_weight.load(channel, i);
  }

  // The state's oldest step plays no part.
  DEVICE void load(const Params& p, int batch, int channel) {
#pragma unroll
    for (int i = 1; i < TAPS; ++i) window[i - 1] = widen(*p.conv_state.at<ELEMENT>(batch, channel, i));
    window[TAPS - 1] = widen(*p.x.at<ELEMENT>(batch, channel));
  }

  DEVICE float result() const {
    float sum = bias;
#pragma unroll
    for (int i = 0; i < TAPS; ++i) sum = fmaf(taps[i], window[i], sum);
    return silu(sum);
  }
};

DEVICE float sum_of_quad(float value) {
  value += __shfl_xor_sync(ALL_LANES, value, 1);
  return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

DEVICE void project(const Params& p) {
  using Values = Vector<ELEMENT, 8>;
  constexpr int VECTORS = THREADS / 8 / QUAD, GROUPS = (PROJECTED + CTA_ROWS - 1) / CTA_ROWS;
  auto& u = shared_memory<Values[VECTORS][QUAD]>();
  const int tile = blockIdx.x % TILES, batch = blockIdx.x / TILES / GROUPS, channel = tile * THREADS + threadIdx.x;
  const int first_row = blockIdx.x / TILES % GROUPS * CTA_ROWS + threadIdx.x / WARP * MMA_ROWS;
  const int row = min(first_row, PROJECTED - MMA_ROWS) + lane_id() / QUAD, part = lane_id() % QUAD;

  Values weights[VECTORS][2];
#pragma unroll
  for (int i = 0; i < 2 * VECTORS; ++i)
    load_once(weights[i / 2][i % 2].word,
              p.x_weight.at<ELEMENT>(row + i % 2 * 8) + tile * THREADS + (i / 2 * QUAD + part) * 8);
  p.conv_state.prefetch(batch, channel);
  Convolution convolution(p, channel);
  griddepcontrol_wait();

  convolution.load(p, batch, channel);
  reinterpret_cast<ELEMENT*>(u)[threadIdx.x] = narrow<ELEMENT>(convolution.result());
  __syncthreads();
  // The order along K is free, if both sides agree. All eight columns hold the same token.
  float acc[2][4] = {};
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) {
    const Values right = u[i][part], &upper = weights[i][0], &lower = weights[i][1];
#pragma unroll
    for (int j = 0; j < 4; j += 2)
      mma<ELEMENT>(acc[j / 2], upper.word[j], lower.word[j], upper.word[j + 1], lower.word[j + 1], right.word[j],
                   right.word[j + 1]);
  }
  if (part < 2 && first_row < PROJECTED)
    *p.partials.at<float>(batch, row + 8 * part, tile) = part ? acc[0][2] + acc[1][2] : acc[0][0] + acc[1][0];
}

// A quad of lanes takes a row of x_proj at a time.
DEVICE void add_partials(const Params& p, int batch, float* projected) {
  constexpr int QUADS = THREADS / QUAD, ROUNDS = (PROJECTED + QUADS - 1) / QUADS;
  constexpr int VECTORS = (TILES / QUAD + QUAD - 1) / QUAD;
  const int part = threadIdx.x % QUAD;
  const auto row_of = [](int round) { return min(round * QUADS + int(threadIdx.x) / QUAD, PROJECTED - 1); };
  Vector<f32, QUAD> loaded[ROUNDS][VECTORS];
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round)
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      const int tile = (i * QUAD + part) * QUAD;
      load_or_zeros<true>(loaded[round][i].word, p.partials.at<float>(batch) + row_of(round) * TILES + tile,
                          tile < TILES);
    }
  __syncthreads();  // Shares nothing. Without it, ptxas spreads the loads out and awaits each few in turn.
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    float sum = 0.f;
#pragma unroll
    for (const auto& four : loaded[round]) sum += (four[0] + four[1]) + (four[2] + four[3]);
    sum = sum_of_quad(sum);
    if (part == 0 && round * QUADS + threadIdx.x / QUAD < PROJECTED) projected[row_of(round)] = sum;
  }
}

DEVICE void scan(const Params& p) {
  constexpr int VECTORS = RANK / QUAD / QUAD, CHANNELS = TILES * THREADS;
  auto& projected = shared_memory<Vector<f32, QUAD>[PROJECTED / QUAD]>();
  const u32 own = blockIdx.x * (THREADS / QUAD) + threadIdx.x / QUAD;
  const int batch = own / CHANNELS, channel = own % CHANNELS, part = threadIdx.x % QUAD;

  Vector<ELEMENT, QUAD> weights[VECTORS];
#pragma unroll
  for (int i = 0; i < VECTORS; ++i)
    weights[i] = reinterpret_cast<const Vector<ELEMENT, QUAD>*>(p.dt_weight.at<ELEMENT>(channel))[i * QUAD + part];
  p.state.prefetch(batch, channel);
  float rates[QUAD], h[QUAD];
#pragma unroll
  for (int i = 0; i < QUAD; ++i) rates[i] = finite_rate(p.A.load(channel, part * QUAD + i));
  const float skip = p.D.load(channel), bias = p.dt_bias.load(channel);
  Convolution convolution(p, channel);
  griddepcontrol_wait();

  convolution.load(p, batch, channel);
  const ELEMENT z = *p.z.at<ELEMENT>(batch, channel);
#pragma unroll
  for (int i = 0; i < QUAD; ++i) h[i] = *p.state.at<float>(batch, channel, part * QUAD + i);
  add_partials(p, batch, reinterpret_cast<float*>(projected));
  const float u = convolution.result();
  __syncthreads();

  float sums[QUAD] = {};
#pragma unroll
  for (int i = 0; i < VECTORS; ++i) {
    const auto low_rank = projected[i * QUAD + part];
#pragma unroll
    for (int j = 0; j < QUAD; ++j) sums[j] = fmaf(weights[i][j], low_rank[j], sums[j]);
  }
  const float dt = softplus<f32>(sum_of_quad((sums[0] + sums[1]) + (sums[2] + sums[3])) + bias);
  const auto B = projected[RANK / QUAD + part], C = projected[(RANK + STATES) / QUAD + part];
  float y = 0.f;
#pragma unroll
  for (int i = 0; i < QUAD; ++i) {
    h[i] = fmaf(expf(dt * rates[i]), h[i], dt * u * B[i]);
    y = fmaf(C[i], h[i], y);
  }
  y = fmaf(skip, u, sum_of_quad(y)) * silu(widen(z));
  if (part == 0) *p.y.at<ELEMENT>(batch, channel) = narrow<ELEMENT>(y);
#pragma unroll
  for (int i = 0; i < QUAD; ++i) {
    *p.new_state.at<float>(batch, channel, part * QUAD + i) = h[i];
    if (part == i) *p.new_conv_state.at<ELEMENT>(batch, channel, i) = narrow<ELEMENT>(convolution.window[i]);
  }
}

KERNEL(THREADS, SCANS ? 3 : 5, Params) {
  griddepcontrol_launch_dependents();  // first, so that the GEMV that follows can prefetch its weights
  SCANS ? scan(p) : project(p);
}
