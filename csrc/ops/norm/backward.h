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
  static constexpr int kMostHeld = kResidual ? 16 : 24;

  static std::string name() { return kResidual ? "residual_norm_backward" : "norm_backward"; }

  DITFUSE_SHARED int pick(uint32_t row) const { return sum.index.pick(row); }

  template <class Team>
  DITFUSE_SHARED void look_ahead(const Team& team, uint32_t row) const {
    request_rows(team, sum.width, row, sum.update, grad_y);
    if constexpr (kResidual) request_rows(team, sum.width, row, residual, sum.grad_sum);
  }

  template <class Team, class Sink>
  DITFUSE_SHARED void differentiate(Team& team, const Sink& sink, uint32_t row, int pick) const {
    using Tile = typename Team::Tile;
    const bool valid = pick != RowIndex::kOutOfRange;
    typename Tile::Values h, u;
    decltype(std::declval<Tile>().fetch(Span{})) g;
    const auto load = [&](const Tile& tile) {
      const auto xs = tile.fetch(sum.update.row(row));
      if constexpr (kResidual) {
        const auto residuals = tile.fetch(residual.row(row));
        g = tile.fetch(grad_y.row(row));
        sum.visit_gate(tile, row, pick, [&](auto&& gate) {
          tile.each([&](int i) { h[i] = fmaf(gate(i), xs[i], residuals[i]); });
        });
      } else {
        g = tile.fetch(grad_y.row(row));
        tile.each([&](int i) { h[i] = xs[i]; });
      }
      undo_scale(tile, row, pick, g, u);
      multiply_by_weight(tile, u);
    };
    HeldRow<Team> held(team, sum.width, load);

    Slopes slopes = measure_slopes(team, population, layer_norm, [&](auto&& f) {
      held.sweep(load, [&](const Tile& tile) { f(tile, h, u); });
    });
    if (!valid) slopes.statistics.inverse_deviation = NAN;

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
        sum.distribute(tile, sink, row, pick, u);
      } else if (sink.pass.last && sum.grad_update.present()) {
        tile.store(sum.grad_update.row(row), u);
      }
      emit_terms(tile, sink, row, pick, g, h, u);
    });
  }

 private:
  template <class Tile, class Fetched>
  DITFUSE_SHARED void undo_scale(const Tile& tile, uint32_t row, int pick, const Fetched& g,
                                 typename Tile::Values& result) const {
    tile.each([&](int i) { result[i] = g[i]; });
    if (pick == RowIndex::kOutOfRange) return;
    scale.visit_each(tile, row, pick, [&](const auto& s) {
      tile.each([&](int i) { result[i] = fmaf(g[i], s[i], result[i]); });
    });
  }

  template <class Tile>
  DITFUSE_SHARED void multiply_by_weight(const Tile& tile, typename Tile::Values& values) const {
    if (!weight.present()) return;
    tile.visit(weight.first_row(),
               [&](const auto& w) { tile.each([&](int i) { values[i] *= w[i]; }); });
  }

  template <class Tile, class Sink, class Fetched>
  DITFUSE_SHARED void emit_terms(const Tile& tile, const Sink& sink, uint32_t row, int pick,
                                 const Fetched& g, typename Tile::Values& normalized,
                                 typename Tile::Values& term) const {
    sink.template emit<kShiftTerm>(tile, row, g);
    if (sink.wants(kWeightTerm) || sink.wants(kBiasTerm)) {
      undo_scale(tile, row, pick, g, term);
      sink.template emit<kBiasTerm>(tile, row, term);
      tile.each([&](int i) { term[i] *= normalized[i]; });
      sink.template emit<kWeightTerm>(tile, row, term);
    }
    if (!sink.wants(kScaleTerm)) return;
    multiply_by_weight(tile, normalized);
    if (bias.present()) {
      tile.visit(bias.first_row(),
                 [&](const auto& b) { tile.each([&](int i) { normalized[i] += b[i]; }); });
    }
    tile.each([&](int i) { normalized[i] *= g[i]; });
    sink.template emit<kScaleTerm>(tile, row, normalized);
  }
};

void run_cpu(const Backward<NormBackward>& job);
void run_cuda(const Backward<NormBackward>& job, const Stream& stream);
// Compiled apart from run_cuda's other half, so that the two build side by side.
void run_residual_norm(const Backward<NormBackward>& job, const Stream& stream);

}  // namespace ditfuse
