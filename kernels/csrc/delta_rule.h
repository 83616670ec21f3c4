// The gated delta rule of `linear_attention/reference.py`. A task is one head of one sequence.
#pragma once
#include "kv_cache.h"
#include "elementwise.h"

struct DeltaRule {
  static constexpr Int CONV_WIDTH = 4;

  Int type;
  const void *projected, *beta_dt;
  Int projected_stride, beta_dt_stride;
  Int key_heads, value_heads, key_dim, value_dim;
  const float *conv_weight, *decay_rates, *dt_bias, *norm_weight;
  double eps;
  Activation gate_activation;
  float* cache;
  Int slots, slot_stride, head_stride;
  void* out;
  const int32_t* page_table;
  Int table_width;
  const int64_t *computed_tokens, *table_rows, *query_starts;
  Int sequences;

  Int head_channels() const { return 2 * key_dim + value_dim; }
  Int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  Int state_floats() const { return key_dim * value_dim + (CONV_WIDTH - 1) * head_channels(); }
  Int count_tasks() const { return sequences * value_heads; }

  void run(Tasks& tasks) const {
    dispatch_dtype(type, [&](auto value) {
      for (Int task; tasks.next(task);)
        run_sequence<decltype(value)>(task / value_heads, task % value_heads, tasks);
    });
  }

  template <class T> void run_sequence(Int sequence, Int head, Tasks& tasks) const {
    static thread_local Scratch scratch;
    float* mixed = scratch.reserve<float>(head_channels() + value_dim);
    const Int row = table_rows[sequence], start = query_starts[sequence];
    auto state_at = [&](Int position) {
      Int page = position / PAGE_TOKENS;
      if (tasks.out_of_range(page, table_width, "a sequence is longer than its page table"))
        page = 0;
      Int slot = page_table[row * table_width + page];
      if (tasks.out_of_range(slot, slots, "a slot is outside the cache")) slot = 0;
      return cache + slot * slot_stride + head * head_stride;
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
    const T* x = static_cast<const T*>(projected) + token * projected_stride;
    const Int key_head = head / (value_heads / key_heads);
    float *query = mixed, *key = query + key_dim, *value = key + key_dim, *y = value + value_dim;
    float* conv_state = state + key_dim * value_dim;
    convolve(x, key_head * key_dim, key_dim, conv_state, query);
    convolve(x, (key_heads + key_head) * key_dim, key_dim, conv_state + key_dim, key);
    convolve(x, values_at + head * value_dim, value_dim, conv_state + 2 * key_dim, value);
    const float key_factor = inverse_rms(key, key_dim, 1e-6f / key_dim) / std::sqrt(key_dim);
    const float query_factor = inverse_rms(query, key_dim, 1e-6f / key_dim) / key_dim;

    const T *gates = x + channels() + head * value_dim;
    const T* scalars = static_cast<const T*>(beta_dt) + token * beta_dt_stride + head;
    const float beta = activate(load(scalars, 1), SIGMOID)[0];
    const float dt = load(scalars + value_heads, 1)[0] + dt_bias[head];
    const float decay = std::exp(-decay_rates[head] * (dt > 20 ? dt : std::log1p(std::exp(dt))));
    for (Int i = 0; i < value_dim; i += LANES) {
      const Int count = value_dim - i;
      Floats recalled = {}, read = {};
      for (Int k = 0; k < key_dim; k++)
        recalled = fma(load(state + k * value_dim + i, count), splat(key[k]), recalled);
      Floats delta = load(value + i, count) - recalled * (decay * key_factor);
      delta *= beta * key_factor;
      for (Int k = 0; k < key_dim; k++) {
        Floats updated = fma(delta, splat(key[k]), load(state + k * value_dim + i, count) * decay);
        store(state + k * value_dim + i, updated, count);
        read = fma(updated, splat(query[k]), read);
      }
      store(y + i, read * query_factor, count);
    }

    const float factor = inverse_rms(y, value_dim, eps);
    T* to = static_cast<T*>(out) + token * value_count + head * value_dim;
    for (Int i = 0; i < value_dim; i += LANES) {
      const Int count = value_dim - i;
      Floats normed = load(y + i, count) * factor * load(norm_weight + i, count);
      store(to + i, normed * activate(load(gates + i, count), gate_activation), count);
    }
  }

  // Causal convolution of `count` channels from `first` on. Shifts `conv_state` by one token.
  template <class T>
  void convolve(const T* x, Int first, Int count, float* conv_state, float* y) const {
    for (Int i = 0; i < count; i += LANES) {
      Floats sum = {};
      for (Int tap = 0; tap < CONV_WIDTH; tap++) {
        float* at = conv_state + tap * head_channels() + i;
        Floats input = tap < CONV_WIDTH - 1 ? load(at, count - i) : load(x + first + i, count - i);
        sum = fma(input, load(conv_weight + tap * channels() + first + i, count - i), sum);
        if (tap > 0) store(at - head_channels(), input, count - i);
      }
      store(y + i, activate(sum, SILU), count - i);
    }
  }
};
