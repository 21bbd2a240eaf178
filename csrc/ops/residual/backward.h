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

  // sum += gate * values, a part of the gate at a time, which needs the fewest registers.
  template <class Tile, class Factors>
  DITFUSE_SHARED void add_gated(const Tile& tile, uint32_t row, int pick, const Factors& values,
                                typename Tile::Values& sum) const {
    const auto add = [&](const auto& part) {
      tile.each([&](int i) { sum[i] = fmaf(part[i], values[i], sum[i]); });
    };
    if (pick == RowIndex::kOutOfRange || !gate.present()) {
      return add(Repeated{pick == RowIndex::kOutOfRange ? NAN : gate_number});
    }
    gate.visit_parts(tile, row, pick, add);
  }

  // Passes on the sum's gradient.
  template <class Tile, class Sink>
  DITFUSE_SHARED void distribute(const Tile& tile, const Sink& sink, uint32_t row, int pick,
                                 const typename Tile::Values& gradient) const {
    if (sink.wants(kGateTerm)) {
      sink.template emit<kGateTerm>(tile, row, gradient, tile.fetch(update.row(row)));
    }
    if (!sink.is_last()) return;
    if (grad_residual.present()) tile.store(grad_residual.row(row), gradient);
    if (!grad_update.present()) return;
    typename Tile::Values gated;
    tile.each([&](int i) { gated[i] = 0.0f; });
    add_gated(tile, row, pick, gradient, gated);
    tile.store(grad_update.row(row), gated);
  }
};

struct GatedSumBackwardProgram : GatedSumBackward, AnyTeam {
  static std::string name() { return "gated_residual_backward"; }

  static constexpr int frozen_registers(int) { return 80; }

  static constexpr bool kTakesIndex = true;
  DITFUSE_SHARED int pick(uint32_t row) const { return index.pick(row); }

  DITFUSE_ANY_CALLER
  template <class F>
  DITFUSE_SHARED void each_input(F&& f) const {
    f(grad_sum);
  }

  template <class Team, class Sink, class WithNext>
  DITFUSE_SHARED void differentiate(Team& team, const Sink& sink, uint32_t row, int pick,
                                    const WithNext& with_next) const {
    team.each_tile(width, [&](const auto& tile) {
      const auto incoming = tile.fetch(grad_sum.row(row));
      using Values = typename Team::Tile::Values;
      if constexpr (std::is_same_v<decltype(incoming), const Values>) {
        distribute(tile, sink, row, pick, incoming);
      } else {
        Values gradient;
        tile.each([&](int i) { gradient[i] = incoming[i]; });
        distribute(tile, sink, row, pick, gradient);
      }
    });
    with_next([&](uint32_t next) { request_rows(team, width, next, grad_sum, update); });
  }
};

void run_cpu(const Backward<GatedSumBackward>& job);
void run_cuda(const Backward<GatedSumBackward>& job, const Stream& stream);

}  // namespace ditfuse
