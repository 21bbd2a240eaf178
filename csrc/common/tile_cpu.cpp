#include "common/tile_cpu.h"

#include "common/cpu.h"

#ifdef __x86_64__
#include "common/lane_dtypes_cpu.h"
#endif

namespace ditfuse {
namespace {

// These convert whole vectors, in fewer instructions than the compiler generates. They return how
// many values they converted, and leave the tail to the caller.
#ifdef __x86_64__
DITFUSE_BEGIN_AVX2
template <class T>
int load_vectors(const T* from, float* to, int count) {
  int i = 0;
  for (; i + avx2::kLanes <= count; i += avx2::kLanes)
    avx2::store_lanes(to + i, avx2::load_lanes(from + i));
  for (; i + 8 <= count; i += 8) avx2::store_vector(to + i, avx2::load_vector(from + i));
  return i;
}

template <class T>
int store_vectors(const float* from, T* to, int count) {
  int i = 0;
  for (; i + avx2::kLanes <= count; i += avx2::kLanes)
    avx2::store_lanes(to + i, avx2::load_lanes(from + i));
  for (; i + 8 <= count; i += 8) avx2::store_vector(to + i, avx2::load_vector(from + i));
  return i;
}

int round_vectors(DType dtype, float* values, int count) {
  int i = 0;
  for (; i + avx2::kLanes <= count; i += avx2::kLanes)
    avx2::store_lanes(values + i, avx2::round_lanes(dtype, avx2::load_lanes(values + i)));
  return i;
}

int store_fp8_vectors(const float* from, char* to, int count) {
  int i = 0;
  for (; i + avx2::kLanes <= count; i += avx2::kLanes)
    avx2::store_fp8_lanes(to + i, avx2::load_lanes(from + i));
  return i;
}
DITFUSE_END_AVX2
#else
int load_vectors(const void*, float*, int) { return 0; }
int store_vectors(const float*, void*, int) { return 0; }
int round_vectors(DType, float*, int) { return 0; }
int store_fp8_vectors(const float*, char*, int) { return 0; }
#endif

// Returns convert(elements) if the span can be converted in vectors, and otherwise 0.
template <class Convert>
int convert_vectors(const Span& span, Convert convert) {
  int done = 0;
  with_float_type(span.dtype, [&](auto type) {
    if (span.stride == sizeof type && cpu_has_avx2())
      done = convert(reinterpret_cast<decltype(type)*>(span.data));
  });
  return done;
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
  const int done = convert_vectors(from, [&](auto* data) { return load_vectors(data, to, count); });
  if (done == count) return;
  each_element(from, done, count, [to](int64_t i, auto element) { to[i] = to_float(element); });
}

void store_floats(const float* from, const Span& to, int count) {
  const int done =
      convert_vectors(to, [&](auto* data) { return store_vectors(from, data, count); });
  if (done == count) return;
  each_element(to, done, count, [from](int64_t i, auto& element) {
    element = from_float<std::decay_t<decltype(element)>>(from[i]);
  });
}

void round_floats(DType dtype, float* values, int count) {
  if (dtype == DType::kFloat32) return;
  const int done = cpu_has_avx2() ? round_vectors(dtype, values, count) : 0;
  with_float_type(dtype, [&](auto type) {
    for (int i = done; i < count; ++i) values[i] = to_float(from_float<decltype(type)>(values[i]));
  });
}

void store_fp8s(const float* from, char* to, int count) {
  const int done = cpu_has_avx2() ? store_fp8_vectors(from, to, count) : 0;
  for (int i = done; i < count; ++i) to[i] = static_cast<char>(to_fp8(from[i]));
}

// Magnitudes are ordered as their bits are, with NaN last, and an integer maximum vectorises.
float largest_magnitude(const float* values, int count) {
  int32_t result = 0;
  with_best_instructions([&] {
    int32_t largest = 0;
    for (int i = 0; i < count; ++i)
      largest = std::max(largest, bit_cast<int32_t>(fabsf(values[i])));
    result = largest;
  });
  return bit_cast<float>(result);
}

}  // namespace ditfuse
