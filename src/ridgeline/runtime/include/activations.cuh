// Activations and their slopes. Sigmoid and softplus are accurate relative to their result at any input.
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

// What a gated MLP applies to its gate. `mlp.calls.ACTIVATIONS` has the same order.
enum class Gating { SILU, GELU, GELU_TANH, RELU2, IDENTITY };

struct Activated {
  float value, slope;
};

template <int CODE>
DEVICE Activated activate(float x) {
  constexpr Gating KIND = static_cast<Gating>(CODE);
  if constexpr (KIND == Gating::SILU) {
    const float share = sigmoid(x);
    return {x * share, silu_slope(x, share)};
  } else if constexpr (KIND == Gating::GELU) {
    // The normal tail over exp(-x^2 / 2) is a minimax polynomial in t, within 3e-7 up to |x| = 9. erff would take
    // more registers, and lose the negative tail to cancellation.
    constexpr float DENSITY_AT_0 = 0.39894228f;
    const float bell = fast_exp2(-0.5f * LOG2_E * x * x), t = fast_reciprocal(fmaf(fabsf(x), 0.26f, 1.f));
    float ratio = fmaf(fmaf(fmaf(-0.075660224f, t, 0.239306338f), t, -0.122404156f), t, 0.179101116f);
    ratio = fmaf(fmaf(fmaf(ratio, t, 0.0678709994f), t, 0.108373445f), t, 0.103412341f);
    const float tail = ratio * t * bell, share = x < 0 ? tail : 1.f - tail;
    return {x * share, fmaf(x * DENSITY_AT_0, bell, share)};
  } else if constexpr (KIND == Gating::GELU_TANH) {
    // (1 + tanh(z)) / 2 is sigmoid(2z).
    constexpr float FIRST = 1.59576912f, THIRD = 0.044715f * FIRST;
    const float share = sigmoid(x * fmaf(x * x, THIRD, FIRST));
    return {x * share, fmaf(x * share * (1.f - share), fmaf(x * x, 3 * THIRD, FIRST), share)};
  } else if constexpr (KIND == Gating::RELU2) {
    const float positive = x < 0 ? 0 : x;  // fmaxf would swallow NaN
    return {positive * positive, 2 * positive};
  } else {
    return {x, 1.f};
  }
}
