#include "binding/gradients.h"
#include "binding/registry.h"
#include "ops/norm/arguments.h"
#include "ops/norm/backward.h"

namespace ditfuse {
namespace {

void run(Call& call, const NormArguments& a, CheckedNorm& n, const View& grad_y,
         const View& grad_sum, Gradients& gradients) {
  if (n.x.empty() || !(grad_y.present() || grad_sum.present())) return gradients.zero_all();
  GatedSumBackward sum{};
  sum.width = n.x.width();
  sum.gate_number = static_cast<float>(a.gate_number);
  sum.update = call.operand(call.stream(n.x));
  if (grad_sum.present()) sum.grad_sum = call.operand(gradients.stream(grad_sum, n.residual));
  sum.grad_residual = gradients.output(n.residual);
  sum.grad_update = gradients.output(n.x);
  sum.gate = n.gates.operands(call);
  sum.index = n.rules.index(call);
  const bool writes_activations = gradients.wants(n.x) || gradients.wants(n.residual);
  Passes passes(call, gradients, n.x.rows(), n.x.width(), sum.index);
  passes.add_modulation(kGateTerm, n.gate, n.gate_table, n.rules);
  if (!grad_y.present()) {
    gradients.zero({&n.weight, &n.bias, &n.scale, &n.scale_table, &n.shift, &n.shift_table});
    return passes.run(sum, writes_activations);
  }

  passes.add_modulation(kScaleTerm, n.scale, n.scale_table, n.rules);
  passes.add_modulation(kShiftTerm, n.shift, n.shift_table, n.rules);
  passes.add_vector(kWeightTerm, n.weight);
  passes.add_vector(kBiasTerm, n.bias);
  NormBackward norm{};
  norm.sum = sum;
  norm.population = Population::of(n.x.width(), a.eps);
  norm.layer_norm = !a.rms;
  if (n.residual.present()) norm.residual = call.operand(call.stream(n.residual));
  norm.weight = call.operand(n.weight);
  norm.bias = call.operand(n.bias);
  norm.grad_y = call.operand(gradients.stream(grad_y, n.x));
  norm.scale = n.scales.operands(call);
  passes.run(norm, writes_activations);
}

auto rmsnorm(Tensor grad, int64_t wanted, Tensor input, Maybe weight, double eps) {
  Call call("rmsnorm_backward", "input", input);
  const NormArguments a{{}, {}, {}, 1.0, input, weight, {}, {}, {}, true, eps, {}, {}, {}};
  CheckedNorm n(call, a, "input");
  const View& grad_y = call.gradient("grad", grad, n.x);
  Gradients gradients(call, wanted, n.x, {&n.x, &n.weight});
  run(call, a, n, grad_y, {}, gradients);
  return gradients.take<2>();
}

auto norm(Tensor grad, int64_t wanted, Tensor x, Maybe weight, Maybe bias, Maybe scale, Maybe shift,
          bool rms, double eps, Maybe scale_table, Maybe shift_table, Maybe index) {
  Call call("fused_norm_scale_shift_backward", "x", x);
  const NormArguments a{{},    {},    {},  1.0, x,           weight,      bias,
                        scale, shift, rms, eps, scale_table, shift_table, index};
  CheckedNorm n(call, a);
  const View& grad_y = call.gradient("grad", grad, n.x);
  Gradients gradients(
      call, wanted, n.x,
      {&n.x, &n.weight, &n.bias, &n.scale, &n.shift, &n.scale_table, &n.shift_table});
  run(call, a, n, grad_y, {}, gradients);
  return gradients.take<7>();
}

auto residual_norm(Maybe grad, Maybe grad_residual_out, int64_t wanted, Tensor residual, Tensor x,
                   Maybe gate, Maybe weight, Maybe bias, Maybe scale, Maybe shift, bool rms,
                   double eps, double gate_number, Maybe gate_table, Maybe scale_table,
                   Maybe shift_table, Maybe index) {
  Call call("fused_scale_residual_norm_scale_shift_backward", "x", x);
  const NormArguments a{residual, gate,  gate_table, gate_number, x,           weight,      bias,
                        scale,    shift, rms,        eps,         scale_table, shift_table, index};
  CheckedNorm n(call, a);
  const View& grad_y = call.gradient("grad", grad, n.x);
  const View& grad_sum = call.gradient("grad_residual_out", grad_residual_out, n.x);
  Gradients gradients(call, wanted, n.residual,
                      {&n.residual, &n.x, &n.gate, &n.weight, &n.bias, &n.scale, &n.shift,
                       &n.gate_table, &n.scale_table, &n.shift_table});
  run(call, a, n, grad_y, grad_sum, gradients);
  return gradients.take<10>();
}

const OpEntry kOps[] = {
    {"rmsnorm_backward",
     "(Tensor grad, int wanted, Tensor input, Tensor? weight=None, float eps=1e-6)" + returns(2),
     TORCH_BOX(&rmsnorm)},
    {"fused_norm_scale_shift_backward",
     "(Tensor grad, int wanted, Tensor x, " + kNormOperands + ", float eps=1e-5, " + kNormOptions +
         ")" + returns(7),
     TORCH_BOX(&norm)},
    {"fused_scale_residual_norm_scale_shift_backward",
     "(Tensor? grad, Tensor? grad_residual_out, int wanted, " + kGatedOperands +
         ", float eps=1e-5, " + kGateOptions + ")" + returns(10),
     TORCH_BOX(&residual_norm)},
};

}  // namespace

DITFUSE_REGISTER(kOps)

}  // namespace ditfuse
