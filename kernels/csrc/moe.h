// Mixture of experts: route, grouped GEMM, combine. A pair is a token and one of its experts.
#pragma once
#include <cfloat>
#include <utility>

#include "gemm.h"

struct ExpertRun { int64_t expert, first, count; };  // one expert's pairs, after sorting

// Selects each token's top-k experts, and copies its row to their places in expert order.
struct MoERoute {
  enum Scoring : Int { SOFTMAX, SIGMOID };

  const float* scores;  // [tokens, stride]
  Int stride, tokens, experts;
  Int top_k, renormalize, has_shared, gates_shared;  // as in `TopKRouting` of moe/reference.py
  Scoring scoring;
  const float* expert_scales;  // [experts], or null
  const char* x;
  Int row_bytes;
  float* topk_weights;    // [tokens, slots]: of the experts' outputs
  float* input_scales;    // [sorted pairs]. Unless it is null, the router's weights go here
  int64_t* dest;          // [tokens, slots]: among the sorted pairs
  ExpertRun* runs;        // as many as there can be; the last may be empty
  char* sorted_x;

  Int count_tasks() const { return 1; }
  Int slots() const { return top_k + has_shared; }

  void run(Tasks& tasks) const {
    for (Int task; tasks.next(task);) {
      std::vector<float> unused(experts - has_shared);
      std::vector<Int> next(experts);
      const Int pairs = tokens * slots();
      for (Int token = 0; token < tokens; token++) select_experts(token, unused);
      for (Int pair = 0; pair < pairs; pair++) next[dest[pair]]++;
      std::fill_n(runs, std::min(pairs, experts), ExpertRun{});
      for (Int expert = 0, first = 0, run = 0; expert < experts; expert++) {
        if (next[expert]) runs[run++] = {expert, first, next[expert]};
        first += std::exchange(next[expert], first);
      }
      for (Int pair = 0; pair < pairs; pair++) {
        const Int expert = dest[pair];
        dest[pair] = next[expert]++;
        if (input_scales) input_scales[dest[pair]] = std::exchange(topk_weights[pair], 1);
        if (expert_scales) topk_weights[pair] *= expert_scales[expert];
        std::memcpy(sorted_x + dest[pair] * row_bytes, x + pair / slots() * row_bytes, row_bytes);
      }
    }
  }

  // Leaves the experts' numbers in `dest`.
  void select_experts(Int token, std::vector<float>& unused) const {
    const Int routed = experts - has_shared;
    for (Int i = 0; i < routed; i++) unused[i] = std::fmax(scores[token * stride + i], -FLT_MAX);
    const float top = *std::max_element(unused.begin(), unused.end());
    float total = 0, *weights = topk_weights + token * slots();
    for (Int i = 0; i < top_k; i++) {
      auto best = std::max_element(unused.begin(), unused.end());
      dest[token * slots() + i] = best - unused.begin();
      const float score = std::exchange(*best, -INFINITY);
      total += weights[i] = scoring == SOFTMAX ? std::exp(score - top) : sigmoid(score);
    }
    if (scoring == SOFTMAX && !renormalize)
      for (Int i = 0; i < routed; i++) total += std::exp(unused[i] - top);
    if (scoring == SOFTMAX || renormalize)
      for (Int i = 0; i < top_k; i++) weights[i] /= total;
    if (!has_shared) return;
    dest[token * slots() + top_k] = routed;
    weights[top_k] = gates_shared ? sigmoid(scores[token * stride + routed]) : 1;
  }

  static float sigmoid(float score) { return 1 / (1 + std::exp(-score)); }
};

// A `Gemm` or `QuantizedGemm` of each run of rows with its own expert's weights.
template <class GemmType> struct GroupedGemm {
  static constexpr Int SLICES = 8;  // tasks for each run

  Gemm all;  // whose `weights` are an address for each expert, and whose `bias` has a row for each
  const ExpertRun* runs;
  Int run_count;

  Int count_tasks() const { return run_count * SLICES; }

  void run(Tasks& tasks) const {
    dispatch_dtype(all.type, [&](auto value) {
      using T = decltype(value);
      for (Int task; tasks.next(task);) {
        const ExpertRun run = runs[task / SLICES];
        if (run.count == 0) continue;
        const void* weights = static_cast<const void* const*>(all.weights)[run.expert];
        GemmType gemm{all.for_rows<T>(run.first, run.count, weights)};
        const Int biases = all.outputs * (all.epilogue == Gemm::GATED ? 2 : 1);
        if (all.bias) gemm.bias = static_cast<const T*>(all.bias) + run.expert * biases;
        TaskSlice slice(gemm.count_tasks(), task % SLICES, SLICES);
        gemm.template run_typed<T>(slice);
      }
    });
  }
};

// The weighted sum of the outputs of each token's experts, written to `out` or added to it.
struct MoECombine {
  Int type;
  const void* sorted_y;  // [pairs, width]
  const float* topk_weights;
  const int64_t* dest;
  Int tokens, slots, width;
  void* out;
  Int adds;

  Int count_tasks() const { return tokens; }

  void run(Tasks& tasks) const {
    dispatch_dtype(type, [&](auto value) {
      using T = decltype(value);
      for (Int token; tasks.next(token);) {
        for (Int i = 0; i < width; i += LANES) {
          T* to = static_cast<T*>(out) + token * width + i;
          Floats sum = adds ? load(to, width - i) : Floats{};
          for (Int pair = token * slots; pair < (token + 1) * slots; pair++) {
            const T* y = static_cast<const T*>(sorted_y) + dest[pair] * width + i;
            sum = fma(load(y, width - i), splat(topk_weights[pair]), sum);
          }
          store(to, sum, width - i);
        }
      }
    });
  }
};
