#include "binding/passes.h"
#include "binding/registry.h"
#include "ops/residual/residual.h"

namespace ditfuse {
namespace {

// Works out the dtypes to which eager PyTorch rounds `gate + table` and `update * (gate + table)`.
void choose_dtypes(GatedResidual& op, const Call& call, const View& update, const View& gate,
                   const View& table) {
  const View& given = gate.present() ? gate : table;
  op.gate_dtype = DType::kFloat32;
  op.product_dtype = update.dtype;
  if (gate.present() && table.present()) {
    op.gate_dtype = promote(gate.dtype, table.dtype);
    op.product_dtype = promote(update.dtype, op.gate_dtype);
  } else if (given.present() && given.rank() == 0 && update.rank() > 0) {
    // A 0-d tensor takes no part in type promotion. PyTorch casts it to the other dtype first on
    // CUDA, and uses its full value on the CPU.
    if (call.device().is_cuda()) op.gate_dtype = update.dtype;
  } else if (given.present()) {
    op.product_dtype = promote(update.dtype, given.dtype);
  }
}

struct CheckedSum {
  const View &residual, &update, &gate, &table;
  ModulationRules rules;
  ModulationLayouts gates;

  CheckedSum(Call& call, const Tensor& residual_tensor, const Tensor& update_tensor,
             const OptionalTensor& gate_tensor, const OptionalTensor& table_tensor,
             const OptionalTensor& index)
      : residual(call.floats("residual", residual_tensor)),
        update(call.floats("update", update_tensor)),
        gate(call.floats("gate", gate_tensor)),
        table(call.floats("gate_table", table_tensor)),
        rules(call, residual, call.integers("index", index), Matrix::kAmbiguous) {
    call.require_same_shape(update, residual);
    if (!residual.empty()) call.require_rows("residual", residual.rows());
    if (gate.present() && table.present() && (gate.rank() == 0 || table.rank() == 0)) {
      call.fail("gate and gate_table together must each have at least one axis, got []");
    }
    gates = rules.check(gate, table);
    rules.require_index_used();
  }
};

// Copies an input whose columns are not contiguous, unless the transposed kernel can read it in
// place.
void set_inputs(GatedResidual& op, Call& call, const CheckedSum& sum, Result& out) {
  if (const auto residual = as_operand(sum.residual), update = as_operand(sum.update);
      residual && update && call.device().is_cuda()) {
    op.residual = *residual;
    op.update = *update;
    if (op.transposed_input()) return;
  }
  op.residual = call.operand(call.make_dense(sum.residual, out));
  op.update = call.operand(call.make_dense(sum.update, out));
}

Tensor run(const Tensor& residual_tensor, const Tensor& update_tensor,
           const OptionalTensor& gate_tensor, const OptionalTensor& table_tensor,
           const OptionalTensor& index, const OptionalTensor& given) {
  Call call("residual_gate_add", "residual", residual_tensor);
  const CheckedSum sum(call, residual_tensor, update_tensor, gate_tensor, table_tensor, index);
  const View &residual = sum.residual, &update = sum.update;
  Result out = call.result("out", given, residual, {&residual, &update});
  if (!residual.empty()) {
    GatedResidual op{};
    op.rows = residual.rows();
    op.width = residual.width();
    choose_dtypes(op, call, update, sum.gate, sum.table);
    op.out = call.operand(out.layout);
    op.gate = sum.gates.operands(call);
    op.index = sum.rules.index(call);
    set_inputs(op, call, sum, out);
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

// The residual's gradient is `grad` itself, so it is not among the results. Only the shape of
// `residual` is used, and the values of `update` are read only for the gate's gradient.
auto gate_add_backward(Tensor grad, int64_t wanted, Tensor residual, Tensor update,
                       OptionalTensor gate, OptionalTensor gate_table, OptionalTensor index) {
  Call call("residual_gate_add_backward", "residual", residual);
  CheckedSum sum(call, residual, update, gate, gate_table, index);
  const View& grad_sum = call.gradient("grad", grad, sum.residual);
  Gradients gradients(call, wanted, sum.residual, {&sum.update, &sum.gate, &sum.table});
  if (grad_sum.empty()) {
    gradients.zero_all();
    return gradients.take<3>();
  }
  GatedResidualBackward op{};
  op.width = grad_sum.width();
  if (gradients.wants(sum.gate) || gradients.wants(sum.table)) {
    op.update = call.operand(call.make_dense(sum.update));
  }
  op.grad_sum = call.operand(gradients.make_dense(grad_sum, sum.update));
  op.grad_update = gradients.output(sum.update);
  op.gate = sum.gates.operands(call);
  op.index = sum.rules.index(call);
  Passes passes(call, gradients, grad_sum.rows(), op.width, op.index);
  passes.add_modulation(kGateSlot, sum.gate, sum.table, sum.rules);
  passes.run(op, gradients.wants(sum.update));
  return gradients.take<3>();
}

const std::string kOperands = "Tensor residual, Tensor update, Tensor? gate, ";
const std::string kOptions = "Tensor? gate_table=None, Tensor? index=None)";

const OpEntry kOps[] = {
    {"residual_gate_add", "(" + kOperands + kOptions + " -> Tensor", TORCH_BOX(&gate_add)},
    {"residual_gate_add_out", "(" + kOperands + "Tensor(a!) out, " + kOptions + " -> ()",
     TORCH_BOX(&gate_add_out)},
    {"residual_gate_add_backward", "(Tensor grad, int wanted, " + kOperands + kOptions + returns(3),
     TORCH_BOX(&gate_add_backward)},
};

}  // namespace

DITFUSE_REGISTER(kOps)

}  // namespace ditfuse
