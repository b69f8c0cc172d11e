// 64 x 64 boxes in shared memory: their loads, and a warpgroup's GEMMs on them. Hopper takes TMA and WGMMA for that,
// and other GPUs cp.async and mma.sync.
//
// Parameters: INPUT (bf16 or f16), USES_WGMMA, SAVES_REGISTERS.
#pragma once
#include "arrays.cuh"
#include "mbarrier.cuh"
#include "tma.cuh"

constexpr int CHUNK = 64, WARPGROUP = 4 * WARP, K_STEP = 16, K_STEPS = CHUNK / K_STEP, BOX_VECTORS = 8;
using Values = Vector<INPUT, 8>;

// Where accumulators fill the registers, addresses are worked out afresh and not lifted out of the loop.
DEVICE u32 own_thread() { return SAVES_REGISTERS ? optimization_barrier(int(threadIdx.x)) : threadIdx.x; }
DEVICE int own_warp() { return own_thread() / WARP % 4; }
DEVICE int own_lane() { return own_thread() % WARP; }

// Evenly spaced places in an array. A CTA keeps them in shared memory, to save registers.
template <class T>
struct Series {
  T* first;
  i64 pitch;

  DEVICE T* operator[](u32 i) const { return first + i * pitch; }
};

// With the 128-byte swizzle of tma.cuh. Scores and saved states lie in global memory like this too.
DEVICE int place_in_box(int row, int vector) { return row * BOX_VECTORS + (vector ^ row % 8); }

struct alignas(1024) Box {
  Values vectors[CHUNK * BOX_VECTORS];

  DEVICE Values& at(int row, int vector) { return vectors[place_in_box(row, vector)]; }
};

// Its rows are the steps of the whole batch, and its columns the values of all heads or groups.
using Matrix = Choose<USES_WGMMA, TensorMap, Array>::Type;

struct Window {
  int row, column, rows, columns;
};

// A set of copies. On Hopper one thread calls `load`, and elsewhere all THREAD_COUNT do.
template <int THREAD_COUNT>
struct Copies {
  Mbarrier full;

  // One thread says how many calls of `load` make a set, and a barrier follows.
  DEVICE void init(int calls) {
    if constexpr (USES_WGMMA) full.init(calls);
  }

  template <class T>
  DEVICE void load(T& target, const void* source) {
    if constexpr (USES_WGMMA) {
      full.bulk_copy(&target, source, sizeof(T));
    } else {
      const int own = own_thread() * VECTOR_BYTES;
#pragma unroll
      for (int skipped = 0; skipped < sizeof(T); skipped += THREAD_COUNT * VECTOR_BYTES)
        if (own + skipped < sizeof(T))
          cp_async(reinterpret_cast<char*>(&target) + own + skipped, static_cast<const char*>(source) + own + skipped);
    }
  }

  // Fills boxes that lie side by side. Beyond the window, cp.async leaves zeros, and TMA what `trim` has to clear.
  template <int BOXES>
  DEVICE void load(Box (&boxes)[BOXES], const Matrix& matrix, const Window& window) {
#if USES_WGMMA
    full.arrive_expect_tx(sizeof(boxes));
#pragma unroll
    for (int box = 0; box < BOXES; ++box)
      tma_load(&boxes[box], matrix, window.row, window.column + box * BOX_COLUMNS, full);
#else
    const int row = own_thread() / BOX_VECTORS, vector = own_thread() % BOX_VECTORS;
    const int pitch = matrix.stride[0] * sizeof(INPUT);
    char* own = advance(matrix.data + (window.column + 8 * vector) * i64(sizeof(INPUT)), window.row + row, pitch);
#pragma unroll
    for (int skipped = 0; skipped < CHUNK; skipped += THREAD_COUNT / BOX_VECTORS)
#pragma unroll
      for (int box = 0; box < BOXES; ++box)
        cp_async(&boxes[box].at(row, vector) + skipped * BOX_VECTORS,
                 advance(own, skipped, pitch) + box * BOX_ROW_BYTES,
                 skipped < window.rows - row && box * BOX_COLUMNS < window.columns - 8 * vector);
#endif
  }

  // Waits for this set's use of that number. Off Hopper that is all sets but the last PENDING, each ended by
  // `end_copies`.
  template <int PENDING>
  DEVICE void wait(int use) {
    if constexpr (USES_WGMMA) full.wait(use);
    else cp_async_wait<PENDING>(), __syncthreads();
  }
};

DEVICE bool issues_copies(int warp) { return !USES_WGMMA || threadIdx.x == warp * WARP; }

DEVICE void end_copies() {
  if constexpr (!USES_WGMMA) cp_async_commit();
}

// Makes what the threads have written visible to each other's MMAs.
DEVICE void publish_boxes() {
  if constexpr (USES_WGMMA) fence_proxy_async();
  __syncthreads();
}

// Clears what belongs to another sequence or head, whose infinities would survive a factor of zero.
template <int THREAD_COUNT, int BOXES>
DEVICE void trim(Box (&boxes)[BOXES], int rows, int columns) {
  if (rows == CHUNK && columns >= BOXES * BOX_COLUMNS) return;
#pragma unroll 1
  for (int i = optimization_barrier(int(threadIdx.x)); i < BOXES * CHUNK * BOX_VECTORS; i += THREAD_COUNT) {
    const int box = i / (CHUNK * BOX_VECTORS), row = i / BOX_VECTORS % CHUNK, vector = i % BOX_VECTORS;
    if (row >= rows || box * BOX_COLUMNS + 8 * vector >= columns) boxes[box].at(row, vector) = {};
  }
}

// The A operand of step k: the warp's 16 rows of a box, or with TRANSPOSED its 16 columns.
template <bool TRANSPOSED>
DEVICE Values* operand_row(Box& box, int k) {
  const int lane = own_lane(), warp = own_warp();
  if constexpr (!TRANSPOSED) return &box.at(K_STEP * warp + lane % 16, 2 * k + lane / 16);
  else return &box.at(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2) + k * K_STEP * BOX_VECTORS;
}

template <bool TRANSPOSED>
DEVICE void load_operand(u32* a, Box& box, int k) {
  ldmatrix<TRANSPOSED>(a, operand_row<TRANSPOSED>(box, k));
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
