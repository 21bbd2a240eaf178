// The arithmetic of layer norm and RMS norm, forward and backward. Every op that normalises uses
// it, and so rounds in the same places. `centered` is true for layer norm.
#pragma once

#include "common/reduce.h"

namespace ditfuse {

struct NormStats {
  float mean;  // 0 for RMS norm
  float rstd;  // 1 / sqrt(variance + eps)

  DITFUSE_HOST_DEVICE float normalize(float value) const { return (value - mean) * rstd; }
};

// value * (1 + scale), with one rounding.
DITFUSE_HOST_DEVICE float apply_scale(float value, float scale) {
  return fmaf(value, scale, value);
}

// Turns the sums over `count` values into NormStats.
struct NormConstants {
  float count;
  float inverse_count;
  float eps;

  static NormConstants of(int64_t count, double eps) {
    return {static_cast<float>(count), static_cast<float>(1.0 / static_cast<double>(count)),
            static_cast<float>(eps)};
  }

  // sum / count, as a multiplication and one Newton step. The step makes the quotient exact
  // whenever it is representable, so that a constant row is centred to exactly zero.
  DITFUSE_HOST_DEVICE float mean(float sum) const {
    const float estimate = sum * inverse_count;
    return fmaf(fmaf(-estimate, count, sum), inverse_count, estimate);
  }

  DITFUSE_HOST_DEVICE float rstd(float sum_of_squares) const {
    const float variance = fmaf(sum_of_squares, inverse_count, eps);
#ifdef __CUDA_ARCH__
    return rsqrtf(variance);
#else
    return 1.0f / sqrtf(variance);
#endif
  }
};

DITFUSE_HOST_DEVICE float add_square(float value, float mean, float partial) {
  return fmaf(value - mean, value - mean, partial);
}

// sweep(f) must call f(tile, values) for each of this thread's tiles. The variance is taken about
// the mean in a second sweep, because E[x²] - mean² loses precision when the mean is large.
template <class Group, class Sweep>
DITFUSE_HOST_DEVICE NormStats compute_norm_stats(Group& group, const NormConstants& constants,
                                                 bool centered, Sweep&& sweep) {
  const auto sum = [&](auto&& fold) { return reduce_row(Sum{}, group, sweep, fold); };
  float mean = 0.0f;
  if (centered)
    mean = constants.mean(sum([](float value, float partial) { return partial + value; }));
  const float squares =
      sum([&](float value, float partial) { return add_square(value, mean, partial); });
  return {mean, constants.rstd(squares)};
}

// With n the normalised row and u the gradient with respect to n, the input's gradient is
//   (u - mean(u) - n * mean(u * n)) * rstd,
// where RMS norm leaves out mean(u).
struct NormGradStats {
  NormStats forward;
  float mean_u;
  float mean_un;

  // rstd is applied last. Applied to each term, a large rstd would magnify the rounding errors of
  // terms that then cancel.
  DITFUSE_HOST_DEVICE float input_gradient(float n, float u) const {
    return fmaf(-n, mean_un, u - mean_u) * forward.rstd;
  }
};

// sweep(f) must call f(tile, inputs, u) for each of this thread's tiles. The forward saves no
// statistics: they are recomputed here, in the same reductions as the gradient's.
template <class Group, class Sweep>
DITFUSE_HOST_DEVICE NormGradStats compute_norm_grad_stats(Group& group,
                                                          const NormConstants& constants,
                                                          bool centered, Sweep&& sweep) {
  const auto sum = [&](auto&& first, auto&& second) {
    Pair<typename Group::Total> total{0, 0};
    sweep([&](const auto& tile, const auto& h, const auto& u) {
      total.first += tile.reduce(Sum{}, [&](int i, float partial) { return first(h[i], partial); });
      total.second +=
          tile.reduce(Sum{}, [&](int i, float partial) { return second(h[i], u[i], partial); });
    });
    return group.sum({static_cast<float>(total.first), static_cast<float>(total.second)});
  };
  float mean = 0.0f, mean_u = 0.0f;
  if (centered) {
    const Pair<float> sums = sum([](float h, float partial) { return partial + h; },
                                 [](float, float u, float partial) { return partial + u; });
    mean = constants.mean(sums.first);
    mean_u = constants.mean(sums.second);
  }
  const Pair<float> sums =
      sum([&](float h, float partial) { return add_square(h, mean, partial); },
          [&](float h, float u, float partial) { return fmaf(h - mean, u, partial); });
  const float rstd = constants.rstd(sums.first);
  return {{mean, rstd}, mean_u, sums.second * rstd * constants.inverse_count};
}

}  // namespace ditfuse
