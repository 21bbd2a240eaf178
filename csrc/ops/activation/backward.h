// grad_a = grad * b * f'(a) and grad_b = grad * f(a), in float32, each rounded once.
#pragma once

#include "ops/activation/activation.h"

namespace ditfuse {

// s + x s (1 - s) rate, the derivative of x s for a logistic s whose argument changes at `rate`.
DITFUSE_SHARED float logistic_product_slope(float x, float s, float rate) {
  return fmaf(x * fmaf(-s, s, s), rate, s);
}

DITFUSE_SHARED float silu_slope(float x) { return logistic_product_slope(x, sigmoid(x), 1.0f); }

DITFUSE_SHARED float gelu_tanh_slope(float x) {
  // Far out the gate is flat, and an infinite rate would turn its zero into NaN.
  const float square = x * x < 400.0f ? x * x : 400.0f;
  return logistic_product_slope(x, gelu_tanh_gate(x), fmaf(square, 0.21406445f, 1.59576912f));
}

// Φ(x) + x φ(x)
DITFUSE_SHARED float gelu_exact_slope(float x) {
  const float tail = normal_tail(tail_distance(x));
  const float density = 0.39894228f * power_of_two(-0.72134752f * x * x);
  return fmaf(x, density, x < 0.0f ? tail : 1.0f - tail);
}

// `out` is grad_a. Either result may be absent.
struct ActivationBackward : Activation {
  Operand grad, grad_b;

  bool packable(int count) const {
    return ditfuse::packable(count, width, {&a, &b, &out, &grad, &grad_b});
  }
};

template <bool kGated>
struct ActivationBackwardProgram : ActivationBackward {
  static std::string name() { return ActivationProgram<kGated>::name() + "_backward"; }

  template <class Tile>
  DITFUSE_SHARED uint32_t prepare(const Tile&, uint32_t row) const {
    return row;
  }

  template <class Tile>
  DITFUSE_SHARED void operator()(const Tile& tile, uint32_t row) const {
    const auto x = tile.fetch(a.row(row));
    const auto g = tile.fetch(grad.row(row));
    const auto factors = kGated ? tile.fetch(b.row(row)) : g;
    const auto with = [&](auto&& function, auto&& slope) {
      typename Tile::Values for_a, for_b;
      tile.each([&](int i) {
        for_a[i] = slope(x[i]) * (kGated ? g[i] * factors[i] : g[i]);
        if (kGated) for_b[i] = function(x[i]) * g[i];
      });
      if (out.present()) tile.store(out.row(row), for_a);
      if (kGated && grad_b.present()) tile.store(grad_b.row(row), for_b);
    };
    if (kGated && kind == Kind::kSilu) {
      with([](float v) { return silu(v); }, [](float v) { return silu_slope(v); });
    } else if (kind == Kind::kGeluTanh) {
      with([](float v) { return gelu_tanh(v); }, [](float v) { return gelu_tanh_slope(v); });
    } else {
      with([](float v) { return gelu_exact(v); }, [](float v) { return gelu_exact_slope(v); });
    }
  }
};

void run_cpu(const ActivationBackward& op);
void run_cuda(const ActivationBackward& op, const Stream& stream);

}  // namespace ditfuse
