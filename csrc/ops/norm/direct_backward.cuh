// The norms' backward in its commonest form: one scale or one weight, no table and no index, and
// activations whose rows are evenly spaced. It takes fewer instructions than backward.h's program.
#pragma once

#include "ops/norm/backward.h"

namespace ditfuse {

// With kAlike the factor and the gate are dense and of the activations' dtype. They then arrive
// together with the row, and leave registers to keep x in.
template <bool kResidual, bool kAlike = false>
struct DirectNormBackward : AnyTeam {
  Population population;
  bool layer_norm;
  bool weighted;  // the factor is a weight, and not a scale
  EvenRows x, grad_y, grad_x, residual, grad_sum, grad_residual;
  Operand factor, gate;

  static const Operand& factor_of(const NormBackward& n) {
    return n.weight.present() ? n.weight : n.scale.rows;
  }

  static bool serves(const NormBackward& n, const Pass& pass) {
    const GatedSumBackward& sum = n.sum;
    const bool one_factor = n.weight.present() ? !n.scale.present() && !pass.wants(kShiftTerm)
                                               : !n.scale.table.present() && !n.bias.present();
    const auto suits = [&](const Operand& parameter) {
      return kAlike ? parameter.is_dense(n.grad_y.dtype) : parameter.present();
    };
    const bool gated = suits(sum.gate.rows) && !sum.gate.table.present();
    const int jumps = sum.update.jump_count + n.grad_y.jump_count + n.residual.jump_count +
                      sum.grad_sum.jump_count;
    return one_factor && suits(factor_of(n)) && (!kResidual || gated) && jumps == 0 &&
           !sum.index.values.present() && pass.last && !pass.writes_each_row();
  }

  explicit DirectNormBackward(const NormBackward& n)
      : population(n.population),
        layer_norm(n.layer_norm),
        weighted(n.weight.present()),
        x(EvenRows::of(n.sum.update)),
        grad_y(EvenRows::of(n.grad_y)),
        grad_x(EvenRows::of(n.sum.grad_update)),
        residual(EvenRows::of(n.residual)),
        grad_sum(EvenRows::of(n.sum.grad_sum)),
        grad_residual(EvenRows::of(n.sum.grad_residual)),
        factor(factor_of(n)),
        gate(n.sum.gate.rows) {}

  static std::string name() {
    return NormBackwardProgram<kResidual>::name() + (kAlike ? "/direct/alike" : "/direct");
  }

  static constexpr bool kTakesIndex = false;
  DITFUSE_DEVICE int pick(uint32_t) const { return 0; }

  template <class Team, class Sink, class WithNext>
  DITFUSE_DEVICE void differentiate(Team& team, const Sink& sink, uint32_t row, int,
                                    const WithNext& with_next) const {
    const auto& tile = team.tile;
    typename Team::Tile::Values h, u;
    typename Team::Tile::Fetched xs = tile.fetch(x.row(row)), g = tile.fetch(grad_y.row(row)),
                                 other;
    const auto with_factors = read(tile, factor.row(row));
    if constexpr (kResidual) {
      const auto residuals = tile.fetch(residual.row(row));
      const auto with_gates = read(tile, gate.row(row));
      request_rows(team, 0, row, grad_sum);
      with_gates([&](const auto& gates) {
        tile.each([&](int i) { h[i] = fmaf(gates[i], xs[i], residuals[i]); });
      });
      xs.forget_widened();
    }
    with_factors([&](const auto& factors) {
      if (weighted) {
        tile.each([&](int i) { u[i] = g[i] * factors[i]; });
      } else {
        tile.each([&](int i) { u[i] = fmaf(g[i], factors[i], g[i]); });
      }
    });
    if constexpr (!kResidual) tile.each([&](int i) { h[i] = xs[i]; });
    g.forget_widened();

    // Best before a second reduction. With a residual, a second row would not fit in L2.
    const auto request_next = [&] {
      if constexpr (!kResidual)
        with_next([&](uint32_t next) { request_rows(team, 0, next, x, grad_y); });
    };
    int sweeps = 0;
    const Slopes slopes = measure_slopes(team, population, layer_norm, [&](auto&& f) {
      f(tile, h, u);
      if (++sweeps == 2) request_next();
    });
    if (!layer_norm) request_next();
    if (kResidual && grad_sum.present()) other = tile.fetch(grad_sum.row(row));

    tile.each([&](int i) {
      h[i] = slopes.statistics.normalize(h[i]);
      u[i] = slopes.input_gradient(h[i], u[i]);
    });
    if (!kResidual && grad_x.present()) tile.store(grad_x.row(row), u);
    sink.add(weighted ? kBiasTerm : kShiftTerm, tile, g);
    g.forget_widened();
    sink.add(weighted ? kWeightTerm : kScaleTerm, tile, h, g);
    if constexpr (kResidual) {
      const auto with_gates = read(tile, gate.row(row));
      if (!kAlike) xs = tile.fetch(x.row(row));
      if (grad_sum.present()) tile.each([&](int i) { u[i] += other[i]; });
      if (grad_residual.present()) tile.store(grad_residual.row(row), u);
      sink.add(kGateTerm, tile, u, xs);
      with_gates(
          [&](const auto& gates) { tile.each([&](int i) { u[i] = fmaf(gates[i], u[i], 0.0f); }); });
      if (grad_x.present()) tile.store(grad_x.row(row), u);
    }
  }

 private:
  // A function that hands a parameter's values to its argument. With kAlike the load starts now.
  template <class Tile>
  static DITFUSE_DEVICE auto read(const Tile& tile, const Span& span) {
    if constexpr (kAlike) {
      return [values = tile.fetch(span)](auto&& f) { f(values); };
    } else {
      return [&tile, span](auto&& f) { tile.visit(span, f); };
    }
  }
};

}  // namespace ditfuse
