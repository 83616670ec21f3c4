// Bidirectional attention over packed sequences, without a cache. It computes in float32.
//
// Scores and results are transposed: the microkernel's columns are BLOCK queries. So the softmax
// needs no reduction across lanes, and its weights are the second product's columns as they lie.
// Blocks of queries and spans of keys count from their sequence's start, so no bit of a result
// depends on the other sequences.
#pragma once
#include <cfloat>

#include "microkernel.h"
#include "relative_bias.h"
#include "task_runner.h"

// [inputs, BLOCK] as the microkernel's columns.
struct QueryColumns {
  static constexpr int STEP = BLOCK;
  const float* data;

  const float* panel(Int chunk, int index) const {
    return data + chunk * CHUNK * BLOCK + index * PANEL;
  }
  INLINE void prefetch(Int, int, int) const {}
};

// One head of [tokens, heads, dim].
template <class T> struct HeadRows {
  T* data;
  Int stride, count, dim;

  T* row(Int index) const { return data + index * stride; }

  // Calls `put(channel, values)` with each channel of LANES rows. Those past the last are zero.
  template <class Put> INLINE void read_transposed(Int first_row, Put put) const {
    for (Int i = 0; i < dim; i += LANES) {
      Floats tile[LANES];
#pragma GCC unroll 16
      for (Int r = 0; r < LANES; r++)
        tile[r] = r < count - first_row ? load(row(first_row + r) + i, dim - i) : Floats{};
      transpose(tile);
      for (Int r = 0; r < std::min<Int>(LANES, dim - i); r++) put(i + r, tile[r]);
    }
  }

  // The reverse, from `get(channel)`.
  template <class Get> INLINE void write_transposed(Int first_row, Get get) const {
    for (Int i = 0; i < dim; i += LANES) {
      Floats tile[LANES];
      for (Int r = 0; r < LANES; r++) tile[r] = get(i + r);
      transpose(tile);
      for (Int r = 0; r < std::min<Int>(LANES, count - first_row); r++)
        store(row(first_row + r) + i, tile[r], dim - i);
    }
  }
};

// A sequence's keys and transposed values for one head, span by span, as the microkernel's rows.
struct PackedKV {
  static constexpr Int SPAN = 96;  // whole strips and whole chunks, whose scores fit in L1
  float* data;
  Int count, dim;

  Int width() const { return round_up(dim, CHUNK); }
  Int floats() const { return 2 * round_up(count, SPAN) * width(); }
  Int span_keys(Int first) const { return std::min(SPAN, count - first); }
  PackedRows<float> keys(Int first) const {
    return {data + 2 * first * width(), span_keys(first), width(), TILE_ROWS};
  }
  PackedRows<float> values(Int first) const {
    return {data + (2 * first + SPAN) * width(), dim, round_up(span_keys(first), CHUNK), TILE_ROWS};
  }

  template <class T> void fill(HeadRows<const T> from_keys, HeadRows<const T> from_values) const {
    for (Int first = 0; first < count; first += SPAN) {
      PackedRows<float> to = keys(first);
      for (Int row = 0; row < to.rows; row++) {
        const T* key = from_keys.row(first + row);
        to.fill(row, [=](Int i) { return load(key + i, dim - i); });
      }
      to = values(first);
      for (Int key = 0; key < to.inputs; key += LANES)
        from_values.read_transposed(first + key, [&](Int i, Floats x) { store(to.at(i, key), x); });
    }
  }
};

// The online softmax of BLOCK queries.
struct BlockSoftmax {
  static constexpr int VECTORS = BLOCK / LANES;
  Floats maxima[VECTORS], totals[VECTORS] = {};

  BlockSoftmax() { std::fill_n(maxima, VECTORS, splat(-FLT_MAX)); }

  // Turns `scores`, [keys, BLOCK], into weights, and rescales the earlier `sums`, [dim, BLOCK].
  // Unless it is null, `added - key` is added to each key's scores.
  void update(float* scores, Int keys, const float* added, float* sums, Int dim) {
    for (int v = 0; v < VECTORS; v++, scores += LANES, sums += LANES) {
      for (Int key = 0; added && key < keys; key++)
        store(scores + key * BLOCK, load(scores + key * BLOCK) + load(added + v * LANES - key));
      Floats top = maxima[v], total = {};
      for (Int key = 0; key < keys; key++) top = vmax(load(scores + key * BLOCK), top);
      for (Int key = 0; key < keys; key++) {
        const Floats weights = exp(load(scores + key * BLOCK) - top);
        store(scores + key * BLOCK, weights);
        total += weights;
      }
      const Floats rescale = exp(maxima[v] - top);
      for (Int i = 0; i < dim; i++) store(sums + i * BLOCK, load(sums + i * BLOCK) * rescale);
      maxima[v] = top, totals[v] = fma(totals[v], rescale, total);
    }
  }
};

// A task is one head's blocks of queries that start in a run of TASK_TOKENS tokens.
struct EncoderAttention {
  static constexpr Int TASK_TOKENS = 64;
  struct Heads {
    const void* data;  // [tokens, heads, dim], with tokens `stride` apart
    Int stride;
  };

  Int type;
  Heads queries, keys, values;
  Int tokens, heads, kv_heads, dim;
  const int64_t* starts;  // [sequences + 1]
  Int sequences;
  double scale;
  Int window;  // or -1
  RelativeBias bias;
  void* out;

  Int runs() const { return divide_up(tokens, TASK_TOKENS); }
  Int count_tasks() const { return heads * runs(); }

  // Tasks go head by head within a group of runs as long as the longest sequence. So the next one
  // can often use the keys that its thread has packed, and a token's heads are read soon after
  // each other.
  Int group_runs() const {
    Int longest = 1;
    for (Int i = 0; i < sequences; i++) longest = std::max(longest, starts[i + 1] - starts[i]);
    return divide_up(std::min(longest, tokens + 1), TASK_TOKENS);
  }

  void run(Tasks& tasks) const {
    dispatch_dtype(type, [&](auto value) { run_typed<decltype(value)>(tasks); });
  }

  template <class T> void run_typed(Tasks& tasks) const {
    static thread_local Scratch kv_scratch, bias_scratch;
    PackedKV kv{};
    const float* added = nullptr;
    const Int group = group_runs();
    for (Int task, packed = -1; tasks.next(task);) {
      const Int first_run = task / (group * heads) * group, within = task - first_run * heads;
      const Int size = std::min(group, runs() - first_run);
      const Int head = within / size, kv_head = head / (heads / kv_heads);
      const Int first = (first_run + within % size) * TASK_TOKENS;
      const Int last = std::min(first + TASK_TOKENS, tokens);
      T* results = static_cast<T*>(out) + head * dim;
      Int i = std::upper_bound(starts + 1, starts + 1 + sequences, first) - (starts + 1);
      for (; i < sequences && starts[i] < last; i++) {
        const Int start = starts[i], count = starts[i + 1] - start;
        if (tasks.out_of_range(start, tokens, "a sequence starts outside the tokens") ||
            tasks.out_of_range(count, tokens - start + 1, "a sequence ends outside the tokens"))
          break;
        auto rows = [&](Heads of, Int index) -> HeadRows<const T> {
          const T* data = static_cast<const T*>(of.data) + start * of.stride + index * dim;
          return {data, of.stride, count, dim};
        };
        const HeadRows<T> to{results + start * heads * dim, heads * dim, count, dim};
        for (Int query = round_up(std::max<Int>(first - start, 0), BLOCK);
             query < std::min(count, last - start); query += BLOCK) {
          if (packed != i * heads + head) {
            packed = i * heads + head, kv = {nullptr, count, dim};
            kv.data = kv_scratch.reserve<float>(kv.floats());
            kv.fill(rows(keys, kv_head), rows(values, kv_head));
            added = added_scores(head, count, bias_scratch);
          }
          attend(rows(queries, head), query, kv, added, to);
        }
      }
      for (Int token = std::max(first, starts[sequences]); token < last; token++)
        std::fill_n(results + token * heads * dim, dim, T{});
    }
  }

  // The bias and the window's mask, by a query's position less its key's. Null if there is neither.
  const float* added_scores(Int head, Int count, Scratch& scratch) const {
    if (!bias.table && (window < 0 || window >= count)) return nullptr;
    float* added = scratch.reserve<float>(2 * count + BLOCK) + count;
    for (Int distance = -count; distance < count + BLOCK; distance++) {
      const bool is_masked = window >= 0 && std::abs(distance) > window;
      added[distance] = is_masked ? -INFINITY : bias.table ? bias.at(head, -distance) : 0;
    }
    return added;
  }

  template <class T>
  void attend(HeadRows<const T> from, Int first_query, const PackedKV& kv, const float* added,
              HeadRows<T> to) const {
    static thread_local Scratch scratch;
    const Int floats = kv.width() * BLOCK;
    float *columns = scratch.reserve<float>(2 * floats), *sums = columns + floats;
    std::fill(columns + dim * BLOCK, sums + floats, 0.f);
    const float factor = scale;
    for (Int lane = 0; lane < BLOCK; lane += LANES)
      from.read_transposed(first_query + lane, [=](Int i, Floats x) {
        store(columns + i * BLOCK + lane, x * factor);
      });
    const BlockSoftmax softmax = add_keys(columns, first_query, kv, added, sums);
    for (Int lane = 0; lane < BLOCK; lane += LANES) {
      const Floats inverse = 1 / softmax.totals[lane / LANES];
      to.write_transposed(first_query + lane,
                          [=](Int i) { return load(sums + i * BLOCK + lane) * inverse; });
    }
  }

  BlockSoftmax add_keys(const float* columns, Int first_query, const PackedKV& kv,
                        const float* added, float* sums) const {
    constexpr Int SPAN = PackedKV::SPAN;
    const Int reach = window < 0 ? kv.count : window;
    const Int end = std::min(first_query + BLOCK + reach, kv.count);
    alignas(64) float scores[SPAN * BLOCK];
    BlockSoftmax softmax;
    for (Int first = std::max<Int>(first_query - reach, 0) / SPAN * SPAN; first < end;
         first += SPAN) {
      const PackedRows<float> span_keys = kv.keys(first), span_values = kv.values(first);
      multiply_strips(span_keys, columns, scores, false);
      const float* span_added = added ? added + first_query - first : nullptr;
      softmax.update(scores, span_keys.rows, span_added, sums, dim);
      std::fill(scores + span_keys.rows * BLOCK, scores + span_values.inputs * BLOCK, 0.f);
      multiply_strips(span_values, scores, sums, true);
    }
    return softmax;
  }

  static void multiply_strips(const PackedRows<float>& x, const float* columns, float* sums,
                              bool adds) {
    for (Int row = 0; row < x.rows; row += x.height)
      multiply<float>(x.from(row), x.rows_from(row), x.inputs / CHUNK, QueryColumns{columns},
                      {sums + row * BLOCK, BLOCK, adds});
  }
};
