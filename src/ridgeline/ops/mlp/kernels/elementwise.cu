// The epilogue as an elementwise kernel (SwiGLU, GeGLU and so on), for GEMMs that cuBLAS has stored: act(gate) * up, or
// its backward pass. One pass, 16 bytes a thread. It may write over what it reads.
//
// Parameters: those of epilogue.cuh, THREADS.
#include "epilogue.cuh"

constexpr int N = VECTOR_BYTES / sizeof(INPUT);

struct Params {
  Array inputs[2];
  EpilogueParams epilogue;
  Divisor vectors;  // in a row
};

// Each THREADS rows are dealt out vector by vector, which keeps the numbers that are divided small.
KERNEL(THREADS, 1, Params) {
  u32 row_tile = blockIdx.x;
  u32 row = p.vectors.take(row_tile) * THREADS + threadIdx.x;
  const int output = p.vectors.take(row) * N;
  const i64 own_row = i64(row_tile) * THREADS + row;
  const OutputVector<N> out(p.epilogue, own_row, output);
  const auto input = [&](int i) { return out.load(p.inputs[i].at<INPUT>(own_row) + output); };
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (own_row >= p.epilogue.rows) return;
  if constexpr (MODE == BACKWARD) {
    out.apply(input(0), out.saved(0), out.saved(1));
  } else {
    float acc[MATRICES][N];
#pragma unroll
    for (int i = 0; i < MATRICES; ++i) widen_all(acc[i], input(i));
    out.apply(acc);
  }
}
