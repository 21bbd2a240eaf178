// The backward of residual + gate * update, in float32 with each gradient rounded once.
#pragma once

#include <string>

#include "backward/engine.h"
#include "backward/totals.h"
#include "common/modulation.h"

namespace ditfuse {

struct GatedSumBackward {
  int64_t width;
  float gate_number = 1.0f;  // stands in for an absent gate
  Operand update, grad_sum, grad_residual, grad_update;
  Modulation gate;
  RowIndex index;

  const Operand& lead() const { return update.present() ? update : grad_sum; }

  bool packable(int count) const {
    return ditfuse::packable(count, width, {&lead(), &grad_sum, &grad_residual, &grad_update},
                             {&gate.rows, &gate.table});
  }

  // Calls f with a function that gives each column's gate.
  template <class Tile, class F>
  DITFUSE_SHARED void visit_gate(const Tile& tile, uint32_t row, int pick, F&& f) const {
    if (pick == RowIndex::kOutOfRange || !gate.present()) {
      const float number = pick == RowIndex::kOutOfRange ? NAN : gate_number;
      return f([&](int) { return number; });
    }
    gate.visit<true>(tile, row, pick, [&](const auto& g) { f([&](int i) { return g[i]; }); });
  }

  // Passes on the sum's gradient, and overwrites it.
  template <class Tile, class Sink>
  DITFUSE_SHARED void distribute(const Tile& tile, const Sink& sink, uint32_t row, int pick,
                                 typename Tile::Values& gradient) const {
    if (sink.wants(kGateTerm)) {
      const auto updates = tile.fetch(update.row(row));
      sink.template emit<kGateTerm>(tile, row,
                                    lazy([&](int i) { return gradient[i] * updates[i]; }));
    }
    if (!sink.pass.last) return;
    if (grad_residual.present()) tile.store(grad_residual.row(row), gradient);
    if (!grad_update.present()) return;
    visit_gate(tile, row, pick,
               [&](auto&& gate) { tile.each([&](int i) { gradient[i] *= gate(i); }); });
    tile.store(grad_update.row(row), gradient);
  }
};

struct GatedSumBackwardProgram : GatedSumBackward, AnyTeam {
  static constexpr int kMostHeld = 24;

  static std::string name() { return "gated_residual_backward"; }

  DITFUSE_SHARED int pick(uint32_t row) const { return index.pick(row); }

  template <class Team>
  DITFUSE_SHARED void look_ahead(const Team& team, uint32_t row) const {
    request_rows(team, width, row, grad_sum, update);
  }

  template <class Team, class Sink>
  DITFUSE_SHARED void differentiate(Team& team, const Sink& sink, uint32_t row, int pick) const {
    team.each_tile(width, [&](const auto& tile) {
      const auto incoming = tile.fetch(grad_sum.row(row));
      typename Team::Tile::Values gradient;
      tile.each([&](int i) { gradient[i] = incoming[i]; });
      distribute(tile, sink, row, pick, gradient);
    });
  }
};

void run_cpu(const Backward<GatedSumBackward>& job);
void run_cuda(const Backward<GatedSumBackward>& job, const Stream& stream);

}  // namespace ditfuse
