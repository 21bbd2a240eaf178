#include "common/tile_cpu.h"

#include "common/cpu.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace ditfuse {
namespace {

// These convert whole groups of eight float16 values in hardware, and return how many they did.
#ifdef __x86_64__
[[gnu::target("avx2,f16c")]] int widen_halves(const char* from, float* to, int count) {
  int i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + 2 * i));
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
  }
  return i;
}

[[gnu::target("avx2,f16c")]] int narrow_halves(const float* from, char* to, int count) {
  int i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + 2 * i), halves);
  }
  return i;
}
#else
int widen_halves(const char*, float*, int) { return 0; }
int narrow_halves(const float*, char*, int) { return 0; }
#endif

bool hardware_converts(const Span& span) {
  return span.dtype == DType::kFloat16 && span.step == sizeof(Half) && cpu_has_avx2();
}

// Calls f(i, element) for i in [begin, end); common strides are constants, so that it vectorises.
template <class F>
void each_element(const Span& span, int begin, int end, const F& f) {
  with_best_instructions([&] {
    with_float_type(span.dtype, [&](auto type) {
      using T = decltype(type);
      T* const elements = reinterpret_cast<T*>(span.data);
      const auto loop = [&](auto stride) {
        for (int64_t i = begin; i < end; ++i) f(i, elements[i * stride]);
      };
      const int64_t stride = span.step / static_cast<int64_t>(sizeof(T));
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

CpuTile::Values CpuTile::fetch(const Span& row) const {
  Values values;
  float* const to = values.values;
  const Span span = row.from(begin_);
  const int done = hardware_converts(span) ? widen_halves(span.data, to, count_) : 0;
  each_element(span, done, count_, [to](int64_t i, auto element) { to[i] = widen(element); });
  return values;
}

void CpuTile::store(const Span& row, const Values& values) const {
  const float* const from = values.values;
  const Span span = row.from(begin_);
  const int done = hardware_converts(span) ? narrow_halves(from, span.data, count_) : 0;
  each_element(span, done, count_, [from](int64_t i, auto& element) {
    element = narrow<std::decay_t<decltype(element)>>(from[i]);
  });
}

}  // namespace ditfuse
