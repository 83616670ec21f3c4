// SIMD helpers on the widest vectors that the compiler's flags allow, and the storage dtypes.
#pragma once
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))

using Int = int64_t;
constexpr int INTO_L2 = 2;  // for __builtin_prefetch
struct bf16 { uint16_t bits; };
struct f16 { uint16_t bits; };
struct e4m3 { uint8_t bits; };
struct e5m2 { uint8_t bits; };
struct e8m0 { uint8_t bits; };

#ifdef __AVX512F__
constexpr int LANES = 16;
#define INTRINSIC(name) _mm512_##name
using RawHalves = __m256i;
#else
constexpr int LANES = 8;
#define INTRINSIC(name) _mm256_##name
using RawHalves = __m128i;
#endif
using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));

constexpr Int divide_up(Int count, Int size) { return (count + size - 1) / size; }
constexpr Int round_up(Int count, Int size) { return divide_up(count, size) * size; }

// Calls `body` with a value of the dtype that Python's `type_code` numbers `code`.
template <class Body> void dispatch_dtype(Int code, Body body) {
  if (code == 0) body(float{});
  if (code == 1) body(bf16{});
  if (code == 2) body(f16{});
}

template <class Vector> INLINE Vector read(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

INLINE Floats splat(float x) { return INTRINSIC(set1_ps)(x); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return INTRINSIC(fmadd_ps)(a, b, c); }
// `b`, if either is NaN.
INLINE Floats vmax(Floats a, Floats b) { return INTRINSIC(max_ps)(a, b); }
INLINE Floats vmin(Floats a, Floats b) { return INTRINSIC(min_ps)(a, b); }

INLINE Ints lane_ids() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(numbers);
}

// Interleaving the first half of the rows with the second, log2(LANES) times, transposes them.
INLINE void transpose(Floats (&rows)[LANES]) {
  const Ints low = (lane_ids() >> 1) + (lane_ids() & 1) * LANES, high = low + LANES / 2;
#pragma GCC unroll 4
  for (int done = 1; done < LANES; done *= 2) {
    Floats next[LANES];
#pragma GCC unroll 8
    for (int i = 0; i < LANES / 2; i++) {
      next[2 * i] = __builtin_shuffle(rows[i], rows[i + LANES / 2], low);
      next[2 * i + 1] = __builtin_shuffle(rows[i], rows[i + LANES / 2], high);
    }
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) rows[i] = next[i];
  }
}

// The first `count` lanes of `x`, and then `rest`.
INLINE Floats first(Int count, Floats x, float rest) {
  return count >= LANES ? x : lane_ids() < int32_t(count) ? x : splat(rest);
}

#ifdef __AVX512F__
INLINE float reduce_sum(Floats x) { return _mm512_reduce_add_ps(x); }
INLINE float reduce_max(Floats x) { return _mm512_reduce_max_ps(x); }
INLINE unsigned lanes_above(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
#else
template <class Combine> INLINE float reduce(Floats x, Combine combine) {
  x = combine(x, _mm256_permute2f128_ps(x, x, 1));
  x = combine(x, _mm256_permute_ps(x, 0b01001110));
  return combine(x, _mm256_permute_ps(x, 0b10110001))[0];
}
INLINE float reduce_sum(Floats x) { return reduce(x, [](Floats a, Floats b) { return a + b; }); }
INLINE float reduce_max(Floats x) { return reduce(x, vmax); }
INLINE unsigned lanes_above(Floats a, Floats b) { return _mm256_movemask_ps(Floats(a > b)); }
#endif

INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE Floats load(const f16* from) { return INTRINSIC(cvtph_ps)(read<RawHalves>(from)); }
INLINE Floats load(const bf16* from) {
  return Floats(Words(INTRINSIC(cvtepu16_epi32)(read<RawHalves>(from))) << 16);
}

#ifdef __AVX512F__
INLINE __m128i read_bytes(const void* from) { return read<__m128i>(from); }
INLINE Halves sign_extended(__m128i bytes) { return Halves(_mm256_cvtepi8_epi16(bytes)); }
#else
INLINE __m128i read_bytes(const void* from) { return _mm_cvtsi64_si128(read<int64_t>(from)); }
INLINE Halves sign_extended(__m128i bytes) { return Halves(_mm_cvtepi8_epi16(bytes)); }
#endif
INLINE Floats load(const int8_t* from) {
  return INTRINSIC(cvtepi32_ps)(INTRINSIC(cvtepi8_epi32)(read_bytes(from)));
}
// By way of float16, whose subnormal numbers are not slow. e4m3's NaN reads as 480.
INLINE Floats load(const e5m2* from) {
  return INTRINSIC(cvtph_ps)(RawHalves(sign_extended(read_bytes(from)) << 8));
}
INLINE Floats load(const e4m3* from) {
  return INTRINSIC(cvtph_ps)(RawHalves(sign_extended(read_bytes(from)) << 7 & 0xBF80)) * 256;
}
// The smallest, 2^-127, reads as 0: it is subnormal in float32, and so would be slow.
INLINE Floats load(const e8m0* from) {
  return Floats(Words(INTRINSIC(cvtepu8_epi32)(read_bytes(from))) << 23);
}

INLINE void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }
INLINE void store(f16* to, Floats x) {
  RawHalves rounded = INTRINSIC(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(to, &rounded, sizeof rounded);
}
INLINE void store(bf16* to, Floats x) {
#ifdef __AVX512BF16__
  auto rounded = _mm512_cvtneps_pbh(x);
#else
  Words to_nearest_even = Words(x) + 0x7FFF + (Words(x) >> 16 & 1);
  auto rounded = __builtin_convertvector(x == x ? to_nearest_even >> 16 : 0x7FC0, Halves);
#endif
  std::memcpy(to, &rounded, sizeof rounded);
}

// These touch at most `count` values. The lanes beyond them read as 0.
template <class T> INLINE Floats load(const T* from, Int count) {
  if (__builtin_expect(count >= LANES, true)) return load(from);
  T padded[LANES] = {};
  if (count > 0) std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}
template <class T> INLINE void store(T* to, Floats x, Int count) {
  if (__builtin_expect(count >= LANES, true)) return store(to, x);
  T padded[LANES];
  store(padded, x);
  if (count > 0) std::memcpy(to, padded, count * sizeof(T));
}

// Accurate to float32 on [-87, 88]. Gives 0 below that, saturates above, and keeps NaN.
INLINE Floats exp(Floats x) {
  x = vmin(splat(88), x);
  const Floats rounder = splat(0x1.8p23f);  // a sum with it has the nearest integer in its low bits
  Floats shifted = fma(x, splat(M_LOG2E), rounder), power = shifted - rounder;
  constexpr float ln2_high = M_LN2, ln2_low = M_LN2 - ln2_high;
  Floats rest = fma(power, splat(-ln2_low), fma(power, splat(-ln2_high), x));
  Floats series = splat(1.f / 5040);
#pragma GCC unroll 7  // or each term would be a division
  for (float factorial : {720, 120, 24, 6, 2, 1, 1})
    series = fma(series, rest, splat(1 / factorial));
  return x < -87 ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

template <class T> float inverse_rms(const T* x, Int count, float eps) {
  Floats squares = {};
  for (Int i = 0; i < count; i += LANES) {
    Floats values = load(x + i, count - i);
    squares = fma(values, values, squares);
  }
  return 1 / std::sqrt(reduce_sum(squares) / count + eps);
}
