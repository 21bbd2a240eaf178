// A specialized program for the commonest backward of a norm: either a scale or a weight (the
// "factor"), no table, and activations whose rows have a constant pitch. It takes fewer
// instructions than the general program in backward.h, whose names h, u and g it shares.
#pragma once

#include "engines/backward/engine.cuh"
#include "ops/norm/backward.h"

namespace ditfuse {

// With kAlike, the factor and the gate are contiguous and have the activations' dtype. They are
// then loaded together with the row, and take few enough registers that x need not be loaded a
// second time. With kIndexed, an index chooses the scale's row.
template <bool kResidual, bool kAlike = false, bool kIndexed = false>
struct SpecializedNormBackward {
  static_assert(!(kResidual && kIndexed));

  NormConstants constants;
  bool layer_norm;
  bool weighted;  // the factor is a weight, and not a scale
  PitchedRows x, grad_y, grad_x, residual, grad_sum, grad_residual;
  Operand factor, gate;
  int64_t choice_stride;
  RowIndex index;

  static const Operand& factor_of(const NormBackward& n) {
    return n.weight.present() ? n.weight : n.scale.rows;
  }

  static bool can_implement(const NormBackward& n, const Pass& pass) {
    const GatedResidualBackward& sum = n.sum;
    const bool one_factor = n.weight.present() ? !n.scale.present() && !pass.wants(kShiftSlot)
                                               : !n.scale.table.present() && !n.bias.present();
    const auto suits = [&](const Operand& parameter) {
      return kAlike ? parameter.is_dense(n.grad_y.dtype) : parameter.present();
    };
    const bool gated = suits(sum.gate.rows) && !sum.gate.table.present();
    const int outer_strides = sum.update.outer_count + n.grad_y.outer_count +
                              n.residual.outer_count + sum.grad_sum.outer_count;
    return one_factor && suits(factor_of(n)) && (!kResidual || gated) && outer_strides == 0 &&
           sum.index.values.present() == kIndexed && !(kIndexed && n.weight.present()) &&
           pass.is_last && !pass.writes_per_row();
  }

  explicit SpecializedNormBackward(const NormBackward& n)
      : constants(n.constants),
        layer_norm(n.layer_norm),
        weighted(n.weight.present()),
        x(PitchedRows::of(n.sum.update)),
        grad_y(PitchedRows::of(n.grad_y)),
        grad_x(PitchedRows::of(n.sum.grad_update)),
        residual(PitchedRows::of(n.residual)),
        grad_sum(PitchedRows::of(n.sum.grad_sum)),
        grad_residual(PitchedRows::of(n.sum.grad_residual)),
        factor(factor_of(n)),
        gate(n.sum.gate.rows),
        choice_stride(n.scale.choice_stride),
        index(n.sum.index) {}

  static std::string name() {
    return NormBackwardProgram<kResidual>::name() + "/specialized" + (kAlike ? "/alike" : "") +
           (kIndexed ? "/indexed" : "");
  }

  static constexpr bool kTakesIndex = kIndexed, kTakesTurns = kIndexed;
  DITFUSE_DEVICE int choice(uint32_t row) const { return kIndexed ? index.choice(row) : 0; }

  template <class Group, class Sink, class WithNext>
  DITFUSE_DEVICE void backward_row(Group& group, const Sink& sink, uint32_t row, int choice,
                                   const WithNext& with_next) const {
    const auto& tile = group.tile;
    typename Group::Tile::Values h, u;
    typename Group::Tile::Loaded other;
    auto inputs = kLoadsAhead
                      ? group.take(row, x, grad_y)
                      : typename Group::Inputs{tile.load(x.row(row)), tile.load(grad_y.row(row))};
    auto &xs = inputs.first, &g = inputs.second;
    const auto with_factors =
        read(tile, factor.row(row).offset(RowSchedule::clamp_choice(choice) * choice_stride));
    if constexpr (kResidual) {
      const auto residuals = tile.load(residual.row(row));
      const auto with_gates = read(tile, gate.row(row));
      prefetch_rows_l2(group, 0, row, grad_sum);
      with_gates([&](const auto& gates) {
        tile.each([&](int i) { h[i] = fmaf(gates[i], xs[i], residuals[i]); });
      });
      xs.keep_packed();
    }
    tile.each([&](int i) { u[i] = g[i]; });
    g.keep_packed();
    sink.add(weighted ? kBiasSlot : kShiftSlot, tile, u);
    with_factors([&](const auto& factors) {
      if (weighted) {
        tile.each([&](int i) { u[i] *= factors[i]; });
      } else {
        tile.each([&](int i) { u[i] = apply_scale(u[i], factors[i]); });
      }
    });
    if constexpr (!kResidual) tile.each([&](int i) { h[i] = xs[i]; });
    if constexpr (kLoadsAhead) group.load_ahead(row, with_next, x, grad_y);

    // With an index, the next row is prefetched just before layer norm's second reduction, or just
    // after RMS norm's only one. With a residual it is not, because the next rows of all groups
    // would not fit in L2.
    const auto prefetch_next = [&] {
      if constexpr (kIndexed)
        with_next([&](uint32_t next) { prefetch_rows_l2(group, 0, next, x, grad_y); });
    };
    int sweeps = 0;
    NormGradStats grad_stats = compute_norm_grad_stats(group, constants, layer_norm, [&](auto&& f) {
      f(tile, h, u);
      if (++sweeps == 2) prefetch_next();
    });
    if (!layer_norm) prefetch_next();
    if (choice == RowIndex::kOutOfRange) grad_stats.forward.rstd = NAN;
    if (kResidual && grad_sum.present()) other = tile.load(grad_sum.row(row));

    tile.each([&](int i) {
      h[i] = grad_stats.forward.normalize(h[i]);
      u[i] = grad_stats.input_gradient(h[i], u[i]);
    });
    if (!kResidual && grad_x.present()) tile.store(grad_x.row(row), u);
    sink.add(weighted ? kWeightSlot : kScaleSlot, tile, h, g);
    if constexpr (kResidual) {
      const auto with_gates = read(tile, gate.row(row));
      if (!kAlike) xs = tile.load(x.row(row));
      if (grad_sum.present()) tile.each([&](int i) { u[i] += other[i]; });
      if (grad_residual.present()) tile.store(grad_residual.row(row), u);
      sink.add(kGateSlot, tile, u, xs);
      with_gates(
          [&](const auto& gates) { tile.each([&](int i) { u[i] = fmaf(gates[i], u[i], 0.0f); }); });
      if (grad_x.present()) tile.store(grad_x.row(row), u);
    }
  }

 private:
  // The other forms have no registers for a second row.
  static constexpr bool kLoadsAhead = !kResidual && !kIndexed;

  // Returns a function that calls its argument with the parameter's values. With kAlike the load
  // starts here, and otherwise when that function is called.
  template <class Tile>
  static DITFUSE_DEVICE auto read(const Tile& tile, const Span& span) {
    if constexpr (kAlike) {
      return [values = tile.load(span)](auto&& f) { f(values); };
    } else {
      return [&tile, span](auto&& f) { tile.load_parameter(span, f); };
    }
  }
};

}  // namespace ditfuse
