#include "binding/modulation.h"
#include "binding/registry.h"
#include "ops/norm/norm.h"

namespace ditfuse {
namespace {

void require_normalizable(const Call& call, const View& x, double eps) {
  if (x.rank() == 0) call.fail(x.name, " must have at least one axis, got []");
  call.require_eps(eps);
  if (x.empty()) return;
  call.require_rows(x.name, x.rows());
  if (x.width() > kMaxRows)
    call.fail(x.name, " is limited to a width of 2^31 - 1, got ", x.width());
}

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

// The arguments of both fused norms; the plain one leaves out the first four.
struct FusedArguments {
  OptionalTensor residual, gate, gate_table;
  double gate_number;
  Tensor x;
  OptionalTensor weight, bias, scale, shift;
  bool rms;
  double eps;
  OptionalTensor scale_table, shift_table, index;
};

std::pair<Tensor, OptionalTensor> run_fused(const FusedArguments& a, const OptionalTensor& given_y,
                                            const OptionalTensor& given_residual) {
  Call call(a.residual ? "fused_scale_residual_norm_scale_shift" : "fused_norm_scale_shift", "x",
            a.x);
  const View& x = call.floats("x", a.x);
  const View& residual = call.floats("residual", a.residual);
  const View& weight = call.floats("weight", a.weight);
  const View& bias = call.floats("bias", a.rms ? std::nullopt : a.bias);
  require_normalizable(call, x, a.eps);
  call.require_same_shape(residual, x);
  call.require_vector(weight, x.width());
  call.require_vector(bias, x.width());
  if (a.gate_number != 1.0 && (a.gate || a.gate_table)) {
    call.fail("gate_number must be 1 beside a gate or gate_table, got ", a.gate_number);
  }

  ModulationRules rules(call, x, call.integers("index", a.index), Matrix::kPerSample);
  const auto gate =
      rules.check(call.floats("gate", a.gate), call.floats("gate_table", a.gate_table));
  const auto scale =
      rules.check(call.floats("scale", a.scale), call.floats("scale_table", a.scale_table));
  const auto shift =
      rules.check(call.floats("shift", a.shift), call.floats("shift_table", a.shift_table));
  rules.require_index_used();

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
    norm.weight = call.operand(weight);
    norm.bias = call.operand(bias);
    norm.gate = gate.operands(call);
    norm.scale = scale.operands(call);
    norm.shift = shift.operands(call);
    norm.index = rules.index(call);
    call.run(norm);
  }
  return {y.tensor, sum ? OptionalTensor(sum->tensor) : std::nullopt};
}

using Maybe = OptionalTensor;

Tensor rmsnorm(Tensor input, Maybe weight, double eps) {
  return run_rmsnorm(input, weight, eps, {});
}

void rmsnorm_out(Tensor input, Maybe weight, double eps, Tensor out) {
  run_rmsnorm(input, weight, eps, out);
}

Tensor norm(Tensor x, Maybe weight, Maybe bias, Maybe scale, Maybe shift, bool rms, double eps,
            Maybe scale_table, Maybe shift_table, Maybe index) {
  const FusedArguments arguments{{},    {},    {},  1.0, x,           weight,      bias,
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

const std::string kOperands =
    "Tensor? weight, Tensor? bias, Tensor? scale, Tensor? shift, bool rms";
const std::string kOptions =
    "Tensor? scale_table=None, Tensor? shift_table=None, Tensor? index=None";
const std::string kGated = "(Tensor residual, Tensor x, Tensor? gate, " + kOperands;
const std::string kGateOptions = "float gate_number=1.0, Tensor? gate_table=None, " + kOptions;

const OpEntry kOps[] = {
    {"rmsnorm", "(Tensor input, Tensor? weight=None, float eps=1e-6) -> Tensor",
     TORCH_BOX(&rmsnorm)},
    {"rmsnorm_out", "(Tensor input, Tensor? weight, float eps, Tensor(a!) out) -> ()",
     TORCH_BOX(&rmsnorm_out)},
    {"fused_norm_scale_shift",
     "(Tensor x, " + kOperands + ", float eps=1e-5, " + kOptions + ") -> Tensor", TORCH_BOX(&norm)},
    {"fused_norm_scale_shift_out",
     "(Tensor x, " + kOperands + ", float eps, Tensor(a!) out, " + kOptions + ") -> ()",
     TORCH_BOX(&norm_out)},
    {"fused_scale_residual_norm_scale_shift",
     kGated + ", float eps=1e-5, " + kGateOptions + ") -> (Tensor, Tensor)",
     TORCH_BOX(&residual_norm)},
    {"fused_scale_residual_norm_scale_shift_out",
     kGated + ", float eps, Tensor(a!) out, Tensor(b!) residual_out, " + kGateOptions + ") -> ()",
     TORCH_BOX(&residual_norm_out)},
};

}  // namespace

DITFUSE_REGISTER(kOps)

}  // namespace ditfuse
