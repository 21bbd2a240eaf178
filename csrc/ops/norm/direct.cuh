// The commonest forms of the norms, whose parameters are dense and of a dtype known beforehand.
// Their programs fetch those before the row is measured and decide nothing afterwards, which saves
// a third of a row's latency. They give the bits that the programs of norm.h give.
#pragma once

#include "ops/norm/norm.h"
#include "row/engine.cuh"

namespace ditfuse {

template <class Tile>
struct DirectRmsNorm : RmsNorm {
  struct Row {
    Span x, weight, out;
    typename Tile::Fetched weights{};
  };

  static bool serves(const RmsNorm& norm) { return norm.weight.is_dense(norm.x.dtype); }
  explicit DirectRmsNorm(const RmsNorm& norm) : RmsNorm(norm) {}

  static std::string name() { return RmsNorm::name() + "/direct"; }
  static constexpr int kEnoughRows = 1;
  DITFUSE_DEVICE Row locate(uint32_t r) const {
    return {settled(x.row(r)), settled(weight.first_row()), settled(out.row(r))};
  }

  DITFUSE_DEVICE void prologue(const Tile& tile, Row& row, typename Tile::Values& h) const {
    const auto xs = tile.fetch(row.x);
    row.weights = tile.fetch(row.weight);
    tile.each([&](int i) { h[i] = xs[i]; });
  }

  DITFUSE_DEVICE void epilogue(const Tile& tile, const Row& row, typename Tile::Values& h,
                               const Statistics& statistics) const {
    tile.each([&](int i) { h[i] = statistics.normalize(h[i]) * row.weights[i]; });
    tile.store(row.out, h);
  }
};

template <bool kResidual, class Tile, class Parameter>
struct DirectFusedNorm {
  static constexpr DType kDType = kDTypeOf<Parameter>;
  static constexpr bool kWider = sizeof(Parameter) > sizeof(typename Tile::Element);

  struct Row {
    Span x, y, scale, shift;
    Span residual{}, residual_out{}, gate{};
    typename Tile::template FetchedAs<Parameter> scales{}, shifts{};
  };

  int64_t rows;
  int width;
  Population population;
  bool layer_norm;
  Operand x, y, scale, shift, residual, residual_out, gate;

  static bool serves(const FusedNorm& n) {
    return n.scale.rows.is_dense(kDType) && n.shift.rows.is_dense(kDType) &&
           (!kResidual || n.gate.rows.is_dense(kDType)) && !n.weight.present() &&
           !n.bias.present() && !n.index.values.present();
  }

  explicit DirectFusedNorm(const FusedNorm& n)
      : rows(n.rows),
        width(n.width),
        population(n.population),
        layer_norm(n.layer_norm),
        x(n.x),
        y(n.y),
        scale(n.scale.rows),
        shift(n.shift.rows),
        residual(n.residual),
        residual_out(n.residual_out),
        gate(n.gate.rows) {}

  static std::string name() {
    return FusedNormProgram<kResidual, false>::name() + (kWider ? "/direct/mixed" : "/direct");
  }
  static constexpr int kEnoughRows = kResidual ? 2 : 4;
  static constexpr int registers(int packs) {
    if (kWider) return packs == 2 ? (kResidual ? 80 : 64) : packs == 3 ? 96 : 128;
    return packs == 2 ? (kResidual ? 56 : 48) : packs == 3 ? (kResidual ? 80 : 64) : 96;
  }

  DITFUSE_DEVICE bool centered() const { return layer_norm; }

  DITFUSE_ANY_CALLER
  template <class F>
  DITFUSE_SHARED void each_input(F&& f) const {
    f(x);
    if constexpr (kResidual) f(residual);
  }

  DITFUSE_DEVICE Row locate(uint32_t r) const {
    Row row{settled(x.row(r)), settled(y.row(r)), settled(scale.row(r)), settled(shift.row(r))};
    if constexpr (kResidual) {
      row.residual = settled(residual.row(r));
      row.residual_out = settled(residual_out.row(r));
      row.gate = settled(gate.row(r));
    }
    return row;
  }

  DITFUSE_DEVICE void prologue(const Tile& tile, Row& row, typename Tile::Values& h) const {
    const auto xs = tile.fetch(row.x);
    if constexpr (kResidual) {
      const auto residuals = tile.fetch(row.residual);
      const auto gates = tile.template fetch<Parameter>(row.gate);
      tile.each([&](int i) { h[i] = fmaf(gates[i], xs[i], residuals[i]); });
    } else {
      tile.each([&](int i) { h[i] = xs[i]; });
    }
    row.scales = tile.template fetch<Parameter>(row.scale);
    row.shifts = tile.template fetch<Parameter>(row.shift);
  }

  DITFUSE_DEVICE void epilogue(const Tile& tile, const Row& row, typename Tile::Values& h,
                               const Statistics& statistics) const {
    if constexpr (kResidual) tile.store(row.residual_out, h);
    tile.each([&](int i) {
      const float normalized = statistics.normalize(h[i]);
      h[i] = fmaf(normalized, row.scales[i], normalized) + row.shifts[i];
    });
    tile.store(row.y, h);
  }
};

template <bool kResidual>
struct DirectFusedNorms {
  template <class Tile>
  using Alike = DirectFusedNorm<kResidual, Tile, typename Tile::Element>;
  // With four vectors, a plain norm's would never leave enough rows at once.
  template <class Tile>
  static constexpr bool kMixes =
      sizeof(typename Tile::Element) == 2 && (kResidual || Tile::kVectors != 4);
  template <class Tile>
  using Mixed = std::conditional_t<kMixes<Tile>, DirectFusedNorm<kResidual, Tile, float>, void>;
};

}  // namespace ditfuse
