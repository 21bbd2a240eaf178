// Elementary functions that are cheap on CUDA and vectorise on the CPU. The polynomials are minimax
// fits; each states its range and its error before rounding.
#pragma once

#include "common/dtype.h"

namespace ditfuse {

// first + x * (second + x * (...))
template <class... Rest>
DITFUSE_HOST_DEVICE float polynomial(float x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return first;
  } else {
    return fmaf(polynomial(x, rest...), x, first);
  }
}

// Adding this rounds a float below 2^22 to an integer, and leaves that in the low bits of the sum.
inline constexpr float kRounder = 12582912.0f;

// 2^x to two ulps; 0 where the result would be subnormal.
DITFUSE_HOST_DEVICE float power_of_two(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  const float shifted = x + kRounder;
  // On [-1/2, 1/2], to 2e-9.
  const float fraction = polynomial(x - (shifted - kRounder), 1.0f, 0.693147182f, 0.240226477f,
                                    0.0555033237f, 0.00961843692f, 0.00133988785f, 0.000153533721f);
  const float scaled = fraction * bit_cast<float>((bit_cast<uint32_t>(shifted) + 127u) << 23);
  const uint32_t floored = select_bits(x < -126.0f, 0u, bit_cast<uint32_t>(scaled));
  return bit_cast<float>(select_bits(x > 127.0f, 0x7f800000u, floored));
#endif
}

// 1 / x to one ulp; 0 where the result would be subnormal.
DITFUSE_HOST_DEVICE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return 1.0f / x;
#endif
}

struct SineCosine {
  float sine;
  float cosine;
};

// The angle is in turns (units of 2 pi). Whole turns are removed in float64, which keeps large
// angles accurate.
DITFUSE_HOST_DEVICE SineCosine sine_cosine(double turns) {
  const float quarters = 4.0f * static_cast<float>(turns - rint(turns));
  const float shifted = quarters + kRounder;
  const uint32_t quadrant = bit_cast<uint32_t>(shifted);
  const float r = quarters - (shifted - kRounder);
  // sin and cos of r * pi/2 on [-1/2, 1/2], to 4e-9 of their values.
  const auto sine = bit_cast<uint32_t>(
      r * polynomial(r * r, 1.57079637f, -0.64596343f, 0.079680033f, -0.0046016546f));
  const auto cosine = bit_cast<uint32_t>(
      polynomial(r * r, 1.0f, -1.23370051f, 0.253669232f, -0.0208602883f, 0.000904021261f));
  const bool swapped = quadrant & 1u;
  return {bit_cast<float>(select_bits(swapped, cosine, sine) ^ (quadrant & 2u) << 30),
          bit_cast<float>(select_bits(swapped, sine, cosine) ^ ((quadrant + 1u) & 2u) << 30)};
}

}  // namespace ditfuse
