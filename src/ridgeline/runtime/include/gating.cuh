// What a gated MLP applies to its gate, and the slope of that.
#pragma once
#include "activations.cuh"

// `mlp.calls.ACTIVATIONS` has the same order.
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
