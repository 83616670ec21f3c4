// Mixture of experts: route, grouped GEMM, combine. A pair is a token and one of its experts.
#pragma once
#include <cfloat>
#include <functional>
#include <utility>

#include "gemm.h"

struct ExpertRun { int64_t expert, first, count; };  // one expert's pairs, after sorting

// Selects each token's top-k experts, and copies its row to their places in expert order.
struct MoERoute {
  enum Scoring : Int { SOFTMAX, SIGMOID, SQRT_SOFTPLUS, GIVEN };
  static constexpr Int ELSEWHERE = -1;  // for a pair whose expert is on another rank

  const float* scores;  // [tokens, stride]
  Int stride, tokens, experts;  // this rank's experts, with the shared ones
  // As in `TopKRouting` and `Experts` of moe/reference.py.
  Int top_k, renormalize, shared_experts, gates_shared;
  Scoring scoring;
  Int groups, top_groups;
  double scale, epsilon;
  Int experts_before, experts_after;
  const float* correction_bias;
  const int32_t* fixed_ids;
  const float* expert_scales;  // [experts], or null
  const char* x;
  Int row_bytes;
  float* topk_weights;    // [tokens, slots]: of the experts' outputs
  float* input_scales;    // [sorted pairs]. Unless it is null, the router's weights go here
  int64_t* dest;          // [tokens, slots]: among the sorted pairs
  ExpertRun* runs;        // as many as there can be; the last may be empty
  char* sorted_x;

  Int count_tasks() const { return 1; }
  Int slots() const { return top_k + shared_experts; }
  Int held() const { return experts - shared_experts; }
  Int routed() const { return experts_before + held() + experts_after; }

  void run(Tasks& tasks) const {
    for (Int task; tasks.next(task);) {
      std::vector<float> unused(routed()), group_scores(groups);
      std::vector<Int> next(experts);
      const Int pairs = tokens * slots();
      for (Int token = 0; token < tokens; token++) select_experts(token, unused, group_scores);
      for (Int pair = 0; pair < pairs; pair++)
        if (dest[pair] != ELSEWHERE) next[dest[pair]]++;
      std::fill_n(runs, std::min(pairs, experts), ExpertRun{});
      for (Int expert = 0, first = 0, run = 0; expert < experts; expert++) {
        if (next[expert]) runs[run++] = {expert, first, next[expert]};
        first += std::exchange(next[expert], first);
      }
      for (Int pair = 0; pair < pairs; pair++) {
        const Int expert = dest[pair];
        if (expert == ELSEWHERE) continue;
        dest[pair] = next[expert]++;
        if (input_scales) input_scales[dest[pair]] = std::exchange(topk_weights[pair], 1);
        if (expert_scales) topk_weights[pair] *= expert_scales[expert];
        std::memcpy(sorted_x + dest[pair] * row_bytes, x + pair / slots() * row_bytes, row_bytes);
      }
    }
  }

  // Leaves the experts' numbers in `dest`.
  void select_experts(Int token, std::vector<float>& unused, std::vector<float>& group_scores) const {
    const float* row = scores + token * stride;
    for (Int i = 0; i < routed() && !fixed_ids; i++) unused[i] = std::fmax(row[i], -FLT_MAX);
    const float top = *std::max_element(unused.begin(), unused.end());
    float total = 0, *weights = topk_weights + token * slots();
    if (scoring == SOFTMAX && !renormalize)
      for (Int i = 0; i < routed(); i++) total += weight_of(unused[i], top);
    if (scoring != SOFTMAX && (correction_bias || groups > 1))
      for (Int i = 0; i < routed(); i++)
        unused[i] = weight_of(unused[i], top) + (correction_bias ? correction_bias[i] : 0);
    if (groups > 1) keep_best_groups(unused, group_scores);
    for (Int i = 0; i < top_k; i++) {
      const Int id = fixed_ids ? std::clamp<Int>(fixed_ids[token * top_k + i], 0, routed() - 1)
                               : take_best(unused);
      weights[i] = scoring == GIVEN ? row[i] : weight_of(std::fmax(row[id], -FLT_MAX), top);
      if (renormalize) total += weights[i];
      const Int own = id - experts_before;
      dest[token * slots() + i] = own >= 0 && own < held() ? own : ELSEWHERE;
    }
    if (renormalize) total += float(epsilon);
    else if (scoring != SOFTMAX) total = 1;
    for (Int i = 0; i < top_k; i++) weights[i] = weights[i] / total * float(scale);
    for (Int i = 0; i < shared_experts; i++) {
      dest[token * slots() + top_k + i] = held() + i;
      weights[top_k + i] = gates_shared ? sigmoid(row[routed()]) : 1;
    }
  }

  void keep_best_groups(std::vector<float>& choices, std::vector<float>& group_scores) const {
    const Int size = routed() / groups;
    for (Int group = 0; group < groups; group++) {
      const float* first = choices.data() + group * size;
      float best[2] = {};
      std::partial_sort_copy(first, first + size, best, best + 2, std::greater<>());
      group_scores[group] = best[0] + (scoring == SOFTMAX ? 0 : best[1]);
    }
    for (Int i = 0; i < top_groups; i++) take_best(group_scores);
    for (Int group = 0; group < groups; group++)
      if (group_scores[group] != -INFINITY) std::fill_n(&choices[group * size], size, -INFINITY);
  }

  static Int take_best(std::vector<float>& values) {
    const auto best = std::max_element(values.begin(), values.end());
    *best = -INFINITY;
    return best - values.begin();
  }

  // Before any normalization. `top` is the token's highest score.
  float weight_of(float score, float top) const {
    if (scoring == SOFTMAX) return std::exp(score - top);
    if (scoring == SIGMOID) return sigmoid(score);
    return std::sqrt(score > 20 ? score : std::log1p(std::exp(score)));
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
            if (dest[pair] == MoERoute::ELSEWHERE) continue;
            const T* y = static_cast<const T*>(sorted_y) + dest[pair] * width + i;
            sum = fma(load(y, width - i), splat(topk_weights[pair]), sum);
          }
          store(to, sum, width - i);
        }
      }
    });
  }
};
