// Sigmoid and softplus, accurate relative to their result at any input.
#pragma once
#include "arrays.cuh"

constexpr float LOG2_E = 1.44269504f, LN_2 = 0.693147181f;

DEVICE float sigmoid(float x) { return fast_reciprocal(1.f + fast_exp2(-LOG2_E * x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }
DEVICE float silu_slope(float x, float sigmoid) { return sigmoid * fmaf(x, 1.f - sigmoid, 1.f); }

// max(x, 0) + log1p(exp(-|x|)). The hardware's logarithm would lose small steps, and its unit is the scan's
// bottleneck, so log1p(e) / e is a minimax polynomial on [0, 1]: within 2.2e-7 for fp32, else 6.7e-5.
template <class T>
DEVICE float softplus(float x) {
  const float e = fast_exp2(-LOG2_E * fabsf(x));
  float ratio;
  if constexpr (SAME<T, f32>) {
    ratio = fmaf(fmaf(fmaf(-0.00877894297f, e, 0.0449866008f), e, -0.109022858f), e, 0.178472049f);
    ratio = fmaf(fmaf(fmaf(ratio, e, -0.245368651f), e, 0.332840637f), e, -0.499981803f);
  } else {
    ratio = fmaf(fmaf(fmaf(0.0431061852f, e, -0.161362905f), e, 0.309224674f), e, -0.49777448f);
  }
  return fmaf(fmaf(ratio, e, 1.f), e, fmaxf(x, 0.f));
}
