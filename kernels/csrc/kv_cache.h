// The KV cache's layout, and the kernel that applies RoPE and writes to it.
#pragma once
#include "task_runner.h"
#include "microkernel.h"

constexpr int PAGE_TOKENS = 16;
static_assert(PAGE_TOKENS == PANEL && PAGE_TOKENS == CHUNK);

// [2, pages, kv_heads, width * PAGE_TOKENS], where the width is `dim` padded with zeros to whole
// panels. A head's page is laid out as `microkernel.h` multiplies it: the keys as one panel whose
// columns are the tokens, and the values as panels whose inputs are the tokens. An FP8 cache has
// the same order as one in the model's `type`.
//
// A LATENT cache is [pages, PAGE_TOKENS, dim] in the model's type. A slot is both key and value.
struct Cache {
  enum Stored : Int { AS_TYPE, E4M3, E5M2, LATENT };

  Int type;
  Stored stored;
  void* data;
  Int pages, kv_heads, dim;

  // Calls `body` with a value of the model's type, and one of the stored type.
  template <class Body> void dispatch_dtypes(Body body) const {
    dispatch_dtype(type, [&](auto value) {
      if (stored == AS_TYPE) body(value, value);
      if (stored == E4M3) body(value, e4m3{});
      if (stored == E5M2) body(value, e5m2{});
    });
  }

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

  // Lays out a LATENT page as keys, followed by values.
  template <class T> void unpack_latents(Int page, T* keys) const {
    const T* slots = static_cast<const T*>(data) + page * PAGE_TOKENS * dim;
    T* values = keys + width() * PAGE_TOKENS;
    const Int whole = dim - dim % PANEL;
    for (Int i = 0; i < whole; i += PANEL)
      unpack_panel(slots + i, dim, keys + i * PANEL, values + i * PANEL);
    if (whole == dim) return;
    T padded[PAGE_TOKENS * PANEL] = {};
    for (Int token = 0; token < PAGE_TOKENS; token++)
      std::copy_n(slots + token * dim + whole, dim - whole, padded + token * PANEL);
    unpack_panel(padded, PANEL, keys + whole * PANEL, values + whole * PANEL);
  }

  template <class T> static void unpack_panel(const T* from, Int stride, T* keys, T* values) {
    for (Int token = 0; token < PAGE_TOKENS; token++)
#pragma GCC unroll 16
      for (Int i = 0; i < PANEL; i += DEPTH<T>)
        std::memcpy(keys + key_at<T>(token, i), from + token * stride + i, DEPTH<T> * sizeof(T));
    for (Int token = 0; token < PAGE_TOKENS; token += DEPTH<T>, from += DEPTH<T> * stride) {
      if constexpr (DEPTH<T> == 1) {
        std::memcpy(values + token * PANEL, from, PANEL * sizeof(T));
      } else {
        for (Int i = 0; i < PANEL; i += LANES) {
          Words pairs = Words(load(from + i)) >> 16 | Words(load(from + stride + i));
          std::memcpy(values + value_at<T>(token, i), &pairs, sizeof pairs);
        }
      }
    }
  }
};

// Rounds to the nearest FP8 value, saturating at LARGEST.
template <int MANTISSA, int BIAS, int LARGEST> uint8_t to_fp8(float x) {
  const float size = std::fmin(std::fabs(x), LARGEST);
  const int exponent = std::max(int(read<uint32_t>(&size) >> 23) - 127, 1 - BIAS);
  const uint32_t inverse_unit = (127 + MANTISSA - exponent) << 23;
  const int units = _mm_cvtss_si32(_mm_set_ss(size * read<float>(&inverse_unit)));
  return std::signbit(x) << 7 | (((exponent + BIAS - 1) << MANTISSA) + units);
}

template <class Stored, class T> Stored as_stored(T value) {
  if constexpr (std::is_same_v<Stored, T>) return value;
  else if constexpr (std::is_same_v<Stored, e4m3>) return {to_fp8<3, 7, 448>(load(&value, 1)[0])};
  else return {to_fp8<2, 15, 57344>(load(&value, 1)[0])};
}

// QK norm and RoPE in place, then the write of keys and values to the cache.
struct RopeAndCache {
  static constexpr Int TASK_TOKENS = 4;

  Cache cache;
  // [tokens, heads, dim], with tokens `stride` apart. Queries and keys change in place. Without
  // value heads, the values are the keys as they came; without key heads too, nothing is written.
  void* qkv;
  Int tokens, heads, stride, query_heads;
  const int64_t* slots;               // or null, if nothing is written
  const float* cos_sin;               // [tokens, dim], or null
  const void *query_norm, *key_norm;  // [dim], or null
  double eps;
  Int norms_values;  // without a weight

  Int count_tasks() const { return divide_up(tokens, TASK_TOKENS) * cache.kv_heads; }

  void run(Tasks& tasks) const {
    cache.dispatch_dtypes([&](auto value, auto stored) {
      static thread_local Scratch scratch;
      float* normed = scratch.reserve<float>(2 * cache.width());
      const Int slot_count = cache.pages * PAGE_TOKENS;
      for (Int task; tasks.next(task);) {
        Int runs = divide_up(tokens, TASK_TOKENS), start = task % runs * TASK_TOKENS;
        for (Int token = start; token < std::min(start + TASK_TOKENS, tokens); token++)
          if (!slots ||
              !tasks.out_of_range(slots[token], slot_count, "a slot is outside the cache"))
            run_token<decltype(value), decltype(stored)>(token, task / runs, normed);
      }
    });
  }

  template <class T, class Stored> void run_token(Int token, Int head, float* normed) const {
    const Int dim = cache.dim, width = cache.width(), group = query_heads / cache.kv_heads;
    T* queries = static_cast<T*>(qkv) + token * stride;
    const float* angles = cos_sin ? cos_sin + token * dim : nullptr;
    for (Int query = head * group; query < (head + 1) * group; query++)
      rotate(queries + query * dim, static_cast<const T*>(query_norm), angles, normed);
    if (heads == query_heads) return;

    T *key = queries + (query_heads + head) * dim, *value = reinterpret_cast<T*>(normed + width);
    const T* raw_value = queries + (heads - cache.kv_heads + head) * dim;
    const float factor = norms_values ? inverse_rms(raw_value, dim, eps) : 1;
    for (Int i = 0; i < dim; i += LANES) store(value + i, load(raw_value + i, dim - i) * factor);
    rotate(key, static_cast<const T*>(key_norm), angles, normed);

    Stored* keys = cache.keys<Stored>(slots[token] / PAGE_TOKENS, head);
    Stored* values = keys + cache.keys_to_values();
    const Int offset = slots[token] % PAGE_TOKENS;
    for (Int i = 0; i < width; i++) {
      keys[Cache::key_at<T>(offset, i)] = i < dim ? as_stored<Stored>(key[i]) : Stored{};
      values[Cache::value_at<T>(offset, i)] = i < dim ? as_stored<Stored>(value[i]) : Stored{};
    }
  }

  template <class T>
  __attribute__((noinline)) void rotate(T* x, const T* norm_weight, const float* angles,
                                        float* normed) const {
    const Int dim = cache.dim, half = dim / 2;
    const float factor = norm_weight ? inverse_rms(x, dim, eps) : 1;
    for (Int i = 0; i < dim; i += LANES) {
      Floats values = load(x + i, dim - i);
      if (norm_weight) values = values * factor * load(norm_weight + i, dim - i);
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
