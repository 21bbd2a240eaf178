#include "common/tile_cpu.h"

#include "common/cpu.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace ditfuse {
namespace {

// These convert 16-bit values a vector at a time, with the same results as to_float and from_float
// but in fewer instructions than the compiler generates. They return how many values they
// converted, and leave the tail to the caller.
#ifdef __x86_64__
[[gnu::target("avx2,f16c")]] int load_vectors(const Span& from, float* to, int count) {
  const auto* const groups = reinterpret_cast<const __m128i*>(from.data);
  const int eights = count / 8;
  if (from.dtype == DType::kFloat16) {
    for (int i = 0; i < eights; ++i) {
      _mm256_storeu_ps(to + 8 * i, _mm256_cvtph_ps(_mm_loadu_si128(groups + i)));
    }
  } else {
    for (int i = 0; i < eights; ++i) {
      const __m256i low = _mm256_cvtepu16_epi32(_mm_loadu_si128(groups + i));
      _mm256_storeu_ps(to + 8 * i, _mm256_castsi256_ps(_mm256_slli_epi32(low, 16)));
    }
  }
  return 8 * eights;
}

[[gnu::target("avx2")]] __m256i bfloat16_bits(__m256 values) {
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i sum = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
  const __m256i nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
  return _mm256_blendv_epi8(_mm256_srli_epi32(sum, 16), _mm256_set1_epi32(0x7fc0), nan);
}

[[gnu::target("avx2,f16c")]] int store_vectors(const float* from, const Span& to, int count) {
  char* const data = to.data;
  int i = 0;
  if (to.dtype == DType::kFloat16) {
    for (; i + 8 <= count; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(data + 2 * i), halves);
    }
  } else {
    for (; i + 16 <= count; i += 16) {
      // The pack instruction interleaves its two operands in blocks of four; the permute undoes
      // that.
      const __m256i mixed = _mm256_packus_epi32(bfloat16_bits(_mm256_loadu_ps(from + i)),
                                                bfloat16_bits(_mm256_loadu_ps(from + i + 8)));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(data + 2 * i),
                          _mm256_permute4x64_epi64(mixed, _MM_SHUFFLE(3, 1, 2, 0)));
    }
  }
  return i;
}
#else
int load_vectors(const Span&, float*, int) { return 0; }
int store_vectors(const float*, const Span&, int) { return 0; }
#endif

bool has_vector_path(const Span& span) {
  return span.dtype != DType::kFloat32 && span.stride == sizeof(uint16_t) && cpu_has_avx2();
}

// Calls f(i, element) for i in [begin, end). Strides of 1 and 2 are made compile-time constants, so
// that those loops vectorise.
template <class F>
void each_element(const Span& span, int begin, int end, const F& f) {
  with_best_instructions([&] {
    with_float_type(span.dtype, [&](auto type) {
      using T = decltype(type);
      T* const elements = reinterpret_cast<T*>(span.data);
      const auto loop = [&](auto stride) {
        for (int64_t i = begin; i < end; ++i) f(i, elements[i * stride]);
      };
      const int64_t stride = span.stride / static_cast<int64_t>(sizeof(T));
      if (stride == 1) {
        loop(std::integral_constant<int64_t, 1>{});
      } else if (stride == 2) {
        loop(std::integral_constant<int64_t, 2>{});
      } else {
        loop(stride);
      }
    });
  });
}

}  // namespace

void load_floats(const Span& from, float* to, int count) {
  const int done = has_vector_path(from) ? load_vectors(from, to, count) : 0;
  if (done == count) return;
  each_element(from, done, count, [to](int64_t i, auto element) { to[i] = to_float(element); });
}

void store_floats(const float* from, const Span& to, int count) {
  const int done = has_vector_path(to) ? store_vectors(from, to, count) : 0;
  if (done == count) return;
  each_element(to, done, count, [from](int64_t i, auto& element) {
    element = from_float<std::decay_t<decltype(element)>>(from[i]);
  });
}

}  // namespace ditfuse
