#include "binding/modulation.h"
#include "binding/registry.h"
#include "ops/residual/residual.h"

namespace ditfuse {
namespace {

// Where eager PyTorch rounds `update * (gate + table)`.
void choose_dtypes(GatedResidual& op, const Call& call, const View& update, const View& gate,
                   const View& table) {
  const View& given = gate.present() ? gate : table;
  op.gate_dtype = DType::kFloat32;
  op.product_dtype = update.dtype;
  if (gate.present() && table.present()) {
    op.gate_dtype = promote(gate.dtype, table.dtype);
    op.product_dtype = promote(update.dtype, op.gate_dtype);
  } else if (given.present() && given.rank() == 0 && update.rank() > 0) {
    // A tensor with no axes does not promote. CUDA casts it first; the CPU uses it as it is.
    if (call.device().is_cuda()) op.gate_dtype = update.dtype;
  } else if (given.present()) {
    op.product_dtype = promote(update.dtype, given.dtype);
  }
}

Tensor run(const Tensor& residual_tensor, const Tensor& update_tensor,
           const OptionalTensor& gate_tensor, const OptionalTensor& table_tensor,
           const OptionalTensor& index, const OptionalTensor& given) {
  Call call("residual_gate_add", "residual", residual_tensor);
  const View& residual = call.floats("residual", residual_tensor);
  const View& update = call.floats("update", update_tensor);
  const View& gate = call.floats("gate", gate_tensor);
  const View& table = call.floats("gate_table", table_tensor);
  call.require_same_shape(update, residual);
  if (!residual.empty()) call.require_rows("residual", residual.rows());
  if (gate.present() && table.present() && (gate.rank() == 0 || table.rank() == 0)) {
    call.fail("gate and gate_table together must each have at least one axis, got []");
  }
  ModulationRules rules(call, residual, call.integers("index", index), Matrix::kAmbiguous);
  const ModulationLayouts layouts = rules.check(gate, table);
  rules.require_index_used();
  Result out = call.result("out", given, residual, {&residual, &update});
  if (!residual.empty()) {
    GatedResidual op{};
    op.rows = residual.rows();
    op.width = residual.width();
    choose_dtypes(op, call, update, gate, table);
    op.residual = call.operand(call.stream(residual, out));
    op.update = call.operand(call.stream(update, out));
    op.out = call.operand(out.layout);
    op.gate = layouts.operands(call);
    op.index = rules.index(call);
    call.run(op);
  }
  return std::move(out.tensor);
}

Tensor gate_add(Tensor residual, Tensor update, OptionalTensor gate, OptionalTensor gate_table,
                OptionalTensor index) {
  return run(residual, update, gate, gate_table, index, {});
}

void gate_add_out(Tensor residual, Tensor update, OptionalTensor gate, Tensor out,
                  OptionalTensor gate_table, OptionalTensor index) {
  run(residual, update, gate, gate_table, index, out);
}

const std::string kOperands = "(Tensor residual, Tensor update, Tensor? gate, ";
const std::string kOptions = "Tensor? gate_table=None, Tensor? index=None)";

const OpEntry kOps[] = {
    {"residual_gate_add", kOperands + kOptions + " -> Tensor", TORCH_BOX(&gate_add)},
    {"residual_gate_add_out", kOperands + "Tensor(a!) out, " + kOptions + " -> ()",
     TORCH_BOX(&gate_add_out)},
};

}  // namespace

DITFUSE_REGISTER(kOps)

}  // namespace ditfuse
