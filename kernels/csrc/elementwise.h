// Activations and norms that are not fused into a GEMM. A task is one row, or a few.
#pragma once
#include "activations.h"
#include "task_runner.h"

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

// logits = cap * tanh(scale * logits / cap), in place.
struct SoftCap {
  float* logits;  // [rows, width]
  Int rows, width;
  double cap, scale;

  Int count_tasks() const { return rows; }

  void run(Tasks& tasks) const {
    for (Int row; tasks.next(row);) {
      float* at = logits + row * width;
      for (Int i = 0; i < width; i += LANES)
        store(at + i, soft_capped(load(at + i, width - i) * float(scale), cap), width - i);
    }
  }
};

// An RMSNorm's parameters. Without a weight, it changes nothing.
struct NormWeights {
  const void* weight;  // [width] of T, or null
  double eps;

  // Calls `put(i, values)` for each vector of the normed row.
  template <class T, class X, class Put> INLINE void apply(const X* x, Int width, Put put) const {
    const T* gains = static_cast<const T*>(weight);
    const float factor = gains ? inverse_rms(x, width, eps) : 1;
    for (Int i = 0; i < width; i += LANES) {
      const Floats values = load(x + i, width - i);
      put(i, gains ? values * factor * load(gains + i, width - i) : values);
    }
  }

  template <class T> __attribute__((noinline)) void write(const T* x, Int width, T* out) const {
    apply<T>(x, width, [=](Int i, Floats y) { store(out + i, y, width - i); });
  }
};

// out = rms_norm(x).
struct RMSNorm {
  Int type;
  const void* x;  // [rows, width]
  Int rows, width;
  NormWeights norm;
  void* out;

  Int count_tasks() const { return rows; }

  void run(Tasks& tasks) const {
    dispatch_dtype(type, [&](auto value) {
      using T = decltype(value);
      for (Int row; tasks.next(row);)
        norm.write(static_cast<const T*>(x) + row * width, width,
                   static_cast<T*>(out) + row * width);
    });
  }
};

// residual = (residual + rms_norm(sum of the normed branches)) * scale, and then its next norms.
struct RMSNormAdd {
  struct Normed {
    void* data;  // [rows, width], or null if unused
    NormWeights norm;
  };

  Int type;
  void* residual;  // [rows, width]
  Int rows, width;
  Normed branches[2];
  NormWeights norm;
  Int scale_type;
  const void* scale;  // [1], or null
  Normed outputs[3];

  Int count_tasks() const { return rows; }

  void run(Tasks& tasks) const {
    static thread_local Scratch scratch;
    float *sum = scratch.reserve<float>(round_up(width, LANES)), factor = 1;
    dispatch_dtype(scale_type, [&](auto value) {
      if (scale) factor = load(static_cast<const decltype(value)*>(scale), 1)[0];
    });
    dispatch_dtype(type, [&](auto value) {
      for (Int row; tasks.next(row);) run_row<decltype(value)>(row * width, sum, factor);
    });
  }

  template <class T> void run_row(Int start, float* sum, float factor) const {
    const Int count = width;
    std::fill_n(sum, round_up(count, LANES), 0.f);
    for (const auto& [data, own] : branches) {
      if (!data) continue;
      own.template apply<T>(static_cast<const T*>(data) + start, count,
                            [=](Int i, Floats y) { store(sum + i, load(sum + i) + y); });
    }
    T* to = static_cast<T*>(residual) + start;
    norm.apply<T>(sum, count, [=](Int i, Floats y) {
      store(to + i, (y + load(to + i, count - i)) * factor, count - i);
    });
    for (const auto& [data, next] : outputs)
      if (data) next.write(to, count, static_cast<T*>(data) + start);
  }
};

// out = layer_norm(x + residual).
struct LayerNorm {
  static constexpr Int TASK_ROWS = 8;

  Int type;
  const void *x, *residual;  // [rows, width]; the second may be null
  Int rows, width;
  const void *weight, *bias;  // [width]; the second may be null
  double eps;
  void* out;

  Int count_tasks() const { return divide_up(rows, TASK_ROWS); }

  void run(Tasks& tasks) const {
    static thread_local Scratch scratch;
    float* sum = scratch.reserve<float>(round_up(width, LANES));
    dispatch_dtype(type, [&](auto value) {
      for (Int task; tasks.next(task);)
        for (Int row = task * TASK_ROWS; row < std::min((task + 1) * TASK_ROWS, rows); row++)
          run_row<decltype(value)>(row * width, sum);
    });
  }

  template <class T> void run_row(Int start, float* sum) const {
    const LayerNorm call = *this;  // a copy, which the stores cannot alias
    const Int count = width;
    auto of = [=](const void* data, Int first, Int i) {
      return data ? load(static_cast<const T*>(data) + first + i, count - i) : Floats{};
    };
    Floats total = {}, squares = {};
    for (Int i = 0; i < count; i += LANES) {
      const Floats values = of(call.x, start, i) + of(call.residual, start, i);
      store(sum + i, values);
      total += values;
    }
    const float mean = reduce_sum(total) / count;
    for (Int i = 0; i < count; i += LANES) {
      const Floats centered = first(count - i, load(sum + i) - mean, 0);
      squares = fma(centered, centered, squares);
    }
    const float factor = 1 / std::sqrt(reduce_sum(squares) / count + float(eps));
    for (Int i = 0; i < count; i += LANES) {
      const Floats normed = (load(sum + i) - mean) * factor;
      const Floats y = fma(normed, of(call.weight, 0, i), of(call.bias, 0, i));
      store(static_cast<T*>(call.out) + start + i, y, count - i);
    }
  }
};
