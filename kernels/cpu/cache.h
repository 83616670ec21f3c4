// The KV cache's layout, and the kernel that rotates and writes to it.
#pragma once
#include "team.h"
#include "tiles.h"

constexpr int PAGE_TOKENS = 16;
static_assert(PAGE_TOKENS == PANEL && PAGE_TOKENS == CHUNK);

// [2, pages, kv_heads, width * PAGE_TOKENS], where the width is `dim` padded with zeros to whole
// panels. A head's page is laid out as `tiles.h` multiplies it: the keys as one panel whose columns
// are the tokens, and the values as panels whose inputs are the tokens.
struct Cache {
  Int type;
  void* data;
  Int pages, kv_heads, dim;

  Int width() const { return round_up(dim, PANEL); }
  Int keys_to_values() const { return pages * kv_heads * width() * PAGE_TOKENS; }

  template <class T> T* keys(Int page, Int head) const {
    return static_cast<T*>(data) + (page * kv_heads + head) * width() * PAGE_TOKENS;
  }
  template <class T> static Int in_panel(Int input, Int column) {
    return (input - input % DEPTH<T>) * PANEL + column * DEPTH<T> + input % DEPTH<T>;
  }
  template <class T> static Int key_at(Int token, Int i) { return in_panel<T>(i, token); }
  template <class T> static Int value_at(Int token, Int i) {
    return i / PANEL * PANEL * PAGE_TOKENS + in_panel<T>(token, i % PANEL);
  }
};

struct RotateAndCache {
  static constexpr Int TASK_TOKENS = 4;

  Cache cache;
  void* qkv;  // [tokens, query_heads + 2 * kv_heads, dim]; queries and keys change in place
  Int tokens, query_heads;
  const int64_t* slots;
  const float* cos_sin;               // [tokens, dim], or null
  const void *query_norm, *key_norm;  // [dim], or null
  double eps;

  Int count_tasks() const { return divide_up(tokens, TASK_TOKENS) * cache.kv_heads; }

  void work(Tasks& tasks) const {
    with_type(cache.type, [&](auto value) {
      static thread_local Scratch scratch;
      float* normed = scratch.hold<float>(cache.width());
      const Int slot_count = cache.pages * PAGE_TOKENS;
      for (Int task; tasks.next(task);) {
        Int runs = divide_up(tokens, TASK_TOKENS), start = task % runs * TASK_TOKENS;
        for (Int token = start; token < std::min(start + TASK_TOKENS, tokens); token++)
          if (!tasks.refuses(slots[token], slot_count, "a slot is outside the cache"))
            handle<decltype(value)>(token, task / runs, normed);
      }
    });
  }

  template <class T> void handle(Int token, Int head, float* normed) const {
    const Int dim = cache.dim, width = cache.width(), group = query_heads / cache.kv_heads;
    T* heads = static_cast<T*>(qkv) + token * (query_heads + 2 * cache.kv_heads) * dim;
    const float* angles = cos_sin ? cos_sin + token * dim : nullptr;
    for (Int query = head * group; query < (head + 1) * group; query++)
      rotate(heads + query * dim, static_cast<const T*>(query_norm), angles, normed);
    T *key = heads + (query_heads + head) * dim, *value = key + cache.kv_heads * dim;
    rotate(key, static_cast<const T*>(key_norm), angles, normed);

    T* keys = cache.keys<T>(slots[token] / PAGE_TOKENS, head);
    T* values = keys + cache.keys_to_values();
    const Int place = slots[token] % PAGE_TOKENS;
    for (Int i = 0; i < width; i++) {
      keys[Cache::key_at<T>(place, i)] = i < dim ? key[i] : T{};
      values[Cache::value_at<T>(place, i)] = i < dim ? value[i] : T{};
    }
  }

  template <class T> void rotate(T* x, const T* gains, const float* angles, float* normed) const {
    const Int dim = cache.dim, half = dim / 2;
    const float factor = gains ? inverse_rms(x, dim, eps) : 1;
    for (Int i = 0; i < dim; i += LANES) {
      Floats values = load(x + i, dim - i);
      if (gains) values = values * factor * load(gains + i, dim - i);
      if (angles) store(normed + i, values);
      else store(x + i, values, dim - i);
    }
    for (Int i = 0; angles && i < half; i += LANES) {
      Int count = half - i;
      Floats cos = load(angles + i, count), sin = load(angles + half + i, count);
      Floats low = load(normed + i, count), high = load(normed + half + i, count);
      store(x + i, low * cos - high * sin, count);
      store(x + half + i, high * cos + low * sin, count);
    }
  }
};
