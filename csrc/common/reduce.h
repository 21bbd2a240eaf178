// Reductions over a row, for both the CPU and CUDA. Every reduction combines its values in a fixed
// order, so its result is the same on every run.
#pragma once

#include <cmath>

#include "common/macros.h"

namespace ditfuse {

struct Sum {
  static constexpr float kIdentity = 0.0f;

  template <class A, class B>
  DITFUSE_HOST_DEVICE auto operator()(A a, B b) const {
    return a + b;
  }
};

// For magnitudes, whose sign bit is clear. It propagates NaN, as torch.amax does.
struct Max {
  static constexpr float kIdentity = 0.0f;

  template <class A, class B>
  DITFUSE_HOST_DEVICE auto operator()(A a, B b) const {
    return a > b || a != a ? a : b;
  }

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  DITFUSE_DEVICE float operator()(float a, float b) const {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
};

// Two sums that are reduced together, so that they share one barrier.
template <class Number>
struct Pair {
  Number first, second;
};

// Reduces a whole row, and gives the result to every thread of `group`. sweep(f) must call
// f(tile, values) for each of this thread's tiles. fold(value, partial) adds one value to a partial
// result, which lets it use an FMA; `op` then combines the partial results.
template <class Op, class Group, class Sweep, class Fold>
DITFUSE_HOST_DEVICE float reduce_row(Op op, Group& group, Sweep&& sweep, Fold&& fold) {
  typename Group::Total total = Op::kIdentity;
  sweep([&](const auto& tile, const auto& values) {
    total =
        op(total, tile.reduce(op, [&](int i, float partial) { return fold(values[i], partial); }));
  });
  return group.reduce(op, static_cast<float>(total));
}

}  // namespace ditfuse
