// GEMM with a fused RMSNorm and epilogue, on weights packed as [blocks, steps, BLOCK, DEPTH].
#pragma once
#include "activations.h"
#include "task_runner.h"
#include "microkernel.h"

// Runs the microkernel on AVX, behind the same interface as `AmxUnit`.
template <class T> struct VectorUnit {
  static constexpr int WIDTH = CHUNK, MAX_ROWS = TILE_ROWS;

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

// One block of weights as the microkernel's columns, for one strip of rows.
template <class T> struct WeightBlock {
  static constexpr int STEP = BLOCK * DEPTH<T>;
  const T* weights;
  const char* ahead;
  Int ahead_bytes;  // for each step of a panel

  // Each strip prefetches its share of the next block, which keeps memory busy. A single strip
  // prefetches its own block, further ahead the more rows it has.
  WeightBlock(const T* weights, Int inputs, Int rows, Int strip, Int strips) : weights(weights) {
    Int bytes = inputs * BLOCK * sizeof(T);
    Int distance = strips == 1 ? (rows <= 4 ? 2 << 10 : 16 << 10) : bytes + bytes * strip / strips;
    ahead = reinterpret_cast<const char*>(weights) + distance;
    ahead_bytes = divide_up(STEP * sizeof(T) / 2, strips);
  }

  const T* panel(Int chunk, int index) const {
    return weights + chunk * CHUNK * BLOCK + index * PANEL * DEPTH<T>;
  }
  INLINE void prefetch(Int, int, int) {
    __builtin_prefetch(ahead, 0, INTO_L2);
    ahead += ahead_bytes;
  }
  INLINE void prefetch_steps(int steps) {
    Int bytes = 2 * steps * ahead_bytes;
    for (Int at = 0; at < bytes; at += 64) __builtin_prefetch(ahead + at, 0, INTO_L2);
    ahead += bytes;
  }
};

// out = epilogue(rms_norm(x) @ weights.T + bias). A task is one block of outputs.
struct Gemm {
  // Gated: a block's panels are gate and up.
  enum Epilogue : Int { PLAIN, GATED, ADD, FLOAT32, ACTIVATED };

  Int type;
  const void* x;  // [rows, inputs]
  Int rows, inputs;
  const void* norm;  // [inputs], or null
  double eps;
  const void* weights;
  const void* bias;  // [outputs], twice that if gated, or null
  void* out;         // [rows, outputs]
  Int outputs;
  Epilogue epilogue;
  double scale;                // of the result, for ADD
  GatedActivation activation;  // for GATED and ACTIVATED; or RELU2, for PLAIN
  const float* input_scales;   // [rows], or null: each multiplies its normed row, if activated

  Int block_outputs() const { return epilogue == GATED ? PANEL : BLOCK; }
  Int blocks() const { return divide_up(outputs, block_outputs()); }

  // How many rows stay in the cache while the weights stream past.
  Int block_m() const {
    constexpr Int BLOCK_M_INPUTS = 192 << 10, UNIT = 96;
    Int most = std::max(BLOCK_M_INPUTS / inputs / UNIT, Int(1)) * UNIT;
    return rows <= 2 * UNIT ? rows : round_up(divide_up(rows, divide_up(rows, most)), 32);
  }
  Int count_tasks() const { return rows ? divide_up(rows, block_m()) * blocks() : 0; }

  void run(Tasks& tasks) const {
    dispatch_dtype(type, [&](auto value) { run_typed<decltype(value)>(tasks); });
  }

  template <class T> Gemm for_rows(Int first, Int count, const void* row_weights) const {
    Gemm subset = *this;
    subset.x = static_cast<const T*>(x) + first * inputs;
    subset.out = static_cast<T*>(out) + first * outputs;
    if (input_scales) subset.input_scales += first;
    subset.rows = count;
    subset.weights = row_weights;
    return subset;
  }

  template <class T, class Source> void run_typed(Source& tasks) const {
    using Unit = UnitFor<T>;
    static thread_local Scratch scratch;
    const Unit unit;
    const Int width = padded_inputs(inputs), m_rows = block_m(), block_count = blocks();
    auto* prepared = scratch.reserve<Operand<T>>(m_rows * width + Unit::MAX_ROWS * Unit::WIDTH);
    alignas(64) float sums[Unit::MAX_ROWS * BLOCK];
    for (Int task, prepared_from = -1; tasks.next(task);) {
      Int first_row = task / block_count * m_rows, block = task % block_count;
      Int row_count = std::min(m_rows, rows - first_row);
      PackedRows<Operand<T>, Unit::WIDTH> packed(prepared, row_count, width, Unit::MAX_ROWS);
      // Each thread packs its own copy of the rows, which is faster than synchronizing.
      if (prepared_from != first_row) prepare<T>(packed, prepared_from = first_row);
      const T* columns = static_cast<const T*>(weights) + block * width * BLOCK;
      for (Int row = 0, strip = 0; row < row_count; row += packed.height, strip++) {
        Int height = packed.rows_from(row);
        WeightBlock<T> prefetching(columns, width, height, strip, packed.count);
        unit.multiply(packed.from(row), height, width, prefetching, sums);
        store_tile<T>(sums, first_row + row, height, block * block_outputs());
      }
    }
  }

  template <class T, class Packed> void prepare(Packed packed, Int first_row) const {
    const Int count = inputs;
    for (Int row = 0; row < packed.rows; row++) {
      const T* values = static_cast<const T*>(x) + (first_row + row) * count;
      if (const T* norm_weight = static_cast<const T*>(norm)) {
        float factor = inverse_rms(values, count, eps);
        packed.fill(row, [=](Int i) {
          return load(values + i, count - i) * factor * load(norm_weight + i, count - i);
        });
      } else {
        packed.fill(row, [=](Int i) { return load(values + i, count - i); });
      }
    }
  }

  template <class T>
  void store_tile(const float* sums, Int first_row, Int height, Int first) const {
    const Gemm call = *this;  // a copy, which the stores cannot alias
    const T* biases = static_cast<const T*>(bias);
    for (Int lane = 0; lane < call.block_outputs() && first + lane < call.outputs; lane += LANES) {
      Int column = first + lane, count = call.outputs - column;
      Floats offset = biases ? load(biases + column, count) : Floats{}, up_offset = {};
      if (biases && call.epilogue == GATED) up_offset = load(biases + call.outputs + column, count);
      for (Int row = 0; row < height; row++) {
        Int at = (first_row + row) * call.outputs + column;
        const float* sum = sums + row * BLOCK + lane;
        Floats y = load(sum) + offset;
        T* to = static_cast<T*>(call.out) + at;
        const float factor = call.input_scales ? call.input_scales[first_row + row] : 1;
        if (call.epilogue == GATED)
          y = call.activation(load(sum) * factor + offset, load(sum + PANEL) * factor + up_offset);
        if (call.activation.kind == RELU2) y = relu2(load(sum) * factor + offset);
        if (call.epilogue == ACTIVATED) y = activate(y, call.activation.kind);
        if (call.epilogue == ADD) y = fma(y, splat(call.scale), load(to, count));
        if (call.epilogue == FLOAT32) store(static_cast<float*>(call.out) + at, y, count);
        else store(to, y, count);
      }
    }
  }
};

// Embedding lookup in a packed matrix, so that a tied embedding needs no copy of its own.
struct Embed {
  Int type;
  const int64_t* ids;
  Int tokens;
  const void* weights;
  Int vocab_size, width;
  void* out;  // [tokens, width]

  Int count_tasks() const { return tokens; }

  void run(Tasks& tasks) const {
    dispatch_dtype(type, [&](auto value) {
      using T = decltype(value);
      for (Int token; tasks.next(token);) {
        Int id = ids[token];
        if (tasks.out_of_range(id, vocab_size, "a token id is outside the vocabulary")) continue;
        const T* from = static_cast<const T*>(weights) +
                        id / BLOCK * padded_inputs(width) * BLOCK + id % BLOCK * DEPTH<T>;
        T* to = static_cast<T*>(out) + token * width;
        for (Int i = 0; i < width; i++) to[i] = from[(i - i % DEPTH<T>) * BLOCK + i % DEPTH<T>];
      }
    });
  }
};
