// `outrider_kernels.linear_attention.reference`, a token at a time. A task is a head of a sequence.
#pragma once
#include "cache.h"
#include "elementwise.h"

struct DeltaRule {
  static constexpr Int TAPS = 4;

  Int type;
  const void* projected;
  Int key_heads, value_heads, key_dim, value_dim;
  const float *taps, *rates, *biases, *gains;
  double eps;
  float* cache;
  Int slots;
  void* out;
  const int32_t* page_table;
  Int table_width;
  const int64_t *computed_tokens, *table_rows, *query_starts;
  Int sequences;

  Int head_channels() const { return 2 * key_dim + value_dim; }
  Int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  Int state_floats() const { return key_dim * value_dim + (TAPS - 1) * head_channels(); }
  Int count_tasks() const { return sequences * value_heads; }

  void work(Tasks& tasks) const {
    with_type(type, [&](auto value) {
      for (Int task; tasks.next(task);)
        follow<decltype(value)>(task / value_heads, task % value_heads, tasks);
    });
  }

  template <class T> void follow(Int sequence, Int head, Tasks& tasks) const {
    static thread_local Scratch scratch;
    float* mixed = scratch.hold<float>(head_channels() + value_dim);
    const Int row = table_rows[sequence], start = query_starts[sequence];
    auto state_at = [&](Int position) {
      Int page = position / PAGE_TOKENS;
      if (tasks.refuses(page, table_width, "a sequence is longer than its page table")) page = 0;
      Int slot = page_table[row * table_width + page];
      if (tasks.refuses(slot, slots, "a slot is outside the cache")) slot = 0;
      return cache + (slot * value_heads + head) * state_floats();
    };
    for (Int token = start; token < query_starts[sequence + 1]; token++) {
      const Int position = computed_tokens[row] + token - start;
      float* state = state_at(position);
      if (position == 0) std::fill_n(state, state_floats(), 0.f);
      else if (float* last = state_at(position - 1); last != state)
        std::copy_n(last, state_floats(), state);
      advance<T>(token, head, state, mixed);
    }
  }

  template <class T> void advance(Int token, Int head, float* state, float* mixed) const {
    const Int values_at = 2 * key_heads * key_dim, value_count = value_heads * value_dim;
    const T* x = static_cast<const T*>(projected) +
                 token * (channels() + value_count + 2 * value_heads);
    const Int key_head = head / (value_heads / key_heads);
    float *query = mixed, *key = query + key_dim, *value = key + key_dim, *y = value + value_dim;
    float* earlier = state + key_dim * value_dim;
    convolve(x, key_head * key_dim, key_dim, earlier, query);
    convolve(x, (key_heads + key_head) * key_dim, key_dim, earlier + key_dim, key);
    convolve(x, values_at + head * value_dim, value_dim, earlier + 2 * key_dim, value);
    const float key_factor = inverse_rms(key, key_dim, 1e-6f / key_dim) / std::sqrt(key_dim);
    const float query_factor = inverse_rms(query, key_dim, 1e-6f / key_dim) / key_dim;

    const T *gates = x + channels() + head * value_dim, *own = x + channels() + value_count + head;
    const float strength = activated(load(own, 1), SIGMOID)[0];
    const float step = load(own + value_heads, 1)[0] + biases[head];
    const float kept = std::exp(-rates[head] * (step > 20 ? step : std::log1p(std::exp(step))));
    for (Int i = 0; i < value_dim; i += LANES) {
      const Int count = value_dim - i;
      Floats recalled = {}, read = {};
      for (Int k = 0; k < key_dim; k++)
        recalled = fma(load(state + k * value_dim + i, count), splat(key[k]), recalled);
      Floats change = load(value + i, count) - recalled * (kept * key_factor);
      change *= strength * key_factor;
      for (Int k = 0; k < key_dim; k++) {
        Floats line = fma(change, splat(key[k]), load(state + k * value_dim + i, count) * kept);
        store(state + k * value_dim + i, line, count);
        read = fma(line, splat(query[k]), read);
      }
      store(y + i, read * query_factor, count);
    }

    const float factor = inverse_rms(y, value_dim, eps);
    T* to = static_cast<T*>(out) + token * value_count + head * value_dim;
    for (Int i = 0; i < value_dim; i += LANES) {
      const Int count = value_dim - i;
      Floats normed = load(y + i, count) * factor * load(gains + i, count);
      store(to + i, normed * activated(load(gates + i, count), SILU), count);
    }
  }

  // Of `count` channels from `first` on. It moves their `earlier` inputs along.
  template <class T> void convolve(const T* x, Int first, Int count, float* earlier, float* y) const {
    for (Int i = 0; i < count; i += LANES) {
      Floats sum = {};
      for (Int tap = 0; tap < TAPS; tap++) {
        float* at = earlier + tap * head_channels() + i;
        Floats input = tap < TAPS - 1 ? load(at, count - i) : load(x + first + i, count - i);
        sum = fma(input, load(taps + tap * channels() + first + i, count - i), sum);
        if (tap > 0) store(at - head_channels(), input, count - i);
      }
      store(y + i, activated(sum, SILU), count - i);
    }
  }
};
