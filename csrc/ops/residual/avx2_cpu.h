// The part of the gated residual's AVX2 backward that the residual norm's uses too.
#pragma once

#include "engines/backward/lane_sink_cpu.h"
#include "ops/lane_stages_cpu.h"
#include "ops/residual/residual.h"

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {

inline bool is_dense(const GatedResidualBackward& op) {
  return are_dense(op.update, op.grad_sum, op.grad_residual, op.grad_update) && is_dense(op.gate);
}

// GatedResidualBackward::propagate, for one row.
struct SumGradients {
  DenseGate gate;
  SlotRow grad_gate;
  DenseRow update, grad_residual, grad_update;

  static SumGradients of(const GatedResidualBackward& op, const Sink& sink, uint32_t row,
                         int choice) {
    return {DenseGate::of(op.gate, op.gate_number, row, choice), SlotRow::of(sink, kGateSlot, row),
            dense_row(op.update, row),
            sink.is_last() ? dense_row(op.grad_residual, row) : DenseRow{},
            sink.is_last() ? dense_row(op.grad_update, row) : DenseRow{}};
  }

  template <class Tile>
  void propagate(const Tile& tile, const Lanes& gradient) const {
    if (grad_gate.wanted()) grad_gate.emit(tile, gradient, tile.load(update));
    if (grad_residual.present()) tile.store(grad_residual, gradient);
    if (grad_update.present())
      tile.store(grad_update, gate.add_gated(tile, gradient, broadcast(0.0f)));
  }
};

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
