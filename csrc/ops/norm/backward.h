// The norms' backward, as a program for the backward engine. It recomputes the forward from its
// inputs in float32, and rounds each gradient once.
#pragma once

#include <string>

#include "backward/slopes.h"
#include "backward/totals.h"
#include "ops/residual/backward.h"

namespace ditfuse {

// Of `sum`, a norm without a residual uses the update, the index and the update's gradient.
struct NormBackward {
  GatedSumBackward sum;
  Population population;
  bool layer_norm;
  Operand residual, weight, bias, grad_y;
  Modulation scale;

  bool packable(int count) const {
    return sum.packable(count) &&
           ditfuse::packable(count, sum.width, {&sum.update, &residual, &grad_y},
                             {&weight, &bias, &scale.rows, &scale.table});
  }
};

template <bool kResidual>
struct NormBackwardProgram : NormBackward, AnyTeam {
  static std::string name() { return kResidual ? "residual_norm_backward" : "norm_backward"; }

  static constexpr int frozen_registers(int packs) {
    return packs == 2 ? (kResidual ? 80 : 64) : (kResidual ? 128 : 96);
  }

  static constexpr bool kTakesIndex = true;
  DITFUSE_SHARED int pick(uint32_t row) const { return sum.index.pick(row); }

  DITFUSE_ANY_CALLER
  template <class F>
  DITFUSE_SHARED void each_input(F&& f) const {
    f(sum.update);
    f(grad_y);
    if constexpr (kResidual) f(residual);
  }

  template <class Team, class Sink, class WithNext>
  DITFUSE_SHARED void differentiate(Team& team, const Sink& sink, uint32_t row, int pick,
                                    const WithNext& with_next) const {
    using Tile = typename Team::Tile;
    typename Tile::Values h, u;
    decltype(std::declval<Tile>().fetch(Span{})) g;
    const auto load = [&](const Tile& tile) {
      if constexpr (kResidual) {
        const auto xs = tile.fetch(sum.update.row(row));
        const auto residuals = tile.fetch(residual.row(row));
        g = tile.fetch(grad_y.row(row));
        tile.each([&](int i) { h[i] = residuals[i]; });
        sum.add_gated(tile, row, pick, xs, h);
      } else {
        const auto xs = tile.fetch(sum.update.row(row));
        g = tile.fetch(grad_y.row(row));
        tile.each([&](int i) { h[i] = xs[i]; });
      }
      undo_scale(tile, row, pick, g, u);
      multiply_by_weight(tile, u);
      g.forget_widened();
    };
    if constexpr (kResidual) request_rows(team, sum.width, row, sum.grad_sum);
    HeldRow<Team> held(team, sum.width, load);

    Slopes slopes = measure_slopes(team, population, layer_norm, [&](auto&& f) {
      held.sweep(load, [&](const Tile& tile) { f(tile, h, u); });
    });
    // With a residual, a second row of every team would not fit in L2.
    if constexpr (!kResidual) {
      with_next([&](uint32_t next) { request_rows(team, sum.width, next, sum.update, grad_y); });
    }
    if (pick == RowIndex::kOutOfRange) slopes.statistics.inverse_deviation = NAN;

    held.sweep(load, [&](const Tile& tile) {
      tile.each([&](int i) {
        h[i] = slopes.statistics.normalize(h[i]);
        u[i] = slopes.input_gradient(h[i], u[i]);
      });
      if constexpr (kResidual) {
        if (sum.grad_sum.present()) {
          const auto other = tile.fetch(sum.grad_sum.row(row));
          tile.each([&](int i) { u[i] += other[i]; });
        }
        emit_terms(tile, sink, row, pick, g, h);
        sum.distribute(tile, sink, row, pick, u);
      } else {
        if (sink.is_last() && sum.grad_update.present()) tile.store(sum.grad_update.row(row), u);
        emit_terms(tile, sink, row, pick, g, h);
      }
    });
  }

 private:
  template <class Tile, class Fetched>
  DITFUSE_SHARED void undo_scale(const Tile& tile, uint32_t row, int pick, const Fetched& g,
                                 typename Tile::Values& result) const {
    if (pick != RowIndex::kOutOfRange && scale.rows.present()) {
      tile.visit(scale.choose(scale.rows.row(row), pick), [&](const auto& s) {
        tile.each([&](int i) { result[i] = fmaf(g[i], s[i], g[i]); });
      });
    } else {
      tile.each([&](int i) { result[i] = g[i]; });
    }
    if (!scale.table.present()) return;
    tile.visit(scale.table.row(row), [&](const auto& s) {
      tile.each([&](int i) { result[i] = fmaf(g[i], s[i], result[i]); });
    });
  }

  template <class Tile>
  DITFUSE_SHARED void multiply_by_weight(const Tile& tile, typename Tile::Values& values) const {
    if (!weight.present()) return;
    tile.visit(weight.first_row(),
               [&](const auto& w) { tile.each([&](int i) { values[i] *= w[i]; }); });
  }

  // Overwrites `normalized`. The parts of 1 + scale are summed one by one, which takes no
  // registers.
  template <class Tile, class Sink, class Fetched>
  DITFUSE_SHARED void emit_terms(const Tile& tile, const Sink& sink, uint32_t row, int pick,
                                 Fetched& g, typename Tile::Values& normalized) const {
    sink.template emit<kShiftTerm>(tile, row, g);
    if (sink.wants(kWeightTerm) || sink.wants(kBiasTerm)) {
      const auto emit = [&](const auto& part) {
        g.forget_widened();
        const auto scaled = [&](int i) { return g[i] * part[i]; };
        sink.template emit<kBiasTerm>(tile, row, g, part);
        sink.template emit<kWeightTerm>(tile, row, normalized, Lazy<decltype(scaled)>{scaled});
      };
      emit(Repeated{1.0f});
      scale.visit_parts(tile, row, pick, emit);
    }
    if (!sink.wants(kScaleTerm)) return;
    multiply_by_weight(tile, normalized);
    if (bias.present()) {
      tile.visit(bias.first_row(),
                 [&](const auto& b) { tile.each([&](int i) { normalized[i] += b[i]; }); });
    }
    g.forget_widened();
    sink.template emit<kScaleTerm>(tile, row, normalized, g);
  }
};

void run_cpu(const Backward<NormBackward>& job);
void run_cuda(const Backward<NormBackward>& job, const Stream& stream);
// Compiled apart from run_cuda's other half, so that the two build side by side.
void run_residual_norm(const Backward<NormBackward>& job, const Stream& stream);

}  // namespace ditfuse
