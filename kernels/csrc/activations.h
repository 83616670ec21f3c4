// Activation functions, for the elementwise kernels and the GEMM's epilogue.
#pragma once
#include "simd.h"

enum Activation : Int { SILU, GELU_TANH, SIGMOID, CLAMPED_SWIGLU, RELU2, GELU, RELU };

// With erfc as in Abramowitz and Stegun's formula 7.1.26, whose error is under 1.5e-7.
INLINE Floats gelu(Floats x) {
  const Floats t = 1 / fma(vmax(x, -x), splat(0.3275911 * M_SQRT1_2), splat(1));
  Floats series = splat(1.061405429 / 2);
#pragma GCC unroll 4
  for (float term : {-1.453152027, 1.421413741, -0.284496736, 0.254829592})
    series = fma(series, t, splat(term / 2));
  const Floats tail = series * t * exp(-0.5f * x * x);
  return x * (x > 0 ? 1 - tail : tail);
}

INLINE Floats activate(Floats x, Activation activation) {
  constexpr float SCALE = M_2_SQRTPI * M_SQRT2;  // (1 + tanh(u)) / 2 is the sigmoid of 2u
  if (activation == GELU_TANH) return x / (1 + exp(-SCALE * (x + 0.044715f * x * x * x)));
  if (activation == GELU) return gelu(x);
  if (activation == RELU) return vmax(Floats{}, x);
  return (activation == SILU ? x : splat(1)) / (1 + exp(-x));
}

INLINE Floats relu2(Floats x) { return vmax(Floats{}, x) * vmax(Floats{}, x); }

// As `Activation` in moe/reference.py.
struct GatedActivation {
  Activation kind;
  double alpha, limit;

  INLINE Floats operator()(Floats gates, Floats values) const {
    if (limit) {
      const Floats most = splat(limit);
      gates = vmin(most, gates), values = vmax(-most, vmin(most, values));
    }
    if (kind != CLAMPED_SWIGLU) return activate(gates, kind) * values;
    return gates / (1 + exp(-float(alpha) * gates)) * (values + 1);
  }
};

// cap * tanh(x / cap).
INLINE Floats soft_capped(Floats x, float cap) { return cap - 2 * cap / (1 + exp(x * (2 / cap))); }
