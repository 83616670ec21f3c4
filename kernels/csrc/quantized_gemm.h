// GEMM on quantized weights. The codes' values are multiplied unscaled, and each group's sum is
// scaled afterwards. So no weight is rounded, except a lookup table's values in bfloat16.
#pragma once
#include "gemm.h"

// For each block and each of its groups in turn: BLOCK scales, perhaps BLOCK offsets, the codes.
// A weight is its scale times its code's value, plus its offset. The scales are float32, except
// those of 4-bit floats, which keep their 8 bits: E8M0 in MXFP4, and E4M3 in NVFP4.
struct QWeight {
  enum Kind : Int { INT4, TABLE4, INT8, FP8, MXFP4, NVFP4 };

  Kind kind;
  const char* data;
  Int width, group, has_offsets;
  const float* table;          // [16], for every kind of 4 bits
  const int32_t* order;        // [width]: each column's input, or negative for none. Or null
  const float* global_scales;  // [blocks, BLOCK]: one more factor for each output. Or null

  bool is_fp4() const { return kind == MXFP4 || kind == NVFP4; }
  Int head_bytes() const { return BLOCK * (is_fp4() ? 1 : (has_offsets ? 2 : 1) * sizeof(float)); }
  Int group_bytes() const { return head_bytes() + group * BLOCK / (table ? 2 : 1); }

  // Vector `v` of the scales in a group's head.
  INLINE Floats scales(const char* head, int v) const {
    if (kind == MXFP4) return load(reinterpret_cast<const e8m0*>(head) + v * LANES);
    if (kind == NVFP4) return load(reinterpret_cast<const e4m3*>(head) + v * LANES);
    return load(reinterpret_cast<const float*>(head) + v * LANES);
  }
};

// A decoder takes RUN inputs of a block at a time. `step<X>` gives a vector of columns for one of
// them, or for a pair if X is bf16.
constexpr int RUN = 8, BLOCK_VECTORS = BLOCK / LANES;

// [RUN, BLOCK] values.
template <class Byte> struct Bytes {
  static constexpr int RUN_BYTES = RUN * BLOCK;

  template <class X> INLINE Words step(const char* run, int index, int v) const {
    const Byte* at = reinterpret_cast<const Byte*>(run) + index * DEPTH<X> * BLOCK + v * LANES;
    if constexpr (DEPTH<X> == 1) return Words(load(at));
    else return Words(load(at)) >> 16 | Words(load(at + BLOCK));  // they fit bfloat16 exactly
  }
};

// A word for each column, with its even inputs in the low half. Integers are in two's complement.
template <class X> constexpr int nibble_bit(int index) {
  return DEPTH<X> == 2 ? 4 * index : 16 * (index % 2) + 4 * (index / 2);
}

#ifdef __AVX512F__
struct TableNibbles {
  static constexpr int RUN_BYTES = RUN * BLOCK / 2;
  Floats table;
  Words halves;  // the table in bfloat16, twice over, so that an index's fifth bit is ignored

  explicit TableNibbles(const float* values) : table(load(values)) {
    bf16 rounded[32];
    for (int i = 0; i < 32; i += LANES) store(rounded + i, table);
    halves = read<Words>(rounded);
  }

  template <class X> INLINE Words step(const char* run, int index, int v) const {
    const auto codes = __m512i(read<Words>(run + v * sizeof(Words)) >> nibble_bit<X>(index));
    if constexpr (DEPTH<X> == 2) return Words(_mm512_permutexvar_epi16(codes, __m512i(halves)));
    else return Words(_mm512_permutexvar_ps(codes, table));
  }
};

using IntNibbles = TableNibbles;
using FloatNibbles = TableNibbles;
#else
struct IntNibbles {
  static constexpr int RUN_BYTES = RUN * BLOCK / 2;

  explicit IntNibbles(const float*) {}

  template <class X> INLINE Words step(const char* run, int index, int v) const {
    const auto at_top = Ints(read<Words>(run + v * sizeof(Words)) << (28 - nibble_bit<X>(index)));
    return Words(__builtin_convertvector(at_top >> 28, Floats));
  }
};

// Permuting floats is slow on Zen 3, so each byte of the values is looked up by itself.
// Four steps have those look-ups in common, and the compiler makes them once.
template <bool FITS_BF16> struct ShuffledNibbles {
  static constexpr int RUN_BYTES = RUN * BLOCK / 2;
  __m256i byte_tables[4];  // one byte of every value, twice over

  explicit ShuffledNibbles(const float* values) {
    char bytes[4][32];
    for (int i = 0; i < 4 * 32; i++)
      bytes[i / 32][i % 32] = reinterpret_cast<const char*>(values + i % 16)[i / 32];
    for (int i = 0; i < 4; i++) byte_tables[i] = __m256i(read<Words>(bytes[i]));
  }

  template <class X> INLINE Words step(const char* run, int index, int v) const {
    const Words words = read<Words>(run + v * sizeof(Words));
    const int bit = nibble_bit<X>(index);
    const __m256i transpose = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    const auto by_input = Words(_mm256_shuffle_epi8(__m256i(words), transpose));
    const auto codes = __m256i(by_input >> bit % 8 & 0x0f0f0f0f);
    const __m256i low = FITS_BF16 ? __m256i{} : halves(codes, 0, bit / 16);
    const __m256i high = halves(codes, 2, bit / 16);
    return Words(bit / 8 % 2 ? _mm256_unpackhi_epi16(low, high) : _mm256_unpacklo_epi16(low, high));
  }

  INLINE __m256i halves(__m256i codes, int byte, bool later) const {
    const __m256i low = _mm256_shuffle_epi8(byte_tables[byte], codes);
    const __m256i high = _mm256_shuffle_epi8(byte_tables[byte + 1], codes);
    return later ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high);
  }
};

using TableNibbles = ShuffledNibbles<false>;
using FloatNibbles = ShuffledNibbles<true>;
#endif

template <class Body> void dispatch_decoder(const QWeight& codes, Body body) {
  if (codes.kind == QWeight::INT4) body(IntNibbles(codes.table));
  if (codes.kind == QWeight::TABLE4) body(TableNibbles(codes.table));
  if (codes.kind == QWeight::INT8) body(Bytes<int8_t>{});
  if (codes.kind == QWeight::FP8) body(Bytes<e4m3>{});
  if (codes.is_fp4()) body(FloatNibbles(codes.table));
}

INLINE void prefetch_range(const char* at, int bytes) {
  for (int i = 0; i < bytes; i += 64) __builtin_prefetch(at + i + (4 << 10), 0, INTO_L2);
}

// A strip's rows, and for each the sum of its inputs in each group, which the offsets multiply.
template <class X> struct Rows {
  const X* inputs;
  const float* group_sums;  // [rows, groups]
  Int count, groups;
};

// The two ways of multiplying below round alike, so a row's result does not depend on its batch.
template <class X>
INLINE void add_group(float* totals, Floats sum, Floats scales, const char* head,
                      const QWeight& codes, const Rows<X>& rows, Int row, Int group, int v) {
  const float* offsets = reinterpret_cast<const float*>(head) + BLOCK + v * LANES;
  float* to = totals + row * BLOCK + v * LANES;
  Floats total = fma(sum, scales, load(to));
  if (codes.has_offsets)
    total = fma(splat(rows.group_sums[row * rows.groups + group]), load(offsets), total);
  store(to, total);
}

// For few rows, each code is decoded in a register.
constexpr int SKINNY_ROWS = LANES == 16 ? 4 : 2;

template <int ROWS, class X, class Decoder>
__attribute__((noinline)) void multiply_codes(const Rows<X> rows, const char* at,
                                              const QWeight codes, const Decoder decoder,
                                              float* totals) {
  if constexpr (ROWS < SKINNY_ROWS) {
    if (rows.count > ROWS) return multiply_codes<ROWS + 1>(rows, at, codes, decoder, totals);
  }
  const X* x = rows.inputs;
  for (Int group = 0; group < rows.groups; group++) {
    const char* head = at;
    prefetch_range(head, codes.head_bytes());
    at += codes.head_bytes();
    Floats sums[ROWS][BLOCK_VECTORS] = {};
    for (Int run = 0; run < codes.group / RUN; run++, at += Decoder::RUN_BYTES) {
      prefetch_range(at, Decoder::RUN_BYTES);
#pragma GCC unroll 8
      for (int step = 0; step < RUN / DEPTH<X>; step++) {
#pragma GCC unroll 4
        for (int v = 0; v < BLOCK_VECTORS; v++) {
          const Words weights = decoder.template step<X>(at, step, v);
#pragma GCC unroll 4
          for (int r = 0; r < ROWS; r++)
            add_weighted(sums[r][v], weights, x + r * CHUNK + step * DEPTH<X>);
        }
      }
      x += run % 2 ? ROWS * CHUNK - RUN : RUN;
    }
#pragma GCC unroll 4
    for (int v = 0; v < BLOCK_VECTORS; v++) {
      const Floats scales = codes.scales(head, v);
#pragma GCC unroll 4
      for (int r = 0; r < ROWS; r++)
        add_group(totals, sums[r][v], scales, head, codes, rows, r, group, v);
    }
  }
}

// For more rows, a block is decoded once, into the layout of unquantized weights.
template <class X, class Decoder>
void decode_block(const char* at, const QWeight& codes, const Decoder& decoder, X* to) {
  for (Int group = 0; group < codes.width / codes.group; group++) {
    prefetch_range(at, codes.head_bytes());
    at += codes.head_bytes();
    for (Int run = 0; run < codes.group / RUN; run++, at += Decoder::RUN_BYTES) {
      prefetch_range(at, Decoder::RUN_BYTES);
#pragma GCC unroll 8
      for (int step = 0; step < RUN / DEPTH<X>; step++)
#pragma GCC unroll 4
        for (int v = 0; v < BLOCK_VECTORS; v++, to += LANES * DEPTH<X>)
          store(reinterpret_cast<float*>(to), Floats(decoder.template step<X>(at, step, v)));
    }
  }
}

template <class X> struct DecodedBlock {
  static constexpr int STEP = BLOCK * DEPTH<X>;
  const X* values;

  const X* panel(Int chunk, int index) const {
    return values + chunk * CHUNK * BLOCK + index * PANEL * DEPTH<X>;
  }
  INLINE void prefetch(Int, int, int) const {}
};

template <class X>
void multiply_decoded(const Rows<X>& rows, const char* head, const QWeight codes, const X* values,
                      float* totals) {
  alignas(64) float sums[TILE_ROWS * BLOCK];
  for (Int group = 0; group < rows.groups; group++, head += codes.group_bytes()) {
    const Int first = group * codes.group;
    multiply<X>(rows.inputs + first * rows.count, rows.count, codes.group / CHUNK,
                DecodedBlock<X>{values + first * BLOCK}, {sums, BLOCK, false});
    for (int v = 0; v < BLOCK_VECTORS; v++) {
      const Floats scales = codes.scales(head, v);
      for (Int r = 0; r < rows.count; r++) {
        const Floats sum = load(sums + r * BLOCK + v * LANES);
        add_group(totals, sum, scales, head, codes, rows, r, group, v);
      }
    }
  }
}

#ifdef __AMX_BF16__  // an Intel CPU, whose vector units multiply float32 faster than bfloat16
template <class T> using QuantizedOperand = float;
#else
template <class T> using QuantizedOperand = Operand<T>;
#endif

struct QuantizedGemm : Gemm {  // whose `weights` are `QWeight`
  void run(Tasks& tasks) const {
    dispatch_dtype(type, [&](auto value) { run_typed<decltype(value)>(tasks); });
  }

  template <class T, class Source> void run_typed(Source& tasks) const {
    using X = QuantizedOperand<T>;
    static thread_local Scratch for_rows, for_sums, for_block;
    const QWeight codes = *static_cast<const QWeight*>(weights);
    const Int m_rows = block_m(), block_count = blocks(), groups = codes.width / codes.group;
    X* prepared = for_rows.reserve<X>(m_rows * codes.width);
    float* group_sums = for_sums.reserve<float>(m_rows * groups);
    alignas(64) float totals[TILE_ROWS * BLOCK];
    for (Int task, prepared_from = -1; tasks.next(task);) {
      Int first_row = task / block_count * m_rows, block = task % block_count;
      PackedRows<X> packed(prepared, std::min(m_rows, rows - first_row), codes.width, TILE_ROWS);
      if (prepared_from != first_row) {
        prepare_in_order<T>(packed, prepared_from = first_row, codes.order);
        if (codes.has_offsets) sum_groups(packed, codes.group, group_sums);
      }
      const char* data = codes.data + block * groups * codes.group_bytes();
      X* values = packed.rows > SKINNY_ROWS ? for_block.reserve<X>(codes.width * BLOCK) : nullptr;
      if (values)
        dispatch_decoder(codes, [&](auto with) { decode_block(data, codes, with, values); });
      for (Int row = 0; row < packed.rows; row += packed.height) {
        const Int height = packed.rows_from(row);
        const Rows<X> strip{packed.from(row), group_sums + row * groups, height, groups};
        auto in_registers = [&](auto with) { multiply_codes<1>(strip, data, codes, with, totals); };
        std::fill_n(totals, height * BLOCK, 0.f);
        if (values) multiply_decoded(strip, data, codes, values, totals);
        else dispatch_decoder(codes, in_registers);
        if (codes.global_scales) scale_columns(totals, height, codes.global_scales + block * BLOCK);
        store_tile<T>(totals, first_row + row, height, block * block_outputs());
      }
    }
  }

  static void scale_columns(float* totals, Int height, const float* scales) {
    for (Int i = 0; i < height * BLOCK; i += LANES)
      store(totals + i, load(totals + i) * load(scales + i % BLOCK));
  }

  template <class T, class X>
  void prepare_in_order(PackedRows<X> packed, Int first_row, const int32_t* order) const {
    if (!order) return prepare<T>(packed, first_row);
    static thread_local Scratch scratch;
    const Int padded = round_up(inputs, CHUNK);
    float* normed = scratch.reserve<float>(padded);
    for (Int row = 0; row < packed.rows; row++) {
      prepare<T>(PackedRows<float>(normed, 1, padded, 1), first_row + row);
      packed.fill(row, [=](Int i) {
        Floats gathered;
        for (int lane = 0; lane < LANES; lane++)
          gathered[lane] = order[i + lane] < 0 ? 0 : normed[order[i + lane]];
        return gathered;
      });
    }
  }

  template <class X> static void sum_groups(const PackedRows<X>& packed, Int group, float* to) {
    for (Int row = 0; row < packed.rows; row++) {
      const Int first_row = row - row % packed.height, stride = packed.rows_from(first_row) * CHUNK;
      const X* chunk = packed.from(first_row) + (row - first_row) * CHUNK;
      for (Int first = 0; first < packed.inputs; first += group) {
        Floats sum = {};
        for (Int i = 0; i < group; i += CHUNK, chunk += stride)
          for (int lane = 0; lane < CHUNK; lane += LANES) sum += load(chunk + lane);
        *to++ = reduce_sum(sum);
      }
    }
  }
};
