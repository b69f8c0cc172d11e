// The epilogue that all of the family's kernels share: what becomes of a GEMM's accumulators.
//
// Parameters: INPUT, MODE, ACTIVATION, and WHOLE: the outputs come in whole, aligned vectors.
#pragma once
#include "gating.cuh"

enum Mode {
  GATE_UP,   // gate and up become the intermediate activations
  LINEAR,    // the result is stored
  BACKWARD,  // the intermediate activations' gradient becomes those of gate and up
};
constexpr int MATRICES = MODE == GATE_UP ? 2 : 1;

// All but the biases are dense (row, output).
struct EpilogueParams {
  Array result;       // intermediate activations, which BACKWARD may leave out, or LINEAR's result
  Array saved[2];     // gate and up with their biases: GATE_UP may write them, and BACKWARD reads them
  Array gradient[2];  // of gate and up
  Array bias[2];      // (output), or absent
  i64 rows, outputs;
};

// Values are rounded wherever PyTorch would store them. With fewer roundings the error is smaller on average, but where
// one outlier sets the largest error, it can be three times PyTorch's by chance.
DEVICE float rounded(float value) { return widen(narrow<INPUT>(value)); }

// N adjacent outputs of one row, of which the first must exist.
template <int N>
struct OutputVector {
  const EpilogueParams& epilogue;
  const i64 offset;
  const int output;

  DEVICE OutputVector(const EpilogueParams& epilogue, i64 row, int output)
      : epilogue(epilogue), offset(row * int(epilogue.outputs) + output), output(output) {}

  DEVICE INPUT* in(const Array& array) const { return reinterpret_cast<INPUT*>(array.data) + offset; }
  DEVICE bool has(int i) const { return WHOLE || i == 0 || output + i < epilogue.outputs; }

  DEVICE Vector<INPUT, N> load(const INPUT* source) const {
    if constexpr (WHOLE) return *reinterpret_cast<const Vector<INPUT, N>*>(source);
    else {
      float values[N];
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = has(i) ? widen(source[i]) : 0;
      return to_vector<INPUT, N>(values);
    }
  }

  DEVICE Vector<INPUT, N> saved(int matrix) const { return load(in(epilogue.saved[matrix])); }

  DEVICE void store(const Array& array, const float (&values)[N]) const {
    if constexpr (WHOLE && N > 1) store_vector<N>(in(array), values);
    else {
#pragma unroll
      for (int i = 0; i < N; ++i)
        if (has(i)) in(array)[i] = narrow<INPUT>(values[i]);
    }
  }

  // For GATE_UP and LINEAR. The accumulators have their biases, and are rounded.
  DEVICE void apply(float (&acc)[MATRICES][N]) const {
    if constexpr (MODE == GATE_UP) {
      if (epilogue.saved[0]) store(epilogue.saved[0], acc[0]), store(epilogue.saved[1], acc[MATRICES - 1]);
#pragma unroll
      for (int i = 0; i < N; ++i) acc[0][i] = rounded(activate<ACTIVATION>(acc[0][i]).value) * acc[MATRICES - 1][i];
    }
    store(epilogue.result, acc[0]);
  }

  // For BACKWARD.
  template <class Values>
  DEVICE void apply(const Values& dintermediate, const Values& gate, const Values& up) const {
    float intermediate[N], dgate[N], dup[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Activated activated = activate<ACTIVATION>(gate[i]);
      const float value = rounded(activated.value);
      intermediate[i] = value * up[i];
      dgate[i] = rounded(dintermediate[i] * up[i]) * activated.slope;
      dup[i] = dintermediate[i] * value;
    }
    store(epilogue.gradient[0], dgate);
    store(epilogue.gradient[1], dup);
    if (epilogue.result) store(epilogue.result, intermediate);
  }
};

template <class Values, int N>
DEVICE void widen_all(float (&values)[N], const Values& vector) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = vector[i];
}
