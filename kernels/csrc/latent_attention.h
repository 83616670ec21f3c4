// What multi-head latent attention does before and after `PagedAttention`.
#pragma once
#include "kv_cache.h"

// RoPE of the queries in place, then the write of the normed latent and the rotated shared key.
struct LatentRopeAndCache {
  Cache cache;
  void* queries;  // [tokens, heads, nope + rope], with tokens `query_stride` apart
  Int tokens, query_stride, heads, nope, rope;
  const void* latents;  // [tokens, cache.dim]
  Int latent_stride;
  const int64_t* slots;
  const float* cos_sin;  // [tokens, rope], or null
  const void* norm;
  double eps;

  Int count_tasks() const { return tokens; }

  void run(Tasks& tasks) const {
    dispatch_dtype(cache.type, [&](auto value) {
      using T = decltype(value);
      const Int rank = cache.dim - rope;
      for (Int token; tasks.next(token);) {
        const Int slot = slots[token];
        if (tasks.out_of_range(slot, cache.pages * PAGE_TOKENS, "a slot is outside the cache"))
          continue;
        const T* from = static_cast<const T*>(latents) + token * latent_stride;
        T* to = static_cast<T*>(cache.data) + slot * cache.dim;
        const float factor = inverse_rms(from, rank, eps);
        for (Int i = 0; i < rank; i += LANES) {
          Floats gains = load(static_cast<const T*>(norm) + i, rank - i);
          store(to + i, load(from + i, rank - i) * factor * gains, rank - i);
        }
        std::copy_n(from + rank, rope, to + rank);
        if (!cos_sin) continue;
        rotate(to + rank, cos_sin + token * rope);
        T* query = static_cast<T*>(queries) + token * query_stride + nope;
        for (Int head = 0; head < heads; head++)
          rotate(query + head * (nope + rope), cos_sin + token * rope);
      }
    });
  }

  template <class T> void rotate(T* x, const float* angles) const {
    for (Int i = 0, half = rope / 2; i < half; i += LANES) {
      const Int count = half - i;
      Floats cos = load(angles + i, count), sin = load(angles + half + i, count);
      Floats low = load(x + i, count), high = load(x + half + i, count);
      store(x + i, low * cos - high * sin, count);
      store(x + half + i, high * cos + low * sin, count);
    }
  }
};

// Multiplies each head by its half of `kv_b`. A task is a few tokens of one head.
struct LatentProjection {
  static constexpr Int TASK_TOKENS = 8, ROWS = 4;  // of `kv_b`, at a time

  Int type;
  const void* x;
  Int tokens, token_stride, head_stride;
  const void* kv_b;  // [heads, nope + value, rank]
  Int heads, nope, value, rank, rope;
  Int absorbs;  // from queries to [tokens, heads, rank + rope]; otherwise from latents to values
  void* out;

  Int runs() const { return divide_up(tokens, TASK_TOKENS); }
  Int count_tasks() const { return heads * runs(); }

  void run(Tasks& tasks) const {
    dispatch_dtype(type, [&](auto zero) {
      using T = decltype(zero);
      const Int width = absorbs ? rank + rope : value;
      for (Int task; tasks.next(task);) {
        const Int head = task / runs(), token = task % runs() * TASK_TOKENS;
        const Int count = std::min(TASK_TOKENS, tokens - token);
        const T* from = static_cast<const T*>(x) + token * token_stride + head * head_stride;
        const T* weights = static_cast<const T*>(kv_b) + head * (nope + value) * rank;
        T* to = static_cast<T*>(out) + (token * heads + head) * width;
        if (absorbs) absorb(from, count, weights, to);
        else project(from, count, weights + nope * rank, to);
      }
    });
  }

  template <class T> void absorb(const T* queries, Int count, const T* weights, T* to) const {
    static thread_local Scratch scratch;
    const Int width = round_up(rank, LANES);
    float* sums = scratch.reserve<float>(count * width);
    std::fill_n(sums, count * width, 0.f);
    for (Int row = 0; row < nope; row += ROWS) {
      const T* rows[ROWS];
      for (Int r = 0; r < ROWS; r++) rows[r] = weights + std::min(row + r, nope - 1) * rank;
      for (Int token = 0; token < count; token++) {
        const Floats inputs = load(queries + token * token_stride + row, nope - row);
        for (Int i = 0; i < rank; i += LANES) {
          Floats sum = load(sums + token * width + i);
#pragma GCC unroll 4
          for (Int r = 0; r < ROWS; r++)
            sum = fma(load(rows[r] + i, rank - i), splat(inputs[r]), sum);
          store(sums + token * width + i, sum);
        }
      }
    }
    for (Int token = 0; token < count; token++, to += heads * (rank + rope)) {
      for (Int i = 0; i < rank; i += LANES) store(to + i, load(sums + token * width + i), rank - i);
      std::copy_n(queries + token * token_stride + nope, rope, to + rank);
    }
  }

  template <class T> void project(const T* latents, Int count, const T* weights, T* to) const {
    for (Int row = 0; row < value; row += ROWS) {
      const T* rows[ROWS];
      for (Int r = 0; r < ROWS; r++) rows[r] = weights + std::min(row + r, value - 1) * rank;
      for (Int token = 0; token < count; token++) {
        Floats sums[ROWS] = {}, totals = {};
        for (Int i = 0; i < rank; i += LANES) {
          const Floats inputs = load(latents + token * token_stride + i, rank - i);
#pragma GCC unroll 4
          for (Int r = 0; r < ROWS; r++)
            sums[r] = fma(load(rows[r] + i, rank - i), inputs, sums[r]);
        }
#pragma GCC unroll 4
        for (Int r = 0; r < ROWS; r++) totals[r] = reduce_sum(sums[r]);
        store(to + token * heads * value + row, totals, std::min(ROWS, value - row));
      }
    }
  }
};
