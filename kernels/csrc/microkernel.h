// The microkernel that GEMM and attention share: a few rows times 32 columns, in registers.
//
// The rows are one strip of `PackedRows`. The columns come as two panels of 16, in which a *step*
// holds `DEPTH` consecutive inputs for each column in turn. Every sum runs over its inputs in
// order, so a row's result does not depend on the other rows.
#pragma once
#include <type_traits>

#include "simd.h"

constexpr int PANEL = 16, BLOCK = 2 * PANEL;  // columns
constexpr int CHUNK = 16;                     // inputs
constexpr int TILE_ROWS = LANES == 16 ? 12 : 6;

template <class T> constexpr int DEPTH = std::is_same_v<T, bf16> ? 2 : 1;
#ifdef __AVX512BF16__
template <class T> constexpr bool NATIVE = std::is_same_v<T, bf16>;
#else
template <class T> constexpr bool NATIVE = false;
#endif
// The type of rows that are multiplied by columns of T.
template <class T> using Operand = std::conditional_t<NATIVE<T>, T, float>;

// Activations packed in strips of about equal height, each as [chunks, its rows, WIDTH].
template <class X, int WIDTH = CHUNK> struct PackedRows {
  X* data;
  Int rows, inputs, count, height;

  PackedRows(X* data, Int rows, Int inputs, Int max_rows)
      : data(data), rows(rows), inputs(inputs), count(divide_up(rows, max_rows)),
        height(divide_up(rows, count)) {}

  Int rows_from(Int first_row) const { return std::min(height, rows - first_row); }
  X* from(Int first_row) const { return data + first_row * inputs; }
  X* at(Int row, Int input) const {
    Int first_row = row - row % height, chunk = input / WIDTH, lane = input % WIDTH;
    return from(first_row) + (chunk * rows_from(first_row) + row - first_row) * WIDTH + lane;
  }

  // `values(i)` gives a vector of the row's inputs from i on.
  template <class Values> INLINE void fill(Int row, Values values) {
    Int first_row = row - row % height, stride = rows_from(first_row) * WIDTH;
    X* to = from(first_row) + (row - first_row) * WIDTH;
    for (Int i = 0; i < inputs; i += WIDTH, to += stride)
      for (int lane = 0; lane < WIDTH; lane += LANES) store(to + lane, values(i + lane));
  }
};

// Inline assembly, because GCC would copy the accumulators and run out of AVX2's registers.
INLINE void fma_in_place(Floats& sum, Floats a, Floats b) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

// Each lane of `weights` holds what one input, or one pair, is multiplied by.
INLINE void add_weighted(Floats& sum, Words weights, const float* input) {
  fma_in_place(sum, Floats(weights), splat(*input));
}
#ifdef __AVX512BF16__
INLINE void add_weighted(Floats& sum, Words weights, const bf16* pair) {
  sum = _mm512_dpbf16_ps(sum, __m512bh(weights), __m512bh(_mm512_set1_epi32(read<int32_t>(pair))));
}
#endif

template <int ROWS, int VECTORS, class T>
INLINE void add_step(Floats (&sums)[ROWS][VECTORS], const Operand<T>* x, const T* const* panels) {
  auto column = [&](int v) { return panels[v * LANES / PANEL] + v * LANES % PANEL * DEPTH<T>; };
  if constexpr (NATIVE<T>) {
    Words pairs[VECTORS];
    for (int v = 0; v < VECTORS; v++) pairs[v] = read<Words>(column(v));
#pragma GCC unroll 16
    for (int r = 0; r < ROWS; r++)
      for (int v = 0; v < VECTORS; v++) add_weighted(sums[r][v], pairs[v], x + r * CHUNK);
  } else {
#pragma GCC unroll 2
    for (int d = 0; d < DEPTH<T>; d++) {
      Floats weights[VECTORS];
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; v++) {
        if constexpr (DEPTH<T> == 1) weights[v] = load(column(v));
        else if (d == 0) weights[v] = Floats(read<Words>(column(v)) << 16);
        else weights[v] = Floats(read<Words>(column(v)) & 0xFFFF0000);
      }
#pragma GCC unroll 16
      for (int r = 0; r < ROWS; r++) {
        Floats input = splat(x[r * CHUNK + d]);
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++) fma_in_place(sums[r][v], weights[v], input);
      }
      asm volatile("" ::: "memory");  // or the words stay in registers, and sums spill
    }
  }
}

// Where a tile's sums go: [rows, BLOCK], with rows `stride` apart.
struct Sums {
  float* data;
  Int stride;
  bool adds;
};

// `Columns` has `panel(chunk, index)`, the `STEP` between a panel's steps, and
// `prefetch(chunk, index, step)`, which prefetches data that a later tile needs.
template <int ROWS, int PANELS, class T, class Columns>
__attribute__((noinline)) void multiply_tile(const Operand<T>* x, Int chunks, Columns columns,
                                             int first_panel, Sums out) {
  constexpr int VECTORS = PANELS * PANEL / LANES;
  float* to = out.data + first_panel * PANEL;
  Floats sums[ROWS][VECTORS];
#pragma GCC unroll 16
  for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; v++)
      sums[r][v] = out.adds ? load(to + r * out.stride + v * LANES) : Floats{};
  for (Int chunk = 0; chunk < chunks; chunk++, x += ROWS * CHUNK) {
    const T* panels[PANELS];
    for (int p = 0; p < PANELS; p++) panels[p] = columns.panel(chunk, first_panel + p);
#pragma GCC unroll 2
    for (int step = 0; step < CHUNK / DEPTH<T>; step++) {
      add_step<ROWS, VECTORS, T>(sums, x + step * DEPTH<T>, panels);
      for (int p = 0; p < PANELS; p++) {
        columns.prefetch(chunk, first_panel + p, step);
        panels[p] += Columns::STEP;
      }
    }
  }
#pragma GCC unroll 16
  for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; v++) store(to + r * out.stride + v * LANES, sums[r][v]);
}

// A strip of 1 to TILE_ROWS rows, by both panels.
template <class T, class Columns, int ROWS = 1>
INLINE void multiply(const Operand<T>* x, Int rows, Int chunks, const Columns& columns, Sums out) {
  if constexpr (ROWS < TILE_ROWS) {
    if (rows > ROWS) return multiply<T, Columns, ROWS + 1>(x, rows, chunks, columns, out);
  }
  if constexpr (LANES == 16 || ROWS <= 2) {
    multiply_tile<ROWS, 2, T>(x, chunks, columns, 0, out);
  } else {  // AVX2 has registers for one panel
    for (int p = 0; p < 2; p++) multiply_tile<ROWS, 1, T>(x, chunks, columns, p, out);
  }
}
