// Activations and norms that are not fused into a GEMM. A task is one row.
#pragma once
#include "task_runner.h"

enum Activation : Int { SILU, GELU_TANH, SIGMOID };

INLINE Floats activate(Floats x, Activation activation) {
  constexpr float SCALE = M_2_SQRTPI * M_SQRT2;  // (1 + tanh(u)) / 2 is the sigmoid of 2u
  if (activation == GELU_TANH) return x / (1 + exp(-SCALE * (x + 0.044715f * x * x * x)));
  return (activation == SILU ? x : splat(1)) / (1 + exp(-x));
}

// out = activation(gates) * values.
struct ActAndMul {
  Int type;
  const void* gates;  // [rows, width], with rows `gate_stride` apart
  Int gate_stride;
  const void* values;  // the same, or null
  Int value_stride, rows, width;
  Activation activation;
  void* out;

  Int count_tasks() const { return rows; }

  void run(Tasks& tasks) const {
    dispatch_dtype(type, [&](auto value) {
      using T = decltype(value);
      for (Int row; tasks.next(row);) {
        for (Int i = 0; i < width; i += LANES) {
          Floats y = load(static_cast<const T*>(gates) + row * gate_stride + i, width - i);
          y = activate(y, activation);
          if (values) y *= load(static_cast<const T*>(values) + row * value_stride + i, width - i);
          store(static_cast<T*>(out) + row * width + i, y, width - i);
        }
      }
    });
  }
};

// RMSNorm, written to `out` or added to it.
struct RMSNorm {
  Int type;
  const void* x;  // [rows, width]
  Int rows, width;
  const void* norm_weight;
  double eps;
  void* out;
  Int adds;

  Int count_tasks() const { return rows; }

  void run(Tasks& tasks) const {
    dispatch_dtype(type, [&](auto value) {
      using T = decltype(value);
      for (Int row; tasks.next(row);) {
        const T* from = static_cast<const T*>(x) + row * width;
        T* to = static_cast<T*>(out) + row * width;
        const float factor = inverse_rms(from, width, eps);
        for (Int i = 0; i < width; i += LANES) {
          Floats y = load(from + i, width - i) * factor;
          y *= load(static_cast<const T*>(norm_weight) + i, width - i);
          store(to + i, adds ? y + load(to + i, width - i) : y, width - i);
        }
      }
    });
  }
};
