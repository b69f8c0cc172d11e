// What the SSD kernels share: chunks of 64 steps, their tables, and a warpgroup's GEMMs on 64 x 64 boxes.
//
// A chunk never spans two sequences. Each has a slot in the tables that prepare.cu writes, and a packed sequence's
// slots follow from its start and its index alone, so some stay unused.
//
// Parameters: INPUT (bf16 or f16), USES_WGMMA (on sm_90a; else mma.sync).
#pragma once
#include "activations.cuh"
#include "sequences.cuh"
#include "tma.cuh"

constexpr int CHUNK = 64, WARPGROUP = 4 * WARP, K_STEP = 16, K_STEPS = CHUNK / K_STEP, BOX_VECTORS = 8;
// A step's decay counts as at least this, so that differences of sums of them stay finite and accurate.
constexpr float LEAST_LOG = -60.f;
using Values = Vector<INPUT, 8>;

struct Chunk {
  i64 batch, start;
  int rows;  // none in an unused slot
};

struct Chunks {
  Sequences sequences;

  DEVICE i64 first_slot(const Sequence& own) const {
    return sequences.cu_seqlens ? own.start / CHUNK + own.index : own.index * ceil_div(sequences.length, CHUNK);
  }

  DEVICE Chunk operator[](i64 slot) const {
    i64 low = sequences.cu_seqlens ? 0 : u32(slot) / u32(ceil_div(sequences.length, CHUNK));
    for (i64 high = sequences.cu_seqlens ? sequences.count : 0; high - low > 1;) {
      const i64 middle = (low + high) / 2;
      (first_slot(sequences[middle]) <= slot ? low : high) = middle;
    }
    const Sequence own = sequences[low];
    const i64 start = own.start + max(slot - first_slot(own), i64(0)) * CHUNK;
    return {own.batch, start, int(clamp(own.end - start, 0, CHUNK))};
  }
};

// A head's chunk. Steps past its end have a `dt` of 0.
struct alignas(16) Steps {
  float logs[CHUNK];  // to base 2, of the decay from the chunk's start through this step
  float dt[CHUNK];
  float entering[CHUNK];  // that decay, by which the entering state reaches this step
  float leaving[CHUNK];   // dt times the decay after this step, by which its input reaches the leaving state
};

// What turns the `dt` that is given into the step size.
struct StepSizes {
  Array dt, bias;  // (batch, step, head) and (head)
  i64 softplus;
  double low, high;

  struct Found {
    float size, slope;
  };

  DEVICE Found at(i64 batch, i64 time, int head) const {
    const float given = dt.load(batch, time, head) + bias.load_or(0, head);
    const float size = softplus && given == given ? ::softplus<f32>(given) : given;
    if (size < float(low) || size > float(high)) return {size < float(low) ? float(low) : float(high), 0.f};
    return {size, softplus ? sigmoid(given) : 1.f};
  }
};

// The accumulators leave no registers for the addresses that the compiler would otherwise lift out of a loop.
DEVICE u32 own_thread() { return optimization_barrier(int(threadIdx.x)); }
DEVICE int own_warp() { return own_thread() / WARP % 4; }
DEVICE int own_lane() { return own_thread() % WARP; }

// Evenly spaced places in an array. A CTA keeps them in shared memory, for the same reason.
template <class T>
struct Series {
  T* first;
  i64 pitch;

  DEVICE T* operator[](u32 i) const { return first + i * pitch; }
};

// With the 128-byte swizzle of tma.cuh.
struct alignas(1024) Box {
  Values rows[CHUNK][BOX_VECTORS];

  DEVICE Values& at(int row, int vector) { return rows[row][vector ^ row % 8]; }
};

// Starts to copy a matrix into boxes that lie side by side, with zeros beyond its rows and columns.
template <int BOXES, int THREAD_COUNT>
DEVICE void load_boxes(Box* boxes, INPUT* first, int pitch, int rows, int columns) {
  constexpr int AT_ONCE = THREAD_COUNT / BOX_VECTORS;
  const int row = own_thread() / BOX_VECTORS, vector = own_thread() % BOX_VECTORS;
  char* own = advance(reinterpret_cast<char*>(first + 8 * vector), row, pitch * int(sizeof(INPUT)));
#pragma unroll
  for (int skipped = 0; skipped < CHUNK; skipped += AT_ONCE)
#pragma unroll
    for (int box = 0; box < BOXES; ++box)
      cp_async(&boxes[box].at(row, vector) + skipped * BOX_VECTORS,
               advance(own, skipped, pitch * int(sizeof(INPUT))) + box * BOX_ROW_BYTES,
               skipped < rows - row && box * BOX_COLUMNS < columns - 8 * vector);
}

DEVICE void load_steps(Steps& steps, const Steps& source) {
  if (threadIdx.x < sizeof(Steps) / VECTOR_BYTES) cp_async(steps.logs + 4 * threadIdx.x, source.logs + 4 * threadIdx.x);
}

// Waits for the thread's copies, but for the last PENDING groups, and then for all threads.
template <int PENDING = 0>
DEVICE void await_boxes() {
  cp_async_wait<PENDING>();
  if constexpr (USES_WGMMA) fence_proxy_async();
  __syncthreads();
}

// The A operand of step k: the warp's 16 rows of a box, or with TRANSPOSED its 16 columns.
template <bool TRANSPOSED>
DEVICE void load_operand(u32* a, Box& box, int k) {
  const int lane = own_lane(), warp = own_warp();
  ldmatrix<TRANSPOSED>(a, TRANSPOSED ? &box.at(K_STEP * k + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2)
                                     : &box.at(K_STEP * warp + lane % 16, 2 * k + lane / 16));
}

// acc (64 x N) += a * step k of b. The rows of b's boxes run along K, or with TRANSPOSED along N. Each warp holds 16
// rows as mma.m16n8k16 does. Calls stand between `begin_mmas` and `commit_mmas`, and `await_mmas` ends them.
template <int N, bool TRANSPOSED>
DEVICE void multiply(float* acc, const u32* a, Box* b, int k) {
  if constexpr (USES_WGMMA) {
    const u32 skipped = TRANSPOSED ? k * K_STEP * BOX_VECTORS : k / K_STEPS * CHUNK * BOX_VECTORS + k % K_STEPS * 2;
    wgmma_rs_boxes<SAME<INPUT, f16>, N, TRANSPOSED>(acc, a, smem_descriptor_address(b) + skipped);
  } else {
    const int lane = own_lane();
#pragma unroll
    for (int j = 0; j < N / K_STEP; ++j) {
      u32 words[4];
      ldmatrix<TRANSPOSED>(words, TRANSPOSED
                                      ? &b[j / 4].at(K_STEP * k + lane % 16, j % 4 * 2 + lane / 16)
                                      : &b[k / 4].at(K_STEP * j + lane / 16 * 8 + lane % 8, k % 4 * 2 + lane / 8 % 2));
#pragma unroll
      for (int i = 0; i < 2; ++i)
        mma<INPUT>(acc + 8 * j + 4 * i, a[0], a[1], a[2], a[3], words[2 * i], words[2 * i + 1]);
    }
  }
}

template <class T, int COUNT>
DEVICE void fence_all(T (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) fence_operand(values[i]);
}

// Each takes the arrays of registers that the MMAs read or write.
template <class... Arrays>
DEVICE void begin_mmas(Arrays&... arrays) {
  if constexpr (USES_WGMMA) (fence_all(arrays), ...), wgmma_fence();
}

DEVICE void commit_mmas() {
  if constexpr (USES_WGMMA) wgmma_commit();
}

template <class... Arrays>
DEVICE void await_mmas(Arrays&... arrays) {
  if constexpr (USES_WGMMA) wgmma_wait<0>(), (fence_all(arrays), ...);
}

// Where accumulator i of a lane lies in the warpgroup's tile. Accumulators 2j and 2j + 1 are word j of an A operand.
DEVICE int row_of(int i) { return own_warp() * K_STEP + own_lane() / 4 + i / 2 % 2 * 8; }
DEVICE int column_of(int i) { return i / 4 * 8 + own_lane() % 4 * 2 + i % 2; }
DEVICE float half_of(u32 pair, int i) { return Vector<INPUT, 2>{{pair}}[i]; }

// The sum over this lane and those below it, or with DOWNWARDS those above.
template <bool DOWNWARDS>
DEVICE float scan_lanes(float value) {
#pragma unroll
  for (int lanes = 1; lanes < WARP; lanes *= 2) {
    const float other = DOWNWARDS ? __shfl_down_sync(ALL_LANES, value, lanes) : __shfl_up_sync(ALL_LANES, value, lanes);
    if (DOWNWARDS ? lane_id() + lanes < WARP : lane_id() >= lanes) value += other;
  }
  return value;
}

template <int LANES = WARP>
DEVICE float sum_lanes(float value) {
#pragma unroll
  for (int lanes = 1; lanes < LANES; lanes *= 2) value += __shfl_xor_sync(ALL_LANES, value, lanes);
  return value;
}

// What gradients.cu finds for each step of a head's chunk, and finish.cu turns into the gradients of dt, A and D.
struct StepSums {
  float received[CHUNK];  // dy . y, of what came from earlier steps and the entering state
  float sent[CHUNK];      // the same terms by the step that they came from, within the chunk
  float kept[CHUNK];      // what the step's input adds to the leaving state, times that state's gradient
  float ddt[CHUNK];       // through the input's factor alone
  float skip[CHUNK];      // dy . x
  float passed[8];        // each warp's part of the entering state times the leaving one's gradient
};
