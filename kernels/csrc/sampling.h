// Gumbel-max sampling and the top-p cutoff, as in `sampling/reference.py`. A task is one row.
#pragma once
#include "task_runner.h"

template <class Word> INLINE Word mix(Word x) {
  x = (x ^ x >> 16) * 0x21F0AAAD;
  x = (x ^ x >> 15) * 0x735A2D97;
  return x ^ x >> 15;
}

inline float gumbel(float uniform) {
  return -std::log(-std::log1p(-std::min(uniform, 1 - 0x1p-24f)));
}

struct Sample {
  const float* logits;  // [rows, vocabulary]
  Int rows, vocab_size;
  const float* temperatures;
  const int64_t *keys, *positions;
  int64_t* tokens;
  float* logprobs;

  Int count_tasks() const { return rows; }

  void run(Tasks& tasks) const {
    for (Int row; tasks.next(row);) sample_row(row);
  }

  void sample_row(Int row) const {
    const float* values = logits + row * vocab_size;
    const bool noisy = temperatures[row] > 0;
    const float temperature = noisy ? temperatures[row] : 1;
    auto logits_at = [&](Int i) {
      return first(vocab_size - i, load(values + i, vocab_size - i), -INFINITY);
    };
    Floats high = splat(-INFINITY), sum = {};
    for (Int i = 0; i < vocab_size; i += LANES) high = vmax(logits_at(i), high);
    const float highest = reduce_max(high), top = highest / temperature;

    const uint32_t low_key = mix(uint32_t(keys[row]) ^ mix(uint32_t(positions[row])));
    const uint32_t high_key = mix(uint32_t(keys[row] >> 32) ^ low_key);
    Int token = -1;
    float best = -INFINITY, bound = INFINITY;
    for (Int i = 0; i < vocab_size; i += LANES) {
      Floats scores = noisy ? logits_at(i) / temperature : logits_at(i);
      Floats weights = exp(scores - top);
      sum += weights;
      if (!noisy) {
        if (token >= 0) continue;
        unsigned are_highest = lanes_above(scores == top ? splat(1) : Floats{}, Floats{});
        if (are_highest) token = i + __builtin_ctz(are_highest);
        continue;
      }
      // The noise is under -log(uniform), so only a few tokens can win and need theirs computed.
      Words bits = mix(mix((Words(lane_ids()) + uint32_t(i)) ^ low_key) ^ high_key);
      Floats uniforms = (__builtin_convertvector(bits, Floats) + 0.5f) * 0x1p-32f;
      for (unsigned lanes = lanes_above(weights * bound, uniforms); lanes; lanes &= lanes - 1) {
        int lane = __builtin_ctz(lanes);
        float noised = scores[lane] - top + gumbel(uniforms[lane]);
        if (noised > best) token = i + lane, best = noised, bound = 1.01f * std::exp(-best);
      }
    }
    tokens[row] = token = std::clamp<Int>(token, 0, vocab_size - 1);  // a row of NaN has no winner
    logprobs[row] = values[token] / temperature - top - std::log(reduce_sum(sum));
  }
};

// Finds the cutoff bit by bit, as the highest score at which the weights reach the limit.
struct Cutoff {
  const float *scores, *weights;  // [rows, vocabulary]
  Int rows, vocab_size;
  const float* limits;
  float* out;

  Int count_tasks() const { return rows; }

  void run(Tasks& tasks) const {
    for (Int row; tasks.next(row);) {
      uint32_t found = LOWEST;
      for (uint32_t bit = 1u << 31, prefix = 0; bit; bit >>= 1) {
        uint32_t trial = prefix | bit;
        if (trial <= LOWEST || reaches(row, score_of(trial)))
          found = std::max(found, prefix = trial);
      }
      out[row] = score_of(found);
    }
  }

  // Ranks are ordered as the floats that they stand for.
  static constexpr uint32_t LOWEST = 0x007FFFFF;  // minus infinity
  static float score_of(uint32_t rank) {
    uint32_t bits = rank >> 31 ? rank ^ 1u << 31 : ~rank;
    return read<float>(&bits);
  }

  bool reaches(Int row, float threshold) const {
    constexpr int WAYS = 4;
    Floats sums[WAYS] = {};
    const Int end = (row + 1) * vocab_size;
    for (Int start = row * vocab_size; start < end; start += WAYS * LANES) {
#pragma GCC unroll 4
      for (Int way = 0; way < WAYS; way++) {
        Int i = start + way * LANES;
        sums[way] += load(scores + i, end - i) >= threshold ? load(weights + i, end - i) : Floats{};
      }
    }
    float sum = reduce_sum(sums[0] + sums[1] + (sums[2] + sums[3]));
    return sum > 0 && sum >= limits[row];
  }
};
