// GELU by its tanh approximation, a row to a task.
#pragma once
#include "team.h"

struct Gelu {
  Int type;
  const void* x;  // [rows, width]
  Int rows, width;
  void* out;

  Int count_tasks() const { return rows; }

  void work(Tasks& tasks) const {
    with_type(type, [&](auto value) {
      using T = decltype(value);
      constexpr float SCALE = M_2_SQRTPI * M_SQRT2;  // (1 + tanh(u)) / 2 is the sigmoid of 2u
      for (Int row; tasks.next(row);) {
        for (Int i = row * width, end = i + width; i < end; i += LANES) {
          Floats y = load(static_cast<const T*>(x) + i, end - i);
          y /= 1 + exp(-SCALE * (y + 0.044715f * y * y * y));
          store(static_cast<T*>(out) + i, y, end - i);
        }
      }
    });
  }
};
