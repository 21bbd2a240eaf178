// The derivative of a norm. With n the normalised row and u the gradient with respect to it,
//   d input = (u - mean(u) - n mean(u n)) / deviation,
// where RMS norm has no mean(u). The statistics are measured again, from the row in hand.
#pragma once

#include "backward/engine.h"
#include "row/engine.h"

namespace ditfuse {

struct Slopes {
  Statistics statistics{0.0f, 1.0f};
  float mean_gradient = 0.0f;
  float projection = 0.0f;  // mean(u n)

  // Divides last: a small deviation would magnify the rounding of terms that then cancel.
  DITFUSE_SHARED float input_gradient(float normalized, float gradient) const {
    return fmaf(-normalized, projection, gradient - mean_gradient) * statistics.inverse_deviation;
  }
};

// sweep(f) calls f(tile, inputs, u) for each of this thread's tiles.
template <class Team, class Sweep>
DITFUSE_SHARED Slopes measure_slopes(Team& team, const Population& population, bool centered,
                                     Sweep&& sweep) {
  const auto sum = [&](auto&& first, auto&& second) {
    Pair<typename Team::Total> total{0, 0};
    sweep([&](const auto& tile, const auto& h, const auto& u) {
      total.first += tile.sum([&](int i, float part) { return first(h[i], part); });
      total.second += tile.sum([&](int i, float part) { return second(h[i], u[i], part); });
    });
    return team.sum({static_cast<float>(total.first), static_cast<float>(total.second)});
  };
  float mean = 0.0f, mean_gradient = 0.0f;
  if (centered) {
    const Pair<float> sums = sum([](float h, float part) { return part + h; },
                                 [](float, float u, float part) { return part + u; });
    mean = population.mean(sums.first);
    mean_gradient = population.mean(sums.second);
  }
  const Pair<float> sums =
      sum([&](float h, float part) { return add_square(h, mean, part); },
          [&](float h, float u, float part) { return fmaf(h - mean, u, part); });
  const float inverse = population.inverse_deviation(sums.first);
  return {{mean, inverse}, mean_gradient, sums.second * inverse * population.reciprocal};
}

}  // namespace ditfuse
