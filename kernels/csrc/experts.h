// A mixture of experts. A pair is a token and one of its experts, and pairs are sorted by expert.
#pragma once
#include <cfloat>
#include <utility>

#include "product.h"

struct Run { int64_t expert, first, count; };  // of sorted pairs

struct Route {
  const float* scores;  // [tokens, experts]
  Int tokens, experts, chosen, renormalizes;
  const char* x;
  Int row_bytes;
  float* shares;    // [tokens, chosen]
  int64_t* places;  // [tokens, chosen]: among the sorted pairs
  Run* runs;        // as many as there can be; the last may be empty
  char* sorted_x;

  Int count_tasks() const { return 1; }

  void work(Tasks& tasks) const {
    for (Int task; tasks.next(task);) {
      std::vector<float> left(experts);
      std::vector<Int> next(experts);
      const Int pairs = tokens * chosen;
      for (Int token = 0; token < tokens; token++) choose(token, left);
      for (Int pair = 0; pair < pairs; pair++) next[places[pair]]++;
      std::fill_n(runs, std::min(pairs, experts), Run{});
      for (Int expert = 0, first = 0, run = 0; expert < experts; expert++) {
        if (next[expert]) runs[run++] = {expert, first, next[expert]};
        first += std::exchange(next[expert], first);
      }
      for (Int pair = 0; pair < pairs; pair++) {
        places[pair] = next[places[pair]]++;
        std::memcpy(sorted_x + places[pair] * row_bytes, x + pair / chosen * row_bytes, row_bytes);
      }
    }
  }

  // Leaves the experts' numbers in `places`.
  void choose(Int token, std::vector<float>& left) const {
    for (Int i = 0; i < experts; i++) left[i] = std::fmax(scores[token * experts + i], -FLT_MAX);
    const float top = *std::max_element(left.begin(), left.end());
    float total = 0, *own = shares + token * chosen;
    for (Int i = 0; i < chosen; i++) {
      auto best = std::max_element(left.begin(), left.end());
      places[token * chosen + i] = best - left.begin();
      total += own[i] = std::exp(std::exchange(*best, -INFINITY) - top);
    }
    for (Int i = 0; !renormalizes && i < experts; i++) total += std::exp(left[i] - top);
    for (Int i = 0; i < chosen; i++) own[i] /= total;
  }
};

// A `Product`, or a kind of one, of each run of rows with its own expert's weights.
template <class Kind> struct ExpertProduct {
  static constexpr Int SLICES = 8;  // tasks for each run

  Product all;  // whose `weights` are an address for each expert
  const Run* runs;
  Int run_count;

  Int count_tasks() const { return run_count * SLICES; }

  void work(Tasks& tasks) const {
    with_type(all.type, [&](auto value) {
      using T = decltype(value);
      for (Int task; tasks.next(task);) {
        const Run run = runs[task / SLICES];
        if (run.count == 0) continue;
        const void* weights = static_cast<const void* const*>(all.weights)[run.expert];
        const Kind own{all.for_rows<T>(run.first, run.count, weights)};
        Slice slice(own.count_tasks(), task % SLICES, SLICES);
        own.template work_in<T>(slice);
      }
    });
  }
};

struct Combine {
  Int type;
  const void* sorted_y;  // [pairs, width]
  const float* shares;
  const int64_t* places;
  Int tokens, chosen, width;
  void* onto;

  Int count_tasks() const { return tokens; }

  void work(Tasks& tasks) const {
    with_type(type, [&](auto value) {
      using T = decltype(value);
      for (Int token; tasks.next(token);) {
        for (Int i = 0; i < width; i += LANES) {
          T* to = static_cast<T*>(onto) + token * width + i;
          Floats sum = load(to, width - i);
          for (Int pair = token * chosen; pair < (token + 1) * chosen; pair++) {
            const T* y = static_cast<const T*>(sorted_y) + places[pair] * width + i;
            sum = fma(load(y, width - i), splat(shares[pair]), sum);
          }
          store(to, sum, width - i);
        }
      }
    });
  }
};
