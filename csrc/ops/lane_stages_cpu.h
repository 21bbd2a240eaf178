// The steps that the AVX2 kernels share. Each rounds where its namesake in stages.h or norm_math.h
// does.
#pragma once

#include "common/lane_tile_cpu.h"
#include "ops/stages.h"

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {

inline bool is_dense(const Modulation& modulation) {
  return are_dense(modulation.rows, modulation.table);
}

// One row of a gate, scale or shift, which is the sum of up to two parts.
struct DenseModulation {
  DenseRow first, second;  // the second is present only if the first is

  bool present() const { return first.present(); }

  // A choice that is out of range leaves only the table.
  static DenseModulation of(const Modulation& modulation, uint32_t row, int choice) {
    const DenseRow table = dense_row(modulation.table, row);
    if (!modulation.rows.present() || choice == RowIndex::kOutOfRange) return {table, {}};
    return {dense_row(modulation.choose(modulation.rows.row(row), choice)), table};
  }

  template <class Tile>
  Lanes load(const Tile& tile) const {
    const Lanes values = tile.load(first);
    return second.present() ? values + tile.load(second) : values;
  }

  template <class Tile, class F>
  void each_part(const Tile& tile, F&& f) const {
    if (!first.present()) return;
    f(tile.load(first));
    if (second.present()) f(tile.load(second));
  }
};

// One row of a gate. Without a tensor it is a number, which is NaN for an index out of range.
struct DenseGate {
  DenseModulation parts;
  float number;

  static DenseGate of(const Modulation& gate, float number, uint32_t row, int choice) {
    if (choice == RowIndex::kOutOfRange) return {{}, NAN};
    return {DenseModulation::of(gate, row, choice), number};
  }

  template <class Tile>
  Lanes load(const Tile& tile) const {
    return parts.present() ? parts.load(tile) : broadcast(number);
  }

  // sum + gate * values, as GatedResidualBackward::add_gated computes it.
  template <class Tile>
  Lanes add_gated(const Tile& tile, const Lanes& values, Lanes sum) const {
    if (!parts.present()) return fma(broadcast(number), values, sum);
    parts.each_part(tile, [&](const Lanes& part) { sum = fma(part, values, sum); });
    return sum;
  }
};

inline Lanes normalize(const NormStats& stats, const Lanes& values) {
  return (values - broadcast(stats.mean)) * broadcast(stats.rstd);
}

inline Lanes add_square(const Lanes& values, float mean, const Lanes& partial) {
  const Lanes difference = values - broadcast(mean);
  return fma(difference, difference, partial);
}

inline Lanes input_gradient(const NormGradStats& stats, const Lanes& n, const Lanes& u) {
  return fma(-n, broadcast(stats.mean_un), u - broadcast(stats.mean_u)) *
         broadcast(stats.forward.rstd);
}

template <class Tile>
inline Lanes affine(const Tile& tile, Lanes values, const DenseRow& weight, const DenseRow& bias) {
  if (weight.present()) values = values * tile.load(weight);
  return bias.present() ? values + tile.load(bias) : values;
}

// Computes a row with load(tile), keeps it, and returns its statistics.
template <class Load>
inline NormStats load_with_stats(const KeptRow& h, int width, const NormConstants& constants,
                                 bool centered, Load&& load) {
  const auto sum = [&](auto&& fold) { return static_cast<float>(sum_row(width, fold)); };
  const float first = sum([&](const auto& tile, const Lanes& partial) {
    const Lanes values = load(tile);
    h.keep(tile, values);
    return centered ? partial + values : fma(values, values, partial);
  });
  if (!centered) return {0.0f, constants.rstd(first)};
  const float mean = constants.mean(first);
  const float squares = sum(
      [&](const auto& tile, const Lanes& partial) { return add_square(h[tile], mean, partial); });
  return {mean, constants.rstd(squares)};
}

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
