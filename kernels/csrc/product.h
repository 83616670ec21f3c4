// A norm, a matrix product and what follows it, on weights packed as [blocks, steps, BLOCK, DEPTH].
#pragma once
#include "team.h"
#include "tiles.h"

template <class T> struct VectorUnit {
  static constexpr int WIDTH = CHUNK, MOST_ROWS = TILE_ROWS;

  template <class Columns>
  void multiply(const Operand<T>* x, Int rows, Int inputs, Columns columns, float* sums) const {
    ::multiply<T>(x, rows, inputs / CHUNK, columns, {sums, BLOCK, false});
  }
};

#ifdef __AMX_BF16__
#include "amx.h"
template <class T> using UnitFor = std::conditional_t<NATIVE<T>, AmxUnit, VectorUnit<T>>;
#else
template <class T> using UnitFor = VectorUnit<T>;
#endif

constexpr Int padded_inputs(Int inputs) { return round_up(inputs, 2 * CHUNK); }

// One block of weights, for one of the strips that take turns at it.
template <class T> struct WeightBlock {
  static constexpr int STEP = BLOCK * DEPTH<T>;
  const T* weights;
  const char* ahead;
  Int ahead_bytes;  // for each step of a panel

  // Between them the strips fetch the next block, so memory is busy all the time. A lone strip
  // fetches for itself, the further ahead the more rows it has.
  WeightBlock(const T* weights, Int inputs, Int rows, Int strip, Int strips) : weights(weights) {
    Int bytes = inputs * BLOCK * sizeof(T);
    Int distance = strips == 1 ? (rows <= 4 ? 2 << 10 : 16 << 10) : bytes + bytes * strip / strips;
    ahead = reinterpret_cast<const char*>(weights) + distance;
    ahead_bytes = divide_up(STEP * sizeof(T) / 2, strips);
  }

  const T* panel(Int chunk, int index) const {
    return weights + chunk * CHUNK * BLOCK + index * PANEL * DEPTH<T>;
  }
  INLINE void fetch_ahead(Int, int, int) {
    __builtin_prefetch(ahead, 0, INTO_L2);
    ahead += ahead_bytes;
  }
  INLINE void fetch_ahead_of_steps(int steps) {
    Int bytes = 2 * steps * ahead_bytes;
    for (Int at = 0; at < bytes; at += 64) __builtin_prefetch(ahead + at, 0, INTO_L2);
    ahead += bytes;
  }
};

struct Product {
  enum Ending : Int { PLAIN, GATED, ONTO, FLOAT32 };  // gated: a block's panels are gate and up

  Int type;
  const void* x;  // [rows, inputs]
  Int rows, inputs;
  const void* norm;  // [inputs], or null
  double eps;
  const void* weights;
  const void* bias;  // [outputs], twice that if gated, or null
  void* out;         // [rows, outputs]
  Int outputs;
  Ending ending;
  double scale;  // of what is added onto `out`

  Int block_outputs() const { return ending == GATED ? PANEL : BLOCK; }
  Int blocks() const { return divide_up(outputs, block_outputs()); }

  // A band of rows stays in the cache while the weights pass by.
  Int band_rows() const {
    constexpr Int BAND_INPUTS = 192 << 10, UNIT = 96;
    Int most = std::max(BAND_INPUTS / inputs / UNIT, Int(1)) * UNIT;
    return rows <= 2 * UNIT ? rows : round_up(divide_up(rows, divide_up(rows, most)), 32);
  }
  Int count_tasks() const { return rows ? divide_up(rows, band_rows()) * blocks() : 0; }

  void work(Tasks& tasks) const {
    with_type(type, [&](auto value) { work_in<decltype(value)>(tasks); });
  }

  template <class T> Product for_rows(Int first, Int count, const void* their_weights) const {
    Product own = *this;
    own.x = static_cast<const T*>(x) + first * inputs;
    own.out = static_cast<T*>(out) + first * outputs;
    own.rows = count;
    own.weights = their_weights;
    return own;
  }

  template <class T, class Source> void work_in(Source& tasks) const {
    using Unit = UnitFor<T>;
    static thread_local Scratch scratch;
    const Unit unit;
    const Int width = padded_inputs(inputs), band = band_rows(), block_count = blocks();
    auto* prepared = scratch.hold<Operand<T>>(band * width + Unit::MOST_ROWS * Unit::WIDTH);
    alignas(64) float sums[Unit::MOST_ROWS * BLOCK];
    for (Int task, prepared_from = -1; tasks.next(task);) {
      Int first_row = task / block_count * band, block = task % block_count;
      Int row_count = std::min(band, rows - first_row);
      Strips<Operand<T>, Unit::WIDTH> strips(prepared, row_count, width, Unit::MOST_ROWS);
      // Each thread prepares its own copy, which is quicker than waiting for each other.
      if (prepared_from != first_row) prepare<T>(strips, prepared_from = first_row);
      const T* columns = static_cast<const T*>(weights) + block * width * BLOCK;
      for (Int row = 0, strip = 0; row < row_count; row += strips.height, strip++) {
        Int height = strips.rows_from(row);
        WeightBlock<T> fetching(columns, width, height, strip, strips.count);
        unit.multiply(strips.from(row), height, width, fetching, sums);
        finish<T>(sums, first_row + row, height, block * block_outputs());
      }
    }
  }

  template <class T, class Band> void prepare(Band strips, Int first_row) const {
    const Int count = inputs;
    for (Int row = 0; row < strips.rows; row++) {
      const T* values = static_cast<const T*>(x) + (first_row + row) * count;
      if (const T* gains = static_cast<const T*>(norm)) {
        float factor = inverse_rms(values, count, eps);
        strips.fill(row, [=](Int i) {
          return load(values + i, count - i) * factor * load(gains + i, count - i);
        });
      } else {
        strips.fill(row, [=](Int i) { return load(values + i, count - i); });
      }
    }
  }

  template <class T> void finish(const float* sums, Int first_row, Int height, Int first) const {
    const Product call = *this;  // which the stores cannot change
    const T* biases = static_cast<const T*>(bias);
    for (Int lane = 0; lane < call.block_outputs() && first + lane < call.outputs; lane += LANES) {
      Int column = first + lane, count = call.outputs - column;
      Floats offset = biases ? load(biases + column, count) : Floats{}, up_offset = {};
      if (biases && call.ending == GATED) up_offset = load(biases + call.outputs + column, count);
      for (Int row = 0; row < height; row++) {
        Int at = (first_row + row) * call.outputs + column;
        const float* sum = sums + row * BLOCK + lane;
        Floats y = load(sum) + offset;
        T* to = static_cast<T*>(call.out) + at;
        if (call.ending == GATED) y = y / (1 + exp(-y)) * (load(sum + PANEL) + up_offset);
        if (call.ending == ONTO) y = fma(y, splat(call.scale), load(to, count));
        if (call.ending == FLOAT32) store(static_cast<float*>(call.out) + at, y, count);
        else store(to, y, count);
      }
    }
  }
};

// Rows of a packed matrix, so that a tied embedding needs no copy of its own.
struct Embed {
  Int type;
  const int64_t* ids;
  Int tokens;
  const void* weights;
  Int vocabulary, width;
  void* out;  // [tokens, width]

  Int count_tasks() const { return tokens; }

  void work(Tasks& tasks) const {
    with_type(type, [&](auto value) {
      using T = decltype(value);
      for (Int token; tasks.next(token);) {
        Int id = ids[token];
        if (tasks.refuses(id, vocabulary, "a token id is outside the vocabulary")) continue;
        const T* from = static_cast<const T*>(weights) +
                        id / BLOCK * padded_inputs(width) * BLOCK + id % BLOCK * DEPTH<T>;
        T* to = static_cast<T*>(out) + token * width;
        for (Int i = 0; i < width; i++) to[i] = from[(i - i % DEPTH<T>) * BLOCK + i % DEPTH<T>];
      }
    });
  }
};
