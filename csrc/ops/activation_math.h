// The activation functions and their derivatives, in float32. The error of f(x) is a few times
// 2^-23 |x|.
#pragma once

#include "common/math.h"

namespace ditfuse {

// The derivative of x s, where s is a logistic function whose argument changes at `rate`:
// s + x s (1 - s) rate.
DITFUSE_HOST_DEVICE float logistic_product_derivative(float x, float s, float rate) {
  return fmaf(x * fmaf(-s, s, s), rate, s);
}

struct Silu {
  static DITFUSE_HOST_DEVICE float sigmoid(float x) {
    return reciprocal(1.0f + power_of_two(-1.44269504f * x));
  }
  static DITFUSE_HOST_DEVICE float value(float x) { return x * sigmoid(x); }
  static DITFUSE_HOST_DEVICE float derivative(float x) {
    return logistic_product_derivative(x, sigmoid(x), 1.0f);
  }
};

struct GeluTanh {
  // (1 + tanh u) / 2 with u = sqrt(2 / pi) (x + 0.044715 x^3). It is computed as 1 / (1 + e^-2u),
  // which does not cancel for negative x.
  static DITFUSE_HOST_DEVICE float gate(float x) {
    return reciprocal(1.0f + power_of_two(x * fmaf(x * x, -0.10294324f, -2.3022082f)));
  }
  static DITFUSE_HOST_DEVICE float value(float x) { return x * gate(x); }
  static DITFUSE_HOST_DEVICE float derivative(float x) {
    // For large |x|, s (1 - s) is 0. The clamp keeps the rate finite, so that the product is not
    // NaN.
    const float square = x * x < 400.0f ? x * x : 400.0f;
    return logistic_product_derivative(x, gate(x), fmaf(square, 0.21406445f, 1.59576912f));
  }
};

// Φ and φ are the normal distribution's cumulative function and density.
struct GeluExact {
  static DITFUSE_HOST_DEVICE float clamped_abs(float x) {
    return fabsf(x) < 14.0f ? fabsf(x) : 14.0f;
  }

  // Φ(-t) for t in [0, 14]. Its absolute error is 5e-8, and its relative error far out is 1.5%.
  static DITFUSE_HOST_DEVICE float tail(float t) {
    return power_of_two(polynomial(
        t, -1.0f, -1.15110898f, -0.459165096f, -0.0526505709f, 0.00730983028f, -0.000333376956f,
        -0.000107339918f, 2.54651386e-05f, -2.48205242e-06f, 1.17384808e-07f, -2.19506635e-09f));
  }

  // x Φ(x) = max(x, 0) - |x| Φ(-|x|). This takes half the instructions of erf, and does not cancel
  // for negative x as 1 + erf does.
  static DITFUSE_HOST_DEVICE float value(float x) {
    const float t = clamped_abs(x);
    return fmaf(-t, tail(t), x < 0.0f ? 0.0f : x);
  }

  // Φ(x) + x φ(x)
  static DITFUSE_HOST_DEVICE float derivative(float x) {
    const float lower = tail(clamped_abs(x));
    const float density = 0.39894228f * power_of_two(-0.72134752f * x * x);
    return fmaf(x, density, x < 0.0f ? lower : 1.0f - lower);
  }
};

enum class ActivationKind : uint8_t { kSilu, kGeluTanh, kGeluExact };

inline ActivationKind gelu_kind(bool tanh) {
  return tanh ? ActivationKind::kGeluTanh : ActivationKind::kGeluExact;
}

// Calls f with one of the three structs above. A program that is never given kSilu can leave its
// code out of the kernel.
template <bool kWithSilu, class F>
DITFUSE_HOST_DEVICE void with_activation(ActivationKind kind, F&& f) {
  if (kWithSilu && kind == ActivationKind::kSilu) {
    f(Silu{});
  } else if (kind == ActivationKind::kGeluTanh) {
    f(GeluTanh{});
  } else {
    f(GeluExact{});
  }
}

}  // namespace ditfuse
