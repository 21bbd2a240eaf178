// Conversions between Lanes and consecutive elements. The results are those of to_float and
// from_float, except for a NaN's payload.
#pragma once

#include "common/fp8.h"
#include "common/lanes_cpu.h"

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {

inline __m128i load_16_bytes(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}

inline __m256 load_vector(const float* from) { return _mm256_loadu_ps(from); }
inline __m256 load_vector(const Half* from) { return _mm256_cvtph_ps(load_16_bytes(from)); }

// The load unit does the broadcast, which leaves one shuffle instead of a widening and a shift.
inline __m256 load_vector(const BFloat16* from) {
  const __m256i spread = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,  //
                                           -1, 0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e);
  return _mm256_castsi256_ps(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16_bytes(from)), spread));
}

template <class T>
inline Lanes load_lanes(const T* from) {
  return {load_vector(from), load_vector(from + 8), load_vector(from + 16), load_vector(from + 24)};
}

inline __m128i to_halves(__m256 x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

// Rounding to bfloat16 adds to the bits, which could carry a NaN's payload into its sign.
inline __m256 without_payload(__m256 x) {
  return _mm256_blendv_ps(x, _mm256_set1_ps(NAN), _mm256_cmp_ps(x, x, _CMP_UNORD_Q));
}

// NaNs are rare, so one test for all the lanes costs less than selecting in each.
inline Lanes without_payloads(const Lanes& x) {
  const __m256 found =
      _mm256_or_ps(_mm256_cmp_ps(x.a, x.b, _CMP_UNORD_Q), _mm256_cmp_ps(x.c, x.d, _CMP_UNORD_Q));
  if (__builtin_expect(_mm256_movemask_ps(found) == 0, 1)) return x;
  return each_vector([&](__m256 v) { return without_payload(v); }, x);
}

// Rounds 16 floats without payloads. Their halves are separated first, so that each step of the
// rounding serves all of them.
inline __m256i to_bfloat16s(__m256 x, __m256 y) {
  const __m256i separate =
      _mm256_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15,  //
                       0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  const __m256i of_x = _mm256_shuffle_epi8(_mm256_castps_si256(x), separate);
  const __m256i of_y = _mm256_shuffle_epi8(_mm256_castps_si256(y), separate);
  const __m256i low = _mm256_unpacklo_epi64(of_x, of_y), high = _mm256_unpackhi_epi64(of_x, of_y);
  // The average is (low + 0x7fff + odd) / 2, whose top bit is the carry into the high half.
  const __m256i odd = _mm256_and_si256(high, _mm256_set1_epi16(1));
  const __m256i average = _mm256_avg_epu16(low, _mm256_or_si256(odd, _mm256_set1_epi16(0x7ffe)));
  const __m256i rounded = _mm256_add_epi16(high, _mm256_srli_epi16(average, 15));
  return _mm256_permute4x64_epi64(rounded, _MM_SHUFFLE(3, 1, 2, 0));
}

inline void store_vector(float* to, __m256 x) { _mm256_storeu_ps(to, x); }

inline void store_vector(Half* to, __m256 x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), to_halves(x));
}

inline void store_vector(BFloat16* to, __m256 values) {
  const __m256 x = without_payload(values);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_castsi256_si128(to_bfloat16s(x, x)));
}

inline void store_lanes(Half* to, const Lanes& x) {
  store_vector(to, x.a);
  store_vector(to + 8, x.b);
  store_vector(to + 16, x.c);
  store_vector(to + 24, x.d);
}

inline void store_lanes(BFloat16* to, const Lanes& values) {
  auto* const groups = reinterpret_cast<__m256i*>(to);
  const Lanes x = without_payloads(values);
  _mm256_storeu_si256(groups, to_bfloat16s(x.a, x.b));
  _mm256_storeu_si256(groups + 1, to_bfloat16s(x.c, x.d));
}

// These two touch only the first `count` elements. The other lanes load as 0.
template <class T>
inline Lanes load_first_lanes(const T* from, int count) {
  const auto load = [&](int first) {
    if (first + 8 <= count) return load_vector(from + first);
    // Each element is shifted in, because a vector load of values that were just stored one by one
    // would stall.
    __m256 vector = _mm256_setzero_ps();
    for (int i = count - 1; i >= first; --i) {
      const __m256 up = _mm256_permutevar8x32_ps(vector, _mm256_setr_epi32(0, 0, 1, 2, 3, 4, 5, 6));
      vector = _mm256_blend_ps(up, _mm256_set1_ps(to_float(from[i])), 1);
    }
    return vector;
  };
  return {load(0), load(8), load(16), load(24)};
}

template <class T>
inline void store_first_lanes(T* to, const Lanes& values, int count) {
  const auto store = [&](int first, __m256 vector) {
    if (first + 8 <= count) return store_vector(to + first, vector);
    if (first >= count) return;
    T elements[8];
    store_vector(elements, vector);
    for (int i = 0; i < 8; ++i) {
      if (first + i < count) to[first + i] = elements[i];
    }
  };
  store(0, values.a), store(8, values.b), store(16, values.c), store(24, values.d);
}

// The steps are those of to_fp8. The results are 32-bit, and the sign is still to be added.
inline __m256i to_fp8_magnitudes(__m256 x) {
  const __m256 size =
      _mm256_min_ps(_mm256_set1_ps(kFp8Max), _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x));
  const __m256i bits = _mm256_castps_si256(size);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 20), _mm256_set1_epi32(1));
  const __m256i normal = _mm256_srli_epi32(
      _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7ffff - (120 << 23))), odd), 20);
  const __m256 rounder = _mm256_set1_ps(0x1p14f);
  const __m256i subnormal =
      _mm256_sub_epi32(_mm256_castps_si256(size + rounder), _mm256_castps_si256(rounder));
  const __m256 is_subnormal = _mm256_cmp_ps(size, _mm256_set1_ps(0x1p-6f), _CMP_LT_OQ);
  return _mm256_blendv_epi8(normal, subnormal, _mm256_castps_si256(is_subnormal));
}

inline void store_fp8_lanes(char* to, const Lanes& values) {
  const auto to_bytes = [&](__m256i a, __m256i b, __m256i c, __m256i d) {
    return _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
  };
  // Packing saturates, which keeps each sign and makes a NaN's large magnitude 0x7f.
  const Lanes x = without_payloads(values);
  const __m256i signs = to_bytes(_mm256_castps_si256(x.a), _mm256_castps_si256(x.b),
                                 _mm256_castps_si256(x.c), _mm256_castps_si256(x.d));
  const __m256i magnitudes = to_bytes(to_fp8_magnitudes(x.a), to_fp8_magnitudes(x.b),
                                      to_fp8_magnitudes(x.c), to_fp8_magnitudes(x.d));
  const __m256i bytes =
      _mm256_or_si256(magnitudes, _mm256_and_si256(signs, _mm256_set1_epi8(-0x80)));
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permutevar8x32_epi32(bytes, order));
}

inline Lanes round_lanes(DType dtype, const Lanes& x) {
  if (dtype == DType::kFloat32) return x;
  if (dtype == DType::kFloat16)
    return each_vector([&](__m256 v) { return _mm256_cvtph_ps(to_halves(v)); }, x);
  const auto round = [&](__m256 v) {
    const __m256i bits = _mm256_castps_si256(v);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i sum = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
    return _mm256_castsi256_ps(_mm256_and_si256(sum, _mm256_set1_epi32(-0x10000)));
  };
  return each_vector(round, without_payloads(x));
}

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
