// Paged attention for prefill and decode.
//
// A sequence's keys are cut into spans, which are assigned round-robin to KV_SPLITS splits. Each
// split has its own online softmax, and the splits are merged in order. With few queries, each
// split is a task of its own, and the result is bit-identical.
#pragma once
#include <cfloat>

#include "activations.h"
#include "kv_cache.h"
#include "relative_bias.h"

constexpr int SPAN_PAGES = 8, SPAN = SPAN_PAGES * PAGE_TOKENS, KV_SPLITS = 8;

// Two pages' keys as the microkernel's columns. Prefetches their values.
template <class T> struct KeyPages {
  static constexpr int STEP = PANEL * DEPTH<T>;
  const T* pages[2];
  Int keys_to_values;

  const T* panel(Int chunk, int index) const { return pages[index] + chunk * CHUNK * PANEL; }
  INLINE void prefetch(Int chunk, int index, int step) const {
    __builtin_prefetch(panel(chunk, index) + step * STEP + keys_to_values, 0, INTO_L2);
  }
};

// Two panels of a span's values, one page per chunk. Prefetches the next span's keys.
template <class T> struct ValuePages {
  static constexpr int STEP = PANEL * DEPTH<T>;
  const T *const *pages, *const *next_keys;
  Int offsets[2];

  const T* panel(Int chunk, int index) const { return pages[chunk] + offsets[index]; }
  INLINE void prefetch(Int chunk, int index, int step) const {
    __builtin_prefetch(next_keys[chunk] + offsets[index] + step * STEP, 0, INTO_L2);
  }
};

// Online softmax state. For each split and row (a query head of a token): the weighted values, the
// highest score and the sum of the weights.
struct OnlineSoftmax {
  float* data;
  Int rows, width;

  static Int row_floats(Int width) { return round_up(width, BLOCK) + PANEL; }
  Int stride() const { return row_floats(width); }
  float* values(Int split, Int row) const { return data + (split * rows + row) * stride(); }
  float& row_max(Int split, Int row) const { return values(split, row)[stride() - 2]; }
  float& row_sum(Int split, Int row) const { return values(split, row)[stride() - 1]; }

  void clear(Int split, Int row_count) const {
    std::fill_n(values(split, 0), row_count * stride(), 0.f);
    for (Int row = 0; row < row_count; row++) row_max(split, row) = -FLT_MAX;
  }

  // Adds a span's scores, masked outside [masked, visible). Overwrites them with their
  // softmax weights.
  INLINE void update(Int split, Int row, float* scores, Int count, Int masked, Int visible,
                    float scale, float cap) const {
    Floats high = splat(row_max(split, row));
    for (Int i = 0; i < count; i += LANES) {
      Floats scaled = load(scores + i) * scale;
      if (cap) scaled = soft_capped(scaled, cap);
      scaled = first(visible - i, scaled, -INFINITY);
      if (i < masked) scaled = lane_ids() < int32_t(masked - i) ? splat(-INFINITY) : scaled;
      store(scores + i, scaled);
      high = vmax(scaled, high);
    }
    const float top = reduce_max(high);
    Floats sum = {}, rescale = exp(splat(row_max(split, row) - top));
    for (Int i = 0; i < count; i += LANES) {
      Floats weights = exp(load(scores + i) - top);
      store(scores + i, weights);
      sum += weights;
    }
    float* sums = values(split, row);
    for (Int i = 0; i < width; i += LANES) store(sums + i, load(sums + i) * rescale);
    row_sum(split, row) = row_sum(split, row) * rescale[0] + reduce_sum(sum);
    row_max(split, row) = top;
  }

  // `sink` is one more score, whose value is zero.
  template <class T> void merge(Int row, Int key_count, float sink, T* out, Int dim) const {
    const Int splits = std::min<Int>(divide_up(key_count, SPAN), KV_SPLITS);
    float maxima[LANES] = {};
    for (Int split = 0; split < splits; split++) maxima[split] = row_max(split, row);
    Floats split_weights = first(splits, load(maxima), -INFINITY);
    const float top = std::max(reduce_max(split_weights), sink);
    split_weights = exp(split_weights - top);
    float sum = exp(splat(sink - top))[0];
    for (Int split = 0; split < splits; split++) sum += split_weights[split] * row_sum(split, row);
    for (Int i = 0; i < dim; i += LANES) {
      Floats merged = {};
      for (Int split = 0; split < splits; split++)
        merged = fma(load(values(split, row) + i), splat(split_weights[split]), merged);
      store(out + i, merged / sum, dim - i);
    }
  }
};

// Consecutive queries of one sequence, for one KV head.
struct QueryTile {
  Int head, first_token, count;
  Int first_position;
  const int32_t* pages;
  const int64_t* last_seen;  // as in `PagedAttention`

  Int keys_of(Int query) const {
    return 1 + (last_seen ? last_seen[first_token + query] : first_position + query);
  }
  Int key_count() const { return keys_of(count - 1); }
};

// A task is `task_tokens` tokens of one KV head, or one KV split of those.
struct PagedAttention {
  Cache cache;
  const void* queries;  // [tokens, kv_heads * group, dim], with tokens `query_stride` apart
  Int tokens, query_stride, group;
  void* out;
  const int32_t* page_table;
  Int table_width;
  const int64_t *computed_tokens, *table_rows, *query_starts;
  Int sequences;
  const int64_t* last_seen;  // each token's last key; null if that is its own
  double scale;
  Int window, chunked;  // as in `AttentionSpec`
  double softcap;       // or 0
  const float* sinks;   // [kv_heads * group], or null
  RelativeBias bias;
  Int task_tokens;
  float* partials;  // an `OnlineSoftmax` per KV head; null if a task does all splits

  Int first_visible(Int position) const {
    return chunked ? position - position % window : std::max<Int>(position - window + 1, 0);
  }
  Int runs() const { return divide_up(tokens, task_tokens); }
  // Head by head, so that rows with a common prefix find it in the cache.
  Int count_tasks() const { return cache.kv_heads * runs() * (partials ? KV_SPLITS : 1); }

  void run(Tasks& tasks) const {
    dispatch_dtype(cache.type, [&](auto value) {
      using T = decltype(value);
      static thread_local Scratch scratch;
      const Int rows = task_tokens * group, width = cache.width();
      const Int floats = KV_SPLITS * rows * OnlineSoftmax::row_floats(width);
      OnlineSoftmax local{scratch.reserve<float>(floats), rows, width};
      for (Int task; tasks.next(task);) {
        for_each_sequence(partials ? task / KV_SPLITS : task, tasks, [&](const QueryTile& tile) {
          if (partials) return attend<T>(tile, task % KV_SPLITS, 1, split_state(tile), tasks);
          attend<T>(tile, 0, KV_SPLITS, local, tasks);
          merge<T>(tile, local);
        });
      }
    });
  }

  template <class Visit> void for_each_sequence(Int task, Tasks& tasks, Visit visit) const {
    Int token = task % runs() * task_tokens, end = std::min(token + task_tokens, tokens);
    const int64_t* ends = query_starts + 1;
    for (Int i = std::upper_bound(ends, ends + sequences, token) - ends; i < sequences; i++) {
      Int row = table_rows[i], position = computed_tokens[row] + token - query_starts[i];
      Int count = std::min(end, ends[i]) - token;
      QueryTile tile{task / runs(), token, count, position, page_table + row * table_width,
                     last_seen};
      if (count > 0 && !tasks.out_of_range((tile.key_count() - 1) / PAGE_TOKENS, table_width,
                                           "a sequence is longer than its page table"))
        visit(tile);
      if ((token += count) == end) break;
    }
  }

  OnlineSoftmax split_state(const QueryTile& tile) const {
    Int rows = tokens * group, first_row = tile.head * KV_SPLITS * rows + tile.first_token * group;
    return {partials + first_row * OnlineSoftmax::row_floats(cache.width()), rows, cache.width()};
  }

  template <class T> void merge(const QueryTile& tile, OnlineSoftmax softmax) const {
    for (Int row = 0; row < tile.count * group; row++) {
      Int token = tile.first_token + row / group;
      Int head = (token * cache.kv_heads + tile.head) * group + row % group;
      T* to = static_cast<T*>(out) + head * cache.dim;
      const float sink = sinks ? sinks[tile.head * group + row % group] : -INFINITY;
      softmax.merge(row, tile.keys_of(row / group), sink, to, cache.dim);
    }
  }

  template <class T>
  void attend(const QueryTile& tile, Int first_split, Int splits, OnlineSoftmax sums,
              Tasks& tasks) const {
    const Int spans = divide_up(tile.key_count(), SPAN), dim = cache.dim;
    if (first_split >= spans) return;
    static thread_local Scratch q_scratch, v_scratch;
    const Int rows = tile.count * group, width = cache.width();
    PackedRows<Operand<T>> packed(q_scratch.reserve<Operand<T>>(rows * width), rows, width,
                                  TILE_ROWS);
    for (Int row = 0; row < rows; row++) {
      const T* query = static_cast<const T*>(queries) + (tile.head * group + row % group) * dim +
                       (tile.first_token + row / group) * query_stride;
      packed.fill(row, [=](Int i) { return load(query + i, dim - i); });
    }

    const Int last_page = (tile.key_count() - 1) / PAGE_TOKENS;
    const Int first_page = first_visible(tile.first_position) / PAGE_TOKENS;
    auto page_of = [&](Int span, Int i) -> Int {
      Int page = tile.pages[std::clamp(span * SPAN_PAGES + i, first_page, last_page)];
      return tasks.out_of_range(page, cache.pages, "a page is outside the cache") ? 0 : page;
    };
    for (Int split = first_split; split < std::min(first_split + splits, spans); split++) {
      sums.clear(split, rows);
      const Int skipped = round_up(std::max<Int>(first_page / SPAN_PAGES - split, 0), KV_SPLITS);
      for (Int span = split + skipped; span < spans; span += KV_SPLITS) {
        const T *keys[SPAN_PAGES], *values[SPAN_PAGES], *next_keys[SPAN_PAGES];
        const Int next_span = span + KV_SPLITS < spans ? span + KV_SPLITS : split + 1;
        for (Int i = 0; i < SPAN_PAGES; i++) {
          if (cache.stored == Cache::AS_TYPE) {
            keys[i] = cache.keys<T>(page_of(span, i), tile.head);
            next_keys[i] = cache.keys<T>(page_of(next_span, i), tile.head);
          } else if (i && span * SPAN_PAGES + i > last_page) {
            next_keys[i] = keys[i] = keys[i - 1];
          } else {
            next_keys[i] = keys[i] = unpack_page<T>(page_of(span, i), tile.head, i);
          }
          values[i] = keys[i] + keys_to_values();
        }
        if (span == spans - 1) {
          const T* last = values[last_page % SPAN_PAGES];
          Int written = tile.key_count() - last_page * PAGE_TOKENS;
          const T* copy = zero_unwritten(last, written, v_scratch.reserve<T>(width * PAGE_TOKENS));
          std::replace(values, values + SPAN_PAGES, last, copy);
        }
        add_span(packed, tile, span * SPAN, keys, values, next_keys, sums, split);
      }
    }
  }

  // The offset from a page's keys to its values, in the cache or in an unpacked copy.
  Int keys_to_values() const {
    return cache.stored == Cache::AS_TYPE ? cache.keys_to_values() : cache.width() * PAGE_TOKENS;
  }

  // Converts an FP8 or a latent page to keys, followed by values, in scratch slot `index` of a span.
  template <class T> const T* unpack_page(Int page, Int head, Int index) const {
    static thread_local Scratch scratch;
    const Int count = cache.width() * PAGE_TOKENS;
    T* to = scratch.reserve<T>(SPAN_PAGES * 2 * count) + index * 2 * count;
    auto copy = [&](const auto* from) {
      for (Int i = 0; i < count; i += LANES) {
        store(to + i, load(from + i));
        store(to + count + i, load(from + cache.keys_to_values() + i));
      }
    };
    if (cache.stored == Cache::LATENT) cache.unpack_latents(page, to);
    else if (cache.stored == Cache::E4M3) copy(cache.keys<e4m3>(page, head));
    else copy(cache.keys<e5m2>(page, head));
    return to;
  }

  // Unwritten slots may hold NaN, which a weight of 0 would not cancel.
  template <class T> const T* zero_unwritten(const T* page, Int written, T* copy) const {
    const Int width = cache.width();
    for (Int panel = 0; panel < width * PAGE_TOKENS; panel += PANEL * PAGE_TOKENS) {
      Int kept = round_up(written, DEPTH<T>) * PANEL;
      std::copy_n(page + panel, kept, copy + panel);
      std::fill_n(copy + panel + kept, PANEL * PAGE_TOKENS - kept, T{});
      for (Int i = 0; written % DEPTH<T> && i < PANEL; i++)
        copy[panel + Cache::value_at<T>(written, i)] = T{};
    }
    return copy;
  }

  // To scores that are not scaled yet.
  void add_bias(float* scores, const QueryTile& tile, Int row, Int first_key, Int count) const {
    const Int head = tile.head * group + row % group, position = tile.first_position + row / group;
    const float unscale = 1 / scale;
    for (Int i = 0; i < count; i++) scores[i] += bias.at(head, first_key + i - position) * unscale;
  }

  template <class T>
  void add_span(const PackedRows<Operand<T>>& packed, const QueryTile& tile, Int first_key,
                const T** keys, const T** values, const T** next_keys, OnlineSoftmax sums,
                Int split) const {
    const Int width = cache.width();
    alignas(64) float scores[TILE_ROWS * SPAN];
    alignas(64) Operand<T> rounded[TILE_ROWS * SPAN];
    for (Int first_row = 0; first_row < packed.rows; first_row += packed.height) {
      const Int height = packed.rows_from(first_row);
      const Int last_query = (first_row + height - 1) / group;
      const Int seen = std::min<Int>(tile.keys_of(last_query) - first_key, SPAN);
      if (seen <= 0) continue;
      const Int pages = divide_up(seen, PAGE_TOKENS);
      for (Int i = 0; i < pages; i += 2) {
        KeyPages<T> columns{{keys[i], keys[i + 1]}, keys_to_values()};
        Sums to{scores + i * PAGE_TOKENS, SPAN, false};
        multiply<T>(packed.from(first_row), height, width / CHUNK, columns, to);
      }
      PackedRows<Operand<T>> weights(rounded, height, pages * PAGE_TOKENS, TILE_ROWS);
      for (Int i = 0, row = first_row; i < height; i++, row++) {
        float* row_scores = scores + i * SPAN;
        const Int masked = first_visible(tile.first_position + row / group) - first_key;
        const Int visible = tile.keys_of(row / group) - first_key;
        if (bias.table) add_bias(row_scores, tile, row, first_key, std::min(visible, seen));
        sums.update(split, row, row_scores, weights.inputs, masked, visible, scale, softcap);
        weights.fill(i, [=](Int key) { return load(row_scores + key); });
      }
      for (Int i = 0; i < width; i += BLOCK) {
        Int second = std::min(i + PANEL, width - PANEL);  // an odd panel out is done twice
        ValuePages<T> columns{values, next_keys, {i * PAGE_TOKENS, second * PAGE_TOKENS}};
        Sums accumulator{sums.values(split, first_row) + i, sums.stride(), true};
        multiply<T>(rounded, height, pages, columns, accumulator);
      }
    }
  }
};

// Merges the KV splits of a `PagedAttention` with a `partials`. It takes the same arguments.
struct MergeSplits {
  PagedAttention call;

  Int count_tasks() const { return call.cache.kv_heads * call.runs(); }

  void run(Tasks& tasks) const {
    dispatch_dtype(call.cache.type, [&](auto value) {
      for (Int task; tasks.next(task);) {
        call.for_each_sequence(task, tasks, [&](const QueryTile& tile) {
          call.merge<decltype(value)>(tile, call.split_state(tile));
        });
      }
    });
  }
};
