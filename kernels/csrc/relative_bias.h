// Attention's bias by relative position, as in attention/relative_bias.py.
#pragma once
#include "simd.h"

struct RelativeBias {
  const float* table;  // [heads, 2 * reach + 1], or null
  Int reach;

  // `offset` is the key's position less the query's.
  float at(Int head, Int offset) const {
    return table[head * (2 * reach + 1) + reach + std::clamp(offset, -reach, reach)];
  }
};
