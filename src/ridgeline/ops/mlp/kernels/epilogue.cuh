// What becomes of a product's sums. All of the family's kernels end here.
//
// Parameters: INPUT, MODE, ACTIVATION, and WHOLE: the outputs come in whole, aligned vectors.
#pragma once
#include "gating.cuh"

enum Mode {
  HIDDEN,    // two products, gate and up, become the hidden values
  LINEAR,    // one product is stored
  GRADIENT,  // one product, the hidden values' gradient, becomes those of gate and up
};
constexpr int MATRICES = MODE == HIDDEN ? 2 : 1;

// All but the biases are dense (row, output).
struct Targets {
  Array result;       // hidden values, which GRADIENT may leave out, or the product
  Array kept[2];      // gate and up with their biases: HIDDEN may write them, and GRADIENT reads them
  Array gradient[2];  // of gate and up
  Array bias[2];      // (output), or absent
  i64 rows, outputs;
};

// Values are rounded wherever PyTorch would store them. With fewer roundings the error is smaller on average, but where
// one outlier sets the largest error, it can be three times PyTorch's by chance.
DEVICE float rounded(float value) { return widen(narrow<INPUT>(value)); }

// N adjacent outputs of one row, of which the first must exist.
template <int N>
struct Span {
  const Targets& targets;
  const i64 offset;
  const int output;

  DEVICE Span(const Targets& targets, i64 row, int output)
      : targets(targets), offset(row * int(targets.outputs) + output), output(output) {}

  DEVICE INPUT* in(const Array& array) const { return reinterpret_cast<INPUT*>(array.data) + offset; }
  DEVICE bool has(int i) const { return WHOLE || i == 0 || output + i < targets.outputs; }

  DEVICE Vector<INPUT, N> load(const INPUT* source) const {
    if constexpr (WHOLE) return *reinterpret_cast<const Vector<INPUT, N>*>(source);
    else {
      float values[N];
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = has(i) ? widen(source[i]) : 0;
      return to_vector<INPUT, N>(values);
    }
  }

  DEVICE Vector<INPUT, N> kept(int matrix) const { return load(in(targets.kept[matrix])); }

  DEVICE void store(const Array& array, const float (&values)[N]) const {
    if constexpr (WHOLE && N > 1) store_vector<N>(in(array), values);
    else {
#pragma unroll
      for (int i = 0; i < N; ++i)
        if (has(i)) in(array)[i] = narrow<INPUT>(values[i]);
    }
  }

  // For HIDDEN and LINEAR. The sums have their biases, and are rounded.
  DEVICE void finish(float (&sums)[MATRICES][N]) const {
    if constexpr (MODE == HIDDEN) {
      if (targets.kept[0]) store(targets.kept[0], sums[0]), store(targets.kept[1], sums[MATRICES - 1]);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[0][i] = rounded(activate<ACTIVATION>(sums[0][i]).value) * sums[MATRICES - 1][i];
    }
    store(targets.result, sums[0]);
  }

  // For GRADIENT.
  template <class Values>
  DEVICE void finish(const Values& dhidden, const Values& gate, const Values& up) const {
    float hidden[N], dgate[N], dup[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Activated activated = activate<ACTIVATION>(gate[i]);
      const float value = rounded(activated.value);
      hidden[i] = value * up[i];
      dgate[i] = rounded(dhidden[i] * up[i]) * activated.slope;
      dup[i] = dhidden[i] * value;
    }
    store(targets.gradient[0], dgate);
    store(targets.gradient[1], dup);
    if (targets.result) store(targets.result, hidden);
  }
};

template <class Values, int N>
DEVICE void widen_all(float (&values)[N], const Values& vector) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = vector[i];
}
