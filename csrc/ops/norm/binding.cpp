#include "binding/registry.h"
#include "ops/norm/arguments.h"
#include "ops/norm/norm.h"

namespace ditfuse {
namespace {

Tensor run_rmsnorm(const Tensor& input, const OptionalTensor& weight_tensor, double eps,
                   const OptionalTensor& given) {
  Call call("rmsnorm", "input", input);
  const View& x = call.floats("input", input);
  const View& weight = call.floats("weight", weight_tensor);
  require_normalizable(call, x, eps);
  call.require_vector(weight, x.width());
  Result out = call.result("out", given, x, {&x});
  if (!x.empty()) {
    call.run(RmsNorm{x.rows(), static_cast<int>(x.width()), Population::of(x.width(), eps),
                     call.operand(call.stream(x, out)), call.operand(weight),
                     call.operand(out.layout)});
  }
  return std::move(out.tensor);
}

std::pair<Tensor, OptionalTensor> run_fused(const NormArguments& a, const OptionalTensor& given_y,
                                            const OptionalTensor& given_residual) {
  Call call(a.residual ? "fused_scale_residual_norm_scale_shift" : "fused_norm_scale_shift", "x",
            a.x);
  const CheckedNorm checked(call, a);
  const View &x = checked.x, &residual = checked.residual;
  Result y = call.result("out", given_y, x, {&x, &residual});
  std::optional<Result> sum;
  if (a.residual) sum = call.result("residual_out", given_residual, residual, {&x, &residual});

  if (!x.empty()) {
    FusedNorm norm{};
    norm.rows = x.rows();
    norm.width = static_cast<int>(x.width());
    norm.population = Population::of(x.width(), a.eps);
    norm.layer_norm = !a.rms;
    norm.gate_number = static_cast<float>(a.gate_number);
    norm.x = call.operand(call.stream(x, y));
    norm.y = call.operand(y.layout);
    if (sum) {
      norm.residual = call.operand(call.stream(residual, *sum));
      norm.residual_out = call.operand(sum->layout);
    }
    norm.weight = call.operand(checked.weight);
    norm.bias = call.operand(checked.bias);
    norm.gate = checked.gates.operands(call);
    norm.scale = checked.scales.operands(call);
    norm.shift = checked.shifts.operands(call);
    norm.index = checked.rules.index(call);
    call.run(norm);
  }
  return {y.tensor, sum ? OptionalTensor(sum->tensor) : std::nullopt};
}

Tensor rmsnorm(Tensor input, Maybe weight, double eps) {
  return run_rmsnorm(input, weight, eps, {});
}

void rmsnorm_out(Tensor input, Maybe weight, double eps, Tensor out) {
  run_rmsnorm(input, weight, eps, out);
}

Tensor norm(Tensor x, Maybe weight, Maybe bias, Maybe scale, Maybe shift, bool rms, double eps,
            Maybe scale_table, Maybe shift_table, Maybe index) {
  const NormArguments arguments{{},    {},    {},  1.0, x,           weight,      bias,
                                scale, shift, rms, eps, scale_table, shift_table, index};
  return run_fused(arguments, {}, {}).first;
}

void norm_out(Tensor x, Maybe weight, Maybe bias, Maybe scale, Maybe shift, bool rms, double eps,
              Tensor out, Maybe scale_table, Maybe shift_table, Maybe index) {
  run_fused(
      {{}, {}, {}, 1.0, x, weight, bias, scale, shift, rms, eps, scale_table, shift_table, index},
      out, {});
}

std::tuple<Tensor, Tensor> residual_norm(Tensor residual, Tensor x, Maybe gate, Maybe weight,
                                         Maybe bias, Maybe scale, Maybe shift, bool rms, double eps,
                                         double gate_number, Maybe gate_table, Maybe scale_table,
                                         Maybe shift_table, Maybe index) {
  const auto [y, sum] = run_fused({residual, gate, gate_table, gate_number, x, weight, bias, scale,
                                   shift, rms, eps, scale_table, shift_table, index},
                                  {}, {});
  return {y, *sum};
}

void residual_norm_out(Tensor residual, Tensor x, Maybe gate, Maybe weight, Maybe bias, Maybe scale,
                       Maybe shift, bool rms, double eps, Tensor out, Tensor residual_out,
                       double gate_number, Maybe gate_table, Maybe scale_table, Maybe shift_table,
                       Maybe index) {
  run_fused({residual, gate, gate_table, gate_number, x, weight, bias, scale, shift, rms, eps,
             scale_table, shift_table, index},
            out, residual_out);
}

const OpEntry kOps[] = {
    {"rmsnorm", "(Tensor input, Tensor? weight=None, float eps=1e-6) -> Tensor",
     TORCH_BOX(&rmsnorm)},
    {"rmsnorm_out", "(Tensor input, Tensor? weight, float eps, Tensor(a!) out) -> ()",
     TORCH_BOX(&rmsnorm_out)},
    {"fused_norm_scale_shift",
     "(Tensor x, " + kNormOperands + ", float eps=1e-5, " + kNormOptions + ") -> Tensor",
     TORCH_BOX(&norm)},
    {"fused_norm_scale_shift_out",
     "(Tensor x, " + kNormOperands + ", float eps, Tensor(a!) out, " + kNormOptions + ") -> ()",
     TORCH_BOX(&norm_out)},
    {"fused_scale_residual_norm_scale_shift",
     "(" + kGatedOperands + ", float eps=1e-5, " + kGateOptions + ") -> (Tensor, Tensor)",
     TORCH_BOX(&residual_norm)},
    {"fused_scale_residual_norm_scale_shift_out",
     "(" + kGatedOperands + ", float eps, Tensor(a!) out, Tensor(b!) residual_out, " +
         kGateOptions + ") -> ()",
     TORCH_BOX(&residual_norm_out)},
};

}  // namespace

DITFUSE_REGISTER(kOps)

}  // namespace ditfuse
