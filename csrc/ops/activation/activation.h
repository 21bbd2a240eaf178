// out = f(a) or f(a) * b, in float32, rounded once. The error of f(a) is a few times 2^-23 |a|.
#pragma once

#include <string>

#include "common/math.h"
#include "common/stream.h"
#include "common/tile.h"

namespace ditfuse {

DITFUSE_SHARED float sigmoid(float x) { return reciprocal(1.0f + power_of_two(-1.44269504f * x)); }
DITFUSE_SHARED float silu(float x) { return x * sigmoid(x); }

// (1 + tanh u) / 2 = 1 / (1 + e^-2u), which does not cancel for negative x.
DITFUSE_SHARED float gelu_tanh_gate(float x) {
  return reciprocal(1.0f + power_of_two(x * fmaf(x * x, -0.10294324f, -2.3022082f)));
}
DITFUSE_SHARED float gelu_tanh(float x) { return x * gelu_tanh_gate(x); }

DITFUSE_SHARED float tail_distance(float x) { return fabsf(x) < 14.0f ? fabsf(x) : 14.0f; }

// Φ(-t) on [0, 14], to 5e-8, and to 1.5% of its value far out in the tail.
DITFUSE_SHARED float normal_tail(float t) {
  return power_of_two(polynomial(
      t, -1.0f, -1.15110898f, -0.459165096f, -0.0526505709f, 0.00730983028f, -0.000333376956f,
      -0.000107339918f, 2.54651386e-05f, -2.48205242e-06f, 1.17384808e-07f, -2.19506635e-09f));
}

// x Φ(x) = max(x, 0) - |x| Φ(-|x|), at half the instructions of erf and without its cancellation.
DITFUSE_SHARED float gelu_exact(float x) {
  const float t = tail_distance(x);
  return fmaf(-t, normal_tail(t), x < 0.0f ? 0.0f : x);
}

struct Activation {
  enum class Kind : uint8_t { kSilu, kGeluTanh, kGeluExact };

  int64_t rows;
  int64_t width;
  Kind kind;
  Operand a, b, out;

  bool packable(int count) const { return ditfuse::packable(count, width, {&a, &b, &out}); }
};

template <bool kGated>
struct ActivationProgram : Activation {
  static std::string name() { return kGated ? "gated_activation" : "activation"; }

  template <class Tile, class Inputs>
  DITFUSE_SHARED void activate(const Tile& tile, const Inputs& x, typename Tile::Values& y) const {
    if (kGated && kind == Kind::kSilu) {
      tile.each([&](int i) { y[i] = silu(x[i]); });
    } else if (kind == Kind::kGeluTanh) {
      tile.each([&](int i) { y[i] = gelu_tanh(x[i]); });
    } else {
      tile.each([&](int i) { y[i] = gelu_exact(x[i]); });
    }
  }

  struct Row {
    Span a, b, out;
  };

  template <class Tile>
  DITFUSE_SHARED Row prepare(const Tile&, uint32_t r) const {
    return {a.row(r), kGated ? b.row(r) : Span{}, out.row(r)};
  }

  template <class Tile>
  DITFUSE_SHARED void operator()(const Tile& tile, const Row& row) const {
    typename Tile::Values values;
    const auto inputs = tile.fetch(row.a);
    if constexpr (kGated) {
      const auto factors = tile.fetch(row.b);
      activate(tile, inputs, values);
      tile.each([&](int i) { values[i] *= factors[i]; });
    } else {
      activate(tile, inputs, values);
    }
    tile.store(row.out, values);
  }
};

void run_cpu(const Activation& op);
void run_cuda(const Activation& op, const Stream& stream);

}  // namespace ditfuse
