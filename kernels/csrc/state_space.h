// The convolution, selective scan and gated norm of `state_space/base.py`.
#pragma once
#include "elementwise.h"
#include "kv_cache.h"

// A batch's sequences, and the cache of their states.
struct StateSlots {
  float* cache;
  Int slots, slot_stride;
  const int32_t* page_table;
  Int table_width;
  const int64_t *computed_tokens, *table_rows, *query_starts;
  Int sequences;

  // Calls `body(token, position, state)` for each of the sequence's tokens. The `state` is at
  // `offset` in the token's slot. Before a slot's first token, `begin(state, from)` must fill it
  // from the slot before, or with zeros if that is null.
  template <class Begin, class Body>
  void for_each_token(Int sequence, Int offset, Tasks& tasks, Begin begin, Body body) const {
    const Int row = table_rows[sequence], end = query_starts[sequence + 1];
    auto state_at = [&](Int position) {
      Int page = position / PAGE_TOKENS;
      if (tasks.out_of_range(page, table_width, "a sequence is longer than its page table"))
        page = 0;
      Int slot = page_table[row * table_width + page];
      if (tasks.out_of_range(slot, slots, "a slot is outside the cache")) slot = 0;
      return cache + slot * slot_stride + offset;
    };
    for (Int token = query_starts[sequence], position = computed_tokens[row]; token < end;) {
      float *state = state_at(position), *from = position ? state_at(position - 1) : nullptr;
      if (from != state) begin(state, from);
      do body(token++, position++, state);
      while (token < end && position % PAGE_TOKENS);
    }
  }
};

INLINE void copy_or_clear(float* to, const float* from, Int count) {
  from ? std::copy_n(from, count, to) : std::fill_n(to, count, 0.f);
}

// A task is a block of one sequence's channels.
struct CausalConv {
  static constexpr Int TAPS = 4, BLOCK = 256;

  Int type;
  const void *x, *in_gates, *out_gates;
  Int stride, channels;
  const float *taps, *bias;
  void* out;
  StateSlots batch;

  Int blocks() const { return divide_up(channels, BLOCK); }
  Int count_tasks() const { return batch.sequences * blocks(); }

  void run(Tasks& tasks) const {
    dispatch_dtype(type, [&](auto value) {
      for (Int task; tasks.next(task);)
        run_block<decltype(value)>(task / blocks(), task % blocks() * BLOCK, tasks);
    });
  }

  template <class T> void run_block(Int sequence, Int start, Tasks& tasks) const {
    const Int end = std::min(start + BLOCK, channels);
    auto begin = [&](float* ring, const float* from) {
      for (Int at = start; at < TAPS * channels; at += channels)
        copy_or_clear(ring + at, from ? from + at : nullptr, end - start);
    };
    batch.for_each_token(sequence, 0, tasks, begin, [&](Int token, Int position, float* ring) {
      for (Int i = start; i < end; i += LANES) {
        const Int count = end - i;
        auto own = [&](const void* rows) {
          return load(static_cast<const T*>(rows) + token * stride + i, count);
        };
        auto row = [&](Int tap) { return ring + (position + 1 + tap) % TAPS * channels + i; };
        store(row(TAPS - 1), in_gates ? own(x) * own(in_gates) : own(x), count);
        Floats y = load(bias + i, count);
        for (Int tap = 0; tap < TAPS; tap++)
          y = fma(load(row(tap), count), load(taps + tap * channels + i, count), y);
        y = out_gates ? y * own(out_gates) : activate(y, SILU);
        store(static_cast<T*>(out) + token * channels + i, y, count);
      }
    });
  }
};

// A task is a block of one group's channels of one sequence. The block's states lie transposed,
// [state_size, its channels], so that no sum runs across a vector.
struct SelectiveScan {
  static constexpr int BLOCK = 32, VECTORS = BLOCK / LANES;

  struct Rows {
    const void* data;
    Int stride;

    template <class T> const T* at(Int token) const {
      return static_cast<const T*>(data) + token * stride;
    }
  };

  Int type;
  Rows x, dt, b, c, gates;
  const float *decay_rates, *dt_bias, *skip;
  double dt_min, dt_max;
  Int heads, head_dim, groups, state_size, first_state, has_rate_per_head;
  void* out;
  StateSlots batch;

  Int group_channels() const { return heads * head_dim / groups; }
  Int blocks() const { return divide_up(group_channels(), BLOCK); }
  Int count_tasks() const { return batch.sequences * groups * blocks(); }

  void run(Tasks& tasks) const {
    dispatch_dtype(type, [&](auto value) {
      for (Int task; tasks.next(task);)
        run_block<decltype(value)>(task / blocks() / groups, task / blocks() % groups,
                                   task % blocks() * BLOCK, tasks);
    });
  }

  template <class T> void run_block(Int sequence, Int group, Int start, Tasks& tasks) const {
    static thread_local Scratch scratch;
    const Int size = state_size, width = std::min<Int>(BLOCK, group_channels() - start);
    const Int channel = group * group_channels() + start, rows = has_rate_per_head ? 1 : size;
    float *rates = scratch.reserve<float>(rows * BLOCK + 2 * size), *b_c = rates + rows * BLOCK;
    Int own_heads[BLOCK];
    float biases[BLOCK], skips[BLOCK];
    for (Int i = 0; i < BLOCK; i++) {
      const Int head = own_heads[i] = (channel + std::min(i, width - 1)) / head_dim;
      biases[i] = dt_bias[head], skips[i] = skip[head];
      for (Int n = 0; n < rows; n++) rates[n * BLOCK + i] = -decay_rates[head * rows + n];
    }
    auto begin = [&](float* state, const float* from) { copy_or_clear(state, from, width * size); };
    auto advance = [&](Int token, Int, float* state) {
      for (Int n = 0; n < size; n += LANES) {
        store(b_c + n, load(b.at<T>(token) + group * size + n, size - n), size - n);
        store(b_c + size + n, load(c.at<T>(token) + group * size + n, size - n), size - n);
      }
      T dts[BLOCK];
      for (Int i = 0; i < BLOCK; i++) dts[i] = dt.at<T>(token)[own_heads[i]];
      Floats steps[VECTORS], inputs[VECTORS], y[VECTORS];
      for (int v = 0, i = 0; v < VECTORS; v++, i += LANES) {
        steps[v] = softplus(load(dts + i) + load(biases + i));
        steps[v] = vmin(splat(dt_max), vmax(splat(dt_min), steps[v]));
        const Floats own = load(x.at<T>(token) + channel + i, width - i);
        inputs[v] = own * steps[v], y[v] = own * load(skips + i);
      }
      if (has_rate_per_head && width == BLOCK)
        recur<true>(state, BLOCK, rates, b_c, steps, inputs, y);
      else
        recur<false>(state, width, rates, b_c, steps, inputs, y);
      for (int v = 0, i = 0; v < VECTORS; v++, i += LANES) {
        if (gates.data) y[v] *= activate(load(gates.at<T>(token) + channel + i, width - i), SILU);
        store(static_cast<T*>(out) + token * heads * head_dim + channel + i, y[v], width - i);
      }
    };
    batch.for_each_token(sequence, first_state + channel * size, tasks, begin, advance);
  }

  template <bool ONE_DECAY>
  INLINE void recur(float* state, Int width, const float* rates, const float* b_c,
                    const Floats* steps, const Floats* inputs, Floats* y) const {
    const Int size = state_size;
    Floats decays[VECTORS], sums[VECTORS] = {};
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; v++) decays[v] = exp(load(rates + v * LANES) * steps[v]);
    for (Int n = 0; n < size; n++, state += width) {
      const Floats b_n = splat(b_c[n]), c_n = splat(b_c[size + n]);
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; v++) {
        const Int i = v * LANES;
        if (!ONE_DECAY && !has_rate_per_head)
          decays[v] = exp(load(rates + n * BLOCK + i) * steps[v]);
        const Floats cells = fma(inputs[v], b_n, load(state + i, width - i) * decays[v]);
        store(state + i, cells, width - i);
        sums[v] = fma(cells, c_n, sums[v]);
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; v++) y[v] += sums[v];
  }

  // log(1 + s) is 2 * atanh(s / (2 + s)), whose series converges quickly for s up to 1.
  static INLINE Floats softplus(Floats x) {
    const Floats small = exp(vmin(x, -x)), z = small / (2 + small);
    Floats series = {};
    for (float odd : {15, 13, 11, 9, 7, 5, 3, 1}) series = fma(series, z * z, splat(2 / odd));
    return fma(series, z, vmax(Floats{}, x));
  }
};

// In place. A task is one token.
struct GatedRMSNorm {
  Int type;
  void* y;
  const void* gates;
  Int gates_stride, tokens, channels;
  const float* weight;
  Int group_size;
  double eps;

  Int count_tasks() const { return tokens; }

  void run(Tasks& tasks) const {
    static thread_local Scratch scratch;
    float* gated = scratch.reserve<float>(round_up(group_size, LANES));
    dispatch_dtype(type, [&](auto value) {
      using T = decltype(value);
      for (Int token; tasks.next(token);)
        for (Int start = 0; start < channels; start += group_size) {
          T* own = static_cast<T*>(y) + token * channels + start;
          const T* z = static_cast<const T*>(gates) + token * gates_stride + start;
          for (Int i = 0, left = group_size; left > 0; i += LANES, left -= LANES)
            store(gated + i, load(own + i, left) * activate(load(z + i, left), SILU));
          const float factor = inverse_rms(gated, group_size, eps);
          for (Int i = 0, left = group_size; left > 0; i += LANES, left -= LANES)
            store(own + i, load(gated + i) * factor * load(weight + start + i, left), left);
        }
    });
  }
};
