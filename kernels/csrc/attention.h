// Attention, for decode and prefill alike, on the pages where they lie.
//
// A sequence's keys are cut into spans, which are dealt in turn to PARTS parts. Each part has a
// running softmax of its own, and the parts are merged in order. When there are few queries,
// threads take a part each, and the result is the same to the bit.
#pragma once
#include <cfloat>

#include "cache.h"

constexpr int SPAN_PAGES = 8, SPAN = SPAN_PAGES * PAGE_TOKENS, PARTS = 8;

// Two pages' keys as columns. It fetches their values meanwhile.
template <class T> struct KeyPages {
  static constexpr int STEP = PANEL * DEPTH<T>;
  const T* pages[2];
  Int keys_to_values;

  const T* panel(Int chunk, int index) const { return pages[index] + chunk * CHUNK * PANEL; }
  INLINE void fetch_ahead(Int chunk, int index, int step) const {
    __builtin_prefetch(panel(chunk, index) + step * STEP + keys_to_values, 0, INTO_L2);
  }
};

// Two panels of a span's values, a page to a chunk. It fetches the next span's keys meanwhile.
template <class T> struct ValuePages {
  static constexpr int STEP = PANEL * DEPTH<T>;
  const T *const *pages, *const *next_keys;
  Int offsets[2];

  const T* panel(Int chunk, int index) const { return pages[chunk] + offsets[index]; }
  INLINE void fetch_ahead(Int chunk, int index, int step) const {
    __builtin_prefetch(next_keys[chunk] + offsets[index] + step * STEP, 0, INTO_L2);
  }
};

// The running softmax of some rows, each a query head of a token: for each part and row, the
// weighted values, the highest score and the sum of the weights.
struct Softmaxes {
  float* data;
  Int rows, width;

  static Int row_floats(Int width) { return round_up(width, BLOCK) + PANEL; }
  Int stride() const { return row_floats(width); }
  float* values(Int part, Int row) const { return data + (part * rows + row) * stride(); }
  float& highest(Int part, Int row) const { return values(part, row)[stride() - 2]; }
  float& total(Int part, Int row) const { return values(part, row)[stride() - 1]; }

  void clear(Int part, Int row_count) const {
    std::fill_n(values(part, 0), row_count * stride(), 0.f);
    for (Int row = 0; row < row_count; row++) highest(part, row) = -FLT_MAX;
  }

  // Takes in a span's scores, of which those from `hidden` up to `visible` count. They become the
  // row's weights.
  INLINE void weigh(Int part, Int row, float* scores, Int count, Int hidden, Int visible,
                    float scale, float cap) const {
    Floats high = splat(highest(part, row));
    for (Int i = 0; i < count; i += LANES) {
      Floats scaled = load(scores + i) * scale;
      if (cap) scaled = cap - 2 * cap / (1 + exp(scaled * (2 / cap)));
      scaled = first(visible - i, scaled, -INFINITY);
      if (i < hidden) scaled = lane_numbers() < int32_t(hidden - i) ? splat(-INFINITY) : scaled;
      store(scores + i, scaled);
      high = larger(scaled, high);
    }
    const float top = largest_of(high);
    Floats sum = {}, kept = exp(splat(highest(part, row) - top));
    for (Int i = 0; i < count; i += LANES) {
      Floats weights = exp(load(scores + i) - top);
      store(scores + i, weights);
      sum += weights;
    }
    float* sums = values(part, row);
    for (Int i = 0; i < width; i += LANES) store(sums + i, load(sums + i) * kept);
    total(part, row) = total(part, row) * kept[0] + sum_of(sum);
    highest(part, row) = top;
  }

  template <class T> void merge(Int row, Int key_count, T* out, Int dim) const {
    const Int parts = std::min<Int>(divide_up(key_count, SPAN), PARTS);
    float tops[LANES] = {}, sum = 0;
    for (Int part = 0; part < parts; part++) tops[part] = highest(part, row);
    Floats shares = first(parts, load(tops), -INFINITY);
    shares = exp(shares - largest_of(shares));
    for (Int part = 0; part < parts; part++) sum += shares[part] * total(part, row);
    for (Int i = 0; i < dim; i += LANES) {
      Floats merged = {};
      for (Int part = 0; part < parts; part++)
        merged = fma(load(values(part, row) + i), splat(shares[part]), merged);
      store(out + i, merged / sum, dim - i);
    }
  }
};

// Consecutive queries of one sequence, for one KV head.
struct Queries {
  Int head, first_token, count;
  Int first_position;
  const int32_t* pages;
  const int64_t* last_seen;  // as in `Attend`

  Int keys_of(Int query) const {
    return 1 + (last_seen ? last_seen[first_token + query] : first_position + query);
  }
  Int key_count() const { return keys_of(count - 1); }
};

struct Attend {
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
  Int window;
  double softcap;  // or 0
  Int task_tokens;
  float* shared;  // a `Softmaxes` for each KV head, for `Merge`; null if a task does all parts

  Int runs() const { return divide_up(tokens, task_tokens); }
  // Head by head, so that rows with a common prefix find it in the cache.
  Int count_tasks() const { return cache.kv_heads * runs() * (shared ? PARTS : 1); }

  void work(Tasks& tasks) const {
    with_type(cache.type, [&](auto value) {
      using T = decltype(value);
      static thread_local Scratch scratch;
      const Int rows = task_tokens * group, width = cache.width();
      Softmaxes own{scratch.hold<float>(PARTS * rows * Softmaxes::row_floats(width)), rows, width};
      for (Int task; tasks.next(task);) {
        each_sequence(shared ? task / PARTS : task, tasks, [&](const Queries& asking) {
          if (shared) return attend<T>(asking, task % PARTS, 1, shared_by(asking), tasks);
          attend<T>(asking, 0, PARTS, own, tasks);
          merge<T>(asking, own);
        });
      }
    });
  }

  template <class Visit> void each_sequence(Int task, Tasks& tasks, Visit visit) const {
    Int token = task % runs() * task_tokens, end = std::min(token + task_tokens, tokens);
    const int64_t* ends = query_starts + 1;
    for (Int i = std::upper_bound(ends, ends + sequences, token) - ends; i < sequences; i++) {
      Int row = table_rows[i], position = computed_tokens[row] + token - query_starts[i];
      Int count = std::min(end, ends[i]) - token;
      Queries own{task / runs(), token, count, position, page_table + row * table_width, last_seen};
      if (count > 0 && !tasks.refuses((own.key_count() - 1) / PAGE_TOKENS, table_width,
                                      "a sequence is longer than its page table"))
        visit(own);
      if ((token += count) == end) break;
    }
  }

  Softmaxes shared_by(const Queries& asking) const {
    Int rows = tokens * group, first_row = asking.head * PARTS * rows + asking.first_token * group;
    return {shared + first_row * Softmaxes::row_floats(cache.width()), rows, cache.width()};
  }

  template <class T> void merge(const Queries& asking, Softmaxes softmaxes) const {
    for (Int row = 0; row < asking.count * group; row++) {
      Int token = asking.first_token + row / group;
      Int head = (token * cache.kv_heads + asking.head) * group + row % group;
      T* to = static_cast<T*>(out) + head * cache.dim;
      softmaxes.merge(row, asking.keys_of(row / group), to, cache.dim);
    }
  }

  template <class T>
  void attend(const Queries& asking, Int first_part, Int parts, Softmaxes sums,
              Tasks& tasks) const {
    const Int spans = divide_up(asking.key_count(), SPAN), dim = cache.dim;
    if (first_part >= spans) return;
    static thread_local Scratch for_queries, for_page;
    const Int rows = asking.count * group, width = cache.width();
    Strips<Operand<T>> strips(for_queries.hold<Operand<T>>(rows * width), rows, width, TILE_ROWS);
    for (Int row = 0; row < rows; row++) {
      const T* query = static_cast<const T*>(queries) + (asking.head * group + row % group) * dim +
                       (asking.first_token + row / group) * query_stride;
      strips.fill(row, [=](Int i) { return load(query + i, dim - i); });
    }

    const Int last_page = (asking.key_count() - 1) / PAGE_TOKENS;
    const Int first_page = std::max<Int>(asking.first_position - window + 1, 0) / PAGE_TOKENS;
    auto page_of = [&](Int span, Int i) -> Int {
      Int page = asking.pages[std::clamp(span * SPAN_PAGES + i, first_page, last_page)];
      return tasks.refuses(page, cache.pages, "a page is outside the cache") ? 0 : page;
    };
    for (Int part = first_part; part < std::min(first_part + parts, spans); part++) {
      sums.clear(part, rows);
      const Int skipped = round_up(std::max<Int>(first_page / SPAN_PAGES - part, 0), PARTS);
      for (Int span = part + skipped; span < spans; span += PARTS) {
        const T *keys[SPAN_PAGES], *values[SPAN_PAGES], *next_keys[SPAN_PAGES];
        const Int next_span = span + PARTS < spans ? span + PARTS : part + 1;
        for (Int i = 0; i < SPAN_PAGES; i++) {
          if (cache.stored == Cache::AS_TYPE) {
            keys[i] = cache.keys<T>(page_of(span, i), asking.head);
            next_keys[i] = cache.keys<T>(page_of(next_span, i), asking.head);
          } else {
            next_keys[i] = keys[i] = widened<T>(page_of(span, i), asking.head, i);
          }
          values[i] = keys[i] + keys_to_values();
        }
        if (span == spans - 1) {
          const T* last = values[last_page % SPAN_PAGES];
          Int written = asking.key_count() - last_page * PAGE_TOKENS;
          const T* copy = without_unwritten(last, written, for_page.hold<T>(width * PAGE_TOKENS));
          std::replace(values, values + SPAN_PAGES, last, copy);
        }
        add_span(strips, asking, span * SPAN, keys, values, next_keys, sums, part);
      }
    }
  }

  // Among the pages that are multiplied: the cache's own, or those that `widened` gives.
  Int keys_to_values() const {
    return cache.stored == Cache::AS_TYPE ? cache.keys_to_values() : cache.width() * PAGE_TOKENS;
  }

  // A copy of a page of FP8 keys, with its values behind it, for this place in a span.
  template <class T> const T* widened(Int page, Int head, Int place) const {
    static thread_local Scratch scratch;
    const Int count = cache.width() * PAGE_TOKENS;
    T* to = scratch.hold<T>(SPAN_PAGES * 2 * count) + place * 2 * count;
    auto copy = [&](const auto* from) {
      for (Int i = 0; i < count; i += LANES) {
        store(to + i, load(from + i));
        store(to + count + i, load(from + cache.keys_to_values() + i));
      }
    };
    if (cache.stored == Cache::E4M3) copy(cache.keys<e4m3>(page, head));
    else copy(cache.keys<e5m2>(page, head));
    return to;
  }

  // Such slots may hold NaN, which a weight of 0 would not cancel.
  template <class T> const T* without_unwritten(const T* page, Int written, T* copy) const {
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

  template <class T>
  void add_span(const Strips<Operand<T>>& strips, const Queries& asking, Int first_key,
                const T** keys, const T** values, const T** next_keys, Softmaxes sums,
                Int part) const {
    const Int width = cache.width();
    alignas(64) float scores[TILE_ROWS * SPAN];
    alignas(64) Operand<T> rounded[TILE_ROWS * SPAN];
    for (Int first_row = 0; first_row < strips.rows; first_row += strips.height) {
      const Int height = strips.rows_from(first_row);
      const Int last_query = (first_row + height - 1) / group;
      const Int seen = std::min<Int>(asking.keys_of(last_query) - first_key, SPAN);
      if (seen <= 0) continue;
      const Int pages = divide_up(seen, PAGE_TOKENS);
      for (Int i = 0; i < pages; i += 2) {
        KeyPages<T> columns{{keys[i], keys[i + 1]}, keys_to_values()};
        Sums to{scores + i * PAGE_TOKENS, SPAN, false};
        multiply<T>(strips.from(first_row), height, width / CHUNK, columns, to);
      }
      Strips<Operand<T>> weights(rounded, height, pages * PAGE_TOKENS, TILE_ROWS);
      for (Int i = 0, row = first_row; i < height; i++, row++) {
        float* its = scores + i * SPAN;
        const Int hidden = asking.first_position + row / group + 1 - window - first_key;
        const Int visible = asking.keys_of(row / group) - first_key;
        sums.weigh(part, row, its, weights.inputs, hidden, visible, scale, softcap);
        weights.fill(i, [=](Int key) { return load(its + key); });
      }
      for (Int i = 0; i < width; i += BLOCK) {
        Int second = std::min(i + PANEL, width - PANEL);  // an odd panel out is done twice
        ValuePages<T> columns{values, next_keys, {i * PAGE_TOKENS, second * PAGE_TOKENS}};
        Sums onto{sums.values(part, first_row) + i, sums.stride(), true};
        multiply<T>(rounded, height, pages, columns, onto);
      }
    }
  }
};

// Follows an `Attend` whose parts were shared out, with the same arguments.
struct Merge {
  Attend call;

  Int count_tasks() const { return call.cache.kv_heads * call.runs(); }

  void work(Tasks& tasks) const {
    with_type(call.cache.type, [&](auto value) {
      for (Int task; tasks.next(task);) {
        call.each_sequence(task, tasks, [&](const Queries& asking) {
          call.merge<decltype(value)>(asking, call.shared_by(asking));
        });
      }
    });
  }
};
