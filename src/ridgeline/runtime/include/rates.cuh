// Rates of decay: a state is multiplied by exp(rate * time).
#pragma once
#include "ptx.cuh"

constexpr float FASTEST_RATE = -1e20f;  // as in rates.py, which gives the reason

// Not fmaxf, which would turn a NaN into a number.
DEVICE float finite_rate(float rate) { return rate < FASTEST_RATE ? FASTEST_RATE : rate; }
