// The gated delta rule of `linear_attention/reference.py`. A task is one head of one sequence.
#pragma once
#include "kv_cache.h"
#include "elementwise.h"

struct DeltaRule {
  static constexpr Int CONV_WIDTH = 4;
  static constexpr int STRIP = 4;  // vectors of columns; each takes three registers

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

  // One token's inputs to the recurrence, and its output. The vectors are in scratch memory.
  struct Token {
    float *query, *key, *value, *y;
    float beta, decay;
  };

  template <class T> void run_sequence(Int sequence, Int head, Tasks& tasks) const {
    static thread_local Scratch scratch;
    const Int token_floats = round_up(head_channels() + value_dim, LANES);
    float* strip = scratch.reserve<float>(key_dim * STRIP * LANES + PAGE_TOKENS * token_floats);
    float* vectors = strip + key_dim * STRIP * LANES;
    const Int row = table_rows[sequence], end = query_starts[sequence + 1];
    auto state_at = [&](Int position) {
      Int page = position / PAGE_TOKENS;
      if (tasks.out_of_range(page, table_width, "a sequence is longer than its page table"))
        page = 0;
      Int slot = page_table[row * table_width + page];
      if (tasks.out_of_range(slot, slots, "a slot is outside the cache")) slot = 0;
      return cache + slot * slot_stride + head * head_stride;
    };
    // A page at a time, since the next may have another slot.
    for (Int start = query_starts[sequence], position = computed_tokens[row]; start < end;) {
      const Int count = std::min(end - start, PAGE_TOKENS - position % PAGE_TOKENS);
      float *to = state_at(position), *conv_state = to + key_dim * value_dim;
      const float* from = position ? state_at(position - 1) : to;
      if (position == 0) std::fill_n(to, state_floats(), 0.f);
      if (from != to) std::copy(from + key_dim * value_dim, from + state_floats(), conv_state);

      Token tokens[PAGE_TOKENS];
      for (Int t = 0; t < count; t++)
        tokens[t] = prepare<T>(start + t, head, conv_state, vectors + t * token_floats);
      recall(from, tokens[0].key, tokens[0].y);
      Int column = 0;
      for (; column + STRIP * LANES <= value_dim; column += STRIP * LANES)
        recur<STRIP>(tokens, count, column, from, to, strip);
      for (; column < value_dim; column += LANES) recur<1>(tokens, count, column, from, to, strip);
      for (Int t = 0; t < count; t++) gated_norm<T>(start + t, head, tokens[t].y);
      start += count, position += count;
    }
  }

  template <class T> Token prepare(Int token, Int head, float* conv_state, float* vectors) const {
    const T* x = static_cast<const T*>(projected) + token * projected_stride;
    const Int key_head = head / (value_heads / key_heads);
    float *query = vectors, *key = query + key_dim, *value = key + key_dim;
    convolve(x, key_head * key_dim, key_dim, conv_state, query);
    convolve(x, (key_heads + key_head) * key_dim, key_dim, conv_state + key_dim, key);
    convolve(x, 2 * key_heads * key_dim + head * value_dim, value_dim, conv_state + 2 * key_dim,
             value);
    normalize(query, 1.f / key_dim);
    normalize(key, 1 / std::sqrt(float(key_dim)));

    const T* scalars = static_cast<const T*>(beta_dt) + token * beta_dt_stride + head;
    const float beta = activate(load(scalars, 1), SIGMOID)[0];
    const float dt = load(scalars + value_heads, 1)[0] + dt_bias[head];
    const float decay = std::exp(-decay_rates[head] * (dt > 20 ? dt : std::log1p(std::exp(dt))));
    return {query, key, value, value + value_dim, beta, decay};
  }

  void normalize(float* x, float rms) const {
    const float factor = inverse_rms(x, key_dim, 1e-6f / key_dim) * rms;
    for (Int i = 0; i < key_dim; i += LANES)
      store(x + i, load(x + i, key_dim - i) * factor, key_dim - i);
  }

  // key @ matrix. This first pass comes from main memory, so it reads in order.
  void recall(const float* matrix, const float* key, float* recalled) const {
    const Int rows = key_dim, columns = value_dim;
    std::fill_n(recalled, columns, 0.f);
    for (Int k = 0; k < rows; k++, matrix += columns) {
      const Floats key_k = splat(key[k]);
      for (Int i = 0; i < columns; i += LANES) {
        const Int count = columns - i;
        store(recalled + i, fma(load(matrix + i, count), key_k, load(recalled + i, count)), count);
      }
    }
  }

  // Takes `WIDTH` vectors of the matrix's columns through all the tokens. One pass over them
  // updates them, reads a token's output, and recalls the next token's key. Between passes they
  // lie packed in `strip`, which fits the L1 cache. The first token's `y` has its `recall`.
  template <int WIDTH>
  void recur(const Token* tokens, Int count, Int column, const float* from, float* to,
             float* strip) const {
    const Int rows = key_dim, stride = value_dim, lanes = WIDTH > 1 ? LANES : stride - column;
    Floats recalled[WIDTH];
#pragma GCC unroll 8
    for (int i = 0; i < WIDTH; i++) recalled[i] = load(tokens[0].y + column + i * LANES, lanes);
    for (Int t = 0; t < count; t++) {
      const auto [query, key, value, y, beta, decay] = tokens[t];
      const bool is_last = t + 1 == count;
      const float* next_key = is_last ? key : tokens[t + 1].key;
      const float* source = t ? strip : from + column;
      const Int source_stride = t ? WIDTH * LANES : stride;
      float* target = is_last ? to + column : strip;
      const Int target_stride = is_last ? stride : WIDTH * LANES;
      Floats delta[WIDTH], output[WIDTH];
#pragma GCC unroll 8
      for (int i = 0; i < WIDTH; i++) {
        delta[i] = (load(value + column + i * LANES, lanes) - recalled[i] * decay) * beta;
        recalled[i] = output[i] = Floats{};
      }
      for (Int k = 0; k < rows; k++) {
        const Floats key_k = splat(key[k]), query_k = splat(query[k]), next_k = splat(next_key[k]);
#pragma GCC unroll 8
        for (int i = 0; i < WIDTH; i++) {
          Floats cells = load(source + k * source_stride + i * LANES, lanes);
          cells = fma(delta[i], key_k, cells * decay);
          store(target + k * target_stride + i * LANES, cells, lanes);
          output[i] = fma(cells, query_k, output[i]);
          recalled[i] = fma(cells, next_k, recalled[i]);
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < WIDTH; i++) store(y + column + i * LANES, output[i], lanes);
    }
  }

  template <class T> void gated_norm(Int token, Int head, const float* y) const {
    const T* gates = static_cast<const T*>(projected) + token * projected_stride + channels() +
                     head * value_dim;
    T* to = static_cast<T*>(out) + (token * value_heads + head) * value_dim;
    const float factor = inverse_rms(y, value_dim, eps);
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
