#ifdef __x86_64__
#include "ops/residual/avx2_cpu.h"

#include "engines/backward/engine_cpu.h"
#include "ops/avx2_cpu.h"

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {
namespace {

[[gnu::flatten]] void forward(const GatedResidual& op, uint32_t row, int64_t begin, int64_t end) {
  const DenseRow residual = dense_row(op.residual, row), update = dense_row(op.update, row);
  const DenseRow out = dense_row(op.out, row);
  const DenseGate gate = DenseGate::of(op.gate, 1.0f, row, op.index.choice(row));
  const DType gate_dtype = op.gate_dtype, product_dtype = op.product_dtype;
  each_tile(begin, end, [&](const auto& tile) {
    const Lanes product = round_lanes(gate_dtype, gate.load(tile)) * tile.load(update);
    tile.store(out, round_lanes(product_dtype, product) + tile.load(residual));
  });
}

// Whether the only gradient is the update's, and the gate is a single tensor.
bool is_one_product(const SumGradients& gradients, const DenseRow& incoming) {
  return !gradients.grad_gate.wanted() && !gradients.grad_residual.present() &&
         gradients.grad_update.present() && gradients.grad_update.dtype == incoming.dtype &&
         gradients.gate.parts.present() && !gradients.gate.parts.second.present();
}

// With so little work for each tile, the general loop's branches would take longer than reading
// the row from the cache. Here the activations' dtype is a constant.
void multiply_row(DenseRow incoming, DenseRow gate, DenseRow result, int64_t width) {
  with_float_type(incoming.dtype, [&](auto type) {
    constexpr DType kDType = kDTypeOf<decltype(type)>;
    const DenseRow from{incoming.data, kDType}, to{result.data, kDType};
    each_tile(0, width, [&](const auto& tile) {
      tile.store(to, fma(tile.load(gate), tile.load(from), broadcast(0.0f)));
    });
  });
}

[[gnu::flatten]] void backward(const GatedResidualBackward& op, const Sink& sink, uint32_t row,
                               int choice, uint32_t next) {
  const DenseRow incoming = dense_row(op.grad_sum, row),
                 next_incoming = dense_row(op.grad_sum, next);
  const DenseRow next_result = dense_row(op.grad_update, next);
  const SumGradients gradients = SumGradients::of(op, sink, row, choice);
  if (is_one_product(gradients, incoming)) {
    return multiply_row(incoming, gradients.gate.parts.first, gradients.grad_update, op.width);
  }
  each_tile(0, op.width, [&](const auto& tile) {
    tile.prefetch(next_incoming);
    tile.prefetch(next_result);
    gradients.propagate(tile, tile.load(incoming));
  });
}

}  // namespace

bool run(const GatedResidual& op) {
  if (!are_dense(op.residual, op.update, op.out) || !is_dense(op.gate)) return false;
  each_run(op.rows, op.width, [&](auto... run) { forward(op, run...); });
  return true;
}

bool run(const GatedResidualBackward& op, const PlannedPass& pass) {
  if (!is_dense(op)) return false;
  run_backward_rows(GatedResidualBackwardProgram{op}, pass, backward);
  return true;
}

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
#endif
