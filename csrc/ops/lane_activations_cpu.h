// The functions of activation_math.h for Lanes, with the same bits. A compiler that vectorises
// those finishes one vector's polynomial before it starts the next, and so waits for every FMA.
#pragma once

#include "common/lanes_cpu.h"
#include "ops/activation_math.h"

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {

// first + x * (second + x * (...))
template <class... Rest>
inline Lanes polynomial(const Lanes& x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return broadcast(first);
  } else {
    return fma(polynomial(x, rest...), x, broadcast(first));
  }
}

// 2^x for x in [-126, 127]. For a NaN it may return a number, but every function below also uses
// its argument directly, and so still gives NaN.
inline Lanes normal_power_of_two(const Lanes& x) {
  const Lanes shifted = x + broadcast(kRounder);
  const Lanes fraction =
      polynomial(x - (shifted - broadcast(kRounder)), 1.0f, 0.693147182f, 0.240226477f,
                 0.0555033237f, 0.00961843692f, 0.00133988785f, 0.000153533721f);
  const auto add_to_exponent = [&](__m256 value, __m256 integer) {
    return _mm256_castsi256_ps(_mm256_add_epi32(
        _mm256_castps_si256(value), _mm256_slli_epi32(_mm256_castps_si256(integer), 23)));
  };
  return each_vector(add_to_exponent, fraction, shifted);
}

// 2^x for x up to 127; 0 where the result would be subnormal.
inline Lanes small_power_of_two(const Lanes& x) {
  return zero_where(x < broadcast(-126.0f), normal_power_of_two(x));
}

// 1 + 2^x
inline Lanes logistic_denominator(const Lanes& x) {
  const Lanes power = normal_power_of_two(max(broadcast(-126.0f), x));
  return broadcast(1.0f) + where(broadcast(127.0f) < x, broadcast(INFINITY), power);
}

inline Lanes reciprocal(const Lanes& x) { return broadcast(1.0f) / x; }

inline Lanes logistic_product_derivative(const Lanes& x, const Lanes& s, const Lanes& rate) {
  return fma(x * fma(-s, s, s), rate, s);
}

inline Lanes sigmoid_denominator(const Lanes& x) {
  return logistic_denominator(broadcast(-1.44269504f) * x);
}

inline Lanes sigmoid(const Lanes& x) { return reciprocal(sigmoid_denominator(x)); }
inline Lanes value(Silu, const Lanes& x) { return x * sigmoid(x); }

inline Lanes derivative(Silu, const Lanes& x) {
  return logistic_product_derivative(x, sigmoid(x), broadcast(1.0f));
}

inline Lanes tanh_gate(const Lanes& x) {
  return reciprocal(logistic_denominator(x * polynomial(x * x, -2.3022082f, -0.10294324f)));
}

inline Lanes value(GeluTanh, const Lanes& x) { return x * tanh_gate(x); }

inline Lanes derivative(GeluTanh, const Lanes& x) {
  const Lanes s = tanh_gate(x), square = min(x * x, broadcast(400.0f));
  return logistic_product_derivative(x, s, polynomial(square, 1.59576912f, 0.21406445f));
}

inline Lanes clamped_abs(const Lanes& x) { return min(abs(x), broadcast(14.0f)); }

// The base-2 logarithm of the standard normal distribution's tail beyond |x|.
inline Lanes tail_exponent(const Lanes& x) {
  return polynomial(clamped_abs(x), -1.0f, -1.15110898f, -0.459165096f, -0.0526505709f,
                    0.00730983028f, -0.000333376956f, -0.000107339918f, 2.54651386e-05f,
                    -2.48205242e-06f, 1.17384808e-07f, -2.19506635e-09f);
}

// In these two, `exponent` is tail_exponent(x).
inline Lanes value(GeluExact, const Lanes& x, const Lanes& exponent) {
  return fma(-clamped_abs(x), small_power_of_two(exponent), max(broadcast(0.0f), x));
}

inline Lanes derivative(GeluExact, const Lanes& x, const Lanes& exponent) {
  const Lanes lower = small_power_of_two(exponent);
  const Lanes cumulative = where(x < broadcast(0.0f), lower, broadcast(1.0f) - lower);
  const Lanes density =
      broadcast(0.39894228f) * small_power_of_two(broadcast(-0.72134752f) * x * x);
  return fma(x, density, cumulative);
}

inline Lanes value(GeluExact f, const Lanes& x) { return value(f, x, tail_exponent(x)); }
inline Lanes derivative(GeluExact f, const Lanes& x) { return derivative(f, x, tail_exponent(x)); }

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
