// Arithmetic on 32 floats in four AVX2 registers. Each operation has four independent instructions,
// which hides their latency. Include this only on x86-64.
#pragma once

#include <immintrin.h>

#include "common/reduce.h"

// Functions between these two are compiled for AVX2, and may be called only if cpu_has_avx2().
// A compiler flag would also apply to the headers' inline functions, whose AVX2 copies the linker
// could then give to every other file.
#ifdef __clang__
#define DITFUSE_BEGIN_AVX2 \
  _Pragma("clang attribute push(__attribute__((target(\"avx2,fma,f16c\"))), apply_to = function)")
#define DITFUSE_END_AVX2 _Pragma("clang attribute pop")
#else
#define DITFUSE_BEGIN_AVX2 _Pragma("GCC push_options") _Pragma("GCC target(\"avx2,fma,f16c\")")
#define DITFUSE_END_AVX2 _Pragma("GCC pop_options")
#endif

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {

inline constexpr int kLanes = 32;

struct Lanes {
  __m256 a, b, c, d;

  Lanes(__m256 first, __m256 second, __m256 third, __m256 fourth)
      : a(first), b(second), c(third), d(fourth) {}
  // GCC may send a trivial copy through memory in 16-byte pieces, which stalls the next load.
  Lanes(const Lanes& other) : Lanes(other.a, other.b, other.c, other.d) {}
  Lanes& operator=(const Lanes& other) {
    a = other.a, b = other.b, c = other.c, d = other.d;
    return *this;
  }
};

template <class F, class... Inputs>
inline Lanes each_vector(F f, const Inputs&... x) {
  return {f(x.a...), f(x.b...), f(x.c...), f(x.d...)};
}

inline Lanes broadcast(float value) {
  const __m256 all = _mm256_set1_ps(value);
  return {all, all, all, all};
}

inline Lanes load_lanes(const float* from) {
  return {_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8), _mm256_loadu_ps(from + 16),
          _mm256_loadu_ps(from + 24)};
}

inline void store_lanes(float* to, const Lanes& x) {
  _mm256_storeu_ps(to, x.a);
  _mm256_storeu_ps(to + 8, x.b);
  _mm256_storeu_ps(to + 16, x.c);
  _mm256_storeu_ps(to + 24, x.d);
}

inline Lanes operator-(const Lanes& x) { return {-x.a, -x.b, -x.c, -x.d}; }

inline Lanes operator+(const Lanes& x, const Lanes& y) {
  return {x.a + y.a, x.b + y.b, x.c + y.c, x.d + y.d};
}

inline Lanes operator-(const Lanes& x, const Lanes& y) {
  return {x.a - y.a, x.b - y.b, x.c - y.c, x.d - y.d};
}

inline Lanes operator*(const Lanes& x, const Lanes& y) {
  return {x.a * y.a, x.b * y.b, x.c * y.c, x.d * y.d};
}

inline Lanes operator/(const Lanes& x, const Lanes& y) {
  return {x.a / y.a, x.b / y.b, x.c / y.c, x.d / y.d};
}

inline Lanes fma(const Lanes& x, const Lanes& y, const Lanes& z) {
  return {_mm256_fmadd_ps(x.a, y.a, z.a), _mm256_fmadd_ps(x.b, y.b, z.b),
          _mm256_fmadd_ps(x.c, y.c, z.c), _mm256_fmadd_ps(x.d, y.d, z.d)};
}

// As with the instructions, these two give y unless the comparison holds, so y for a NaN.
inline Lanes min(const Lanes& x, const Lanes& y) {
  return each_vector([&](__m256 p, __m256 q) { return _mm256_min_ps(p, q); }, x, y);
}

inline Lanes max(const Lanes& x, const Lanes& y) {
  return each_vector([&](__m256 p, __m256 q) { return _mm256_max_ps(p, q); }, x, y);
}

// Returns a mask, which has all bits set in the lanes where the comparison holds.
inline Lanes operator<(const Lanes& x, const Lanes& y) {
  return each_vector([&](__m256 p, __m256 q) { return _mm256_cmp_ps(p, q, _CMP_LT_OQ); }, x, y);
}

inline Lanes where(const Lanes& mask, const Lanes& yes, const Lanes& no) {
  return each_vector([&](__m256 m, __m256 p, __m256 q) { return _mm256_blendv_ps(q, p, m); }, mask,
                     yes, no);
}

inline Lanes zero_where(const Lanes& mask, const Lanes& x) {
  return each_vector([&](__m256 m, __m256 p) { return _mm256_andnot_ps(m, p); }, mask, x);
}

inline Lanes abs(const Lanes& x) { return zero_where(broadcast(-0.0f), x); }

// 0, 1, 2 and so on.
inline Lanes lane_numbers() {
  const __m256 first = _mm256_setr_ps(0, 1, 2, 3, 4, 5, 6, 7);
  return {first, first + 8.0f, first + 16.0f, first + 24.0f};
}

// Splits 64 consecutive floats into those at even and at odd positions.
inline Pair<Lanes> deinterleave(const Lanes& low, const Lanes& high) {
  const auto ordered = [&](__m256 v) {
    return _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(v), _MM_SHUFFLE(3, 1, 2, 0)));
  };
  const auto even = [&](__m256 x, __m256 y) { return ordered(_mm256_shuffle_ps(x, y, 0x88)); };
  const auto odd = [&](__m256 x, __m256 y) { return ordered(_mm256_shuffle_ps(x, y, 0xdd)); };
  const Lanes x{low.a, low.c, high.a, high.c}, y{low.b, low.d, high.b, high.d};
  return {each_vector(even, x, y), each_vector(odd, x, y)};
}

// The inverse of deinterleave.
inline Pair<Lanes> interleave(const Lanes& even, const Lanes& odd) {
  const Lanes p =
      each_vector([&](__m256 x, __m256 y) { return _mm256_unpacklo_ps(x, y); }, even, odd);
  const Lanes q =
      each_vector([&](__m256 x, __m256 y) { return _mm256_unpackhi_ps(x, y); }, even, odd);
  const Lanes low =
      each_vector([&](__m256 x, __m256 y) { return _mm256_permute2f128_ps(x, y, 0x20); }, p, q);
  const Lanes high =
      each_vector([&](__m256 x, __m256 y) { return _mm256_permute2f128_ps(x, y, 0x31); }, p, q);
  return {{low.a, high.a, low.b, high.b}, {low.c, high.c, low.d, high.d}};
}

// Adds in the same tree as CpuTile::reduce.
inline float sum_lanes(const Lanes& x) {
  const __m256 eight = (x.a + x.b) + (x.c + x.d);
  const __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
  const __m128 two = four + _mm_movehdup_ps(four);
  return _mm_cvtss_f32(two + _mm_movehl_ps(two, two));
}

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
