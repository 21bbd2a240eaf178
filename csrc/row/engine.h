// The row engine: a prologue, a statistic over the row, and an epilogue. It knows no op by name.
//
// A Program supplies
//   rows, width, x (whose dtype picks the kernel), population, centered(), packable(count)
//   registers(packs)                         the most for a CUDA thread that holds so many vectors
//   each_input(f)                            calls f for the operands that may be worth a request
//   locate(number)                           a row's addresses, with room for the prologue's notes;
//                                            it reads no tensor
//   prologue(tile, row, values)              fills the values to be normalised
//   epilogue(tile, row, values, statistics)  turns them into results and stores those
// A Team, the threads that share a row, supplies
//   Tile, Total, kHoldsRow, each_tile(width, f), fits(width), sum(total)
//   kStashesRow, and with it stash(values) and recall(values)
#pragma once

#include "common/tile.h"

namespace ditfuse {

struct Statistics {
  float mean;  // 0 for RMS norm
  float inverse_deviation;

  DITFUSE_SHARED float normalize(float value) const { return (value - mean) * inverse_deviation; }
};

// The count of values in a statistic, with what turns their sums into Statistics.
struct Population {
  float count;
  float reciprocal;
  float eps;

  static Population of(int64_t count, double eps) {
    return {static_cast<float>(count), static_cast<float>(1.0 / static_cast<double>(count)),
            static_cast<float>(eps)};
  }

  // The correction makes the quotient exact where it can be, so a constant row centres to zero.
  DITFUSE_SHARED float mean(float sum) const {
    const float estimate = sum * reciprocal;
    return fmaf(fmaf(-estimate, count, sum), reciprocal, estimate);
  }

  DITFUSE_SHARED float inverse_deviation(float squares) const {
    const float variance = fmaf(squares, reciprocal, eps);
#ifdef __CUDA_ARCH__
    return rsqrtf(variance);
#else
    return 1.0f / sqrtf(variance);
#endif
  }
};

DITFUSE_SHARED float add_square(float value, float mean, float total) {
  return fmaf(value - mean, value - mean, total);
}

// sweep(f) calls f(tile, values) for each of this thread's tiles. The variance is taken about the
// mean, in a second sweep, because E[x²] - mean² cancels.
template <class Team, class Sweep>
DITFUSE_SHARED Statistics measure(Team& team, const Population& population, bool centered,
                                  Sweep&& sweep) {
  const auto sum = [&](auto&& term) {
    typename Team::Total total = 0;
    sweep([&](const auto& tile, const auto& values) {
      total += tile.sum([&](int i, float part) { return term(values[i], part); });
    });
    return team.sum(static_cast<float>(total));
  };
  float mean = 0.0f;
  if (centered) mean = population.mean(sum([](float value, float part) { return part + value; }));
  const float squares = sum([&](float value, float part) { return add_square(value, mean, part); });
  return {mean, population.inverse_deviation(squares)};
}

// Sweeps over a row, calling load(tile) first for every tile that is not still in registers.
template <class Team>
class HeldRow {
 public:
  template <class Load>
  DITFUSE_SHARED HeldRow(const Team& team, int64_t width, const Load& load)
      : team_(team), width_(width) {
    if constexpr (Team::kHoldsRow) team.each_tile(width, load);
  }

  template <class Load, class F>
  DITFUSE_SHARED void sweep(const Load& load, F&& f) {
    team_.each_tile(width_, [&](const auto& tile) {
      if (!loaded_) load(tile);
      loaded_ = team_.fits(width_);
      f(tile);
    });
  }

 private:
  const Team& team_;
  int64_t width_;
  bool loaded_ = Team::kHoldsRow;
};

// `width` is 0 for a team without a row, which must still join its warp's shuffles.
template <class Program, class Team, class Row>
DITFUSE_SHARED void normalize_row(const Program& program, Team& team, Row row, int64_t width) {
  typename Team::Tile::Values values;
  const auto load = [&](const auto& tile) {
    if constexpr (Team::kStashesRow) {
      if (team.recall(values)) return;
    }
    program.prologue(tile, row, values);
    if constexpr (Team::kStashesRow) team.stash(values);
  };
  HeldRow<Team> held(team, width, load);
  const Statistics statistics =
      measure(team, program.population, program.centered(),
              [&](auto&& f) { held.sweep(load, [&](const auto& tile) { f(tile, values); }); });
  held.sweep(load, [&](const auto& tile) { program.epilogue(tile, row, values, statistics); });
}

}  // namespace ditfuse
