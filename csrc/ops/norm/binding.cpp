#include "binding/fp8.h"
#include "binding/passes.h"
#include "binding/registry.h"
#include "ops/norm/backward.h"
#include "ops/norm/norm.h"

namespace ditfuse {
namespace {

// The arguments that both fused norms take, in the order of their schemas.
struct NormArguments {
  const Tensor& x;
  OptionalTensor weight{}, bias{}, scale{}, shift{};
  bool rms = false;
  double eps = 0;
  OptionalTensor scale_table{}, shift_table{}, index{};
};

// The further arguments of the norm with a residual.
struct GateArguments {
  OptionalTensor residual{}, gate{};
  double gate_number = 1.0;
  OptionalTensor gate_table{};
};

struct CheckedNorm {
  const View &x, &residual, &weight, &bias;
  const View &gate, &gate_table, &scale, &scale_table, &shift, &shift_table;
  float gate_number;
  ModulationRules rules;
  ModulationLayouts gates, scales, shifts;

  CheckedNorm(Call& call, const NormArguments& a, const GateArguments& g = {},
              const char* x_name = "x")
      : x(call.floats(x_name, a.x)),
        residual(call.floats("residual", g.residual)),
        weight(call.floats("weight", a.weight)),
        bias(call.floats("bias", a.rms ? std::nullopt : a.bias)),
        gate(call.floats("gate", g.gate)),
        gate_table(call.floats("gate_table", g.gate_table)),
        scale(call.floats("scale", a.scale)),
        scale_table(call.floats("scale_table", a.scale_table)),
        shift(call.floats("shift", a.shift)),
        shift_table(call.floats("shift_table", a.shift_table)),
        gate_number(static_cast<float>(g.gate_number)),
        rules(call, x, call.integers("index", a.index), Matrix::kPerSample) {
    call.require_row_shape(x);
    call.require_eps(a.eps);
    call.require_same_shape(residual, x);
    call.require_vector(weight, x.width());
    call.require_vector(bias, x.width());
    if (g.gate_number != 1.0 && (g.gate || g.gate_table)) {
      call.fail("gate_number must be 1 beside a gate or gate_table, got ", g.gate_number);
    }
    gates = rules.check(gate, gate_table);
    scales = rules.check(scale, scale_table);
    shifts = rules.check(shift, shift_table);
    rules.require_index_used();
  }

  // The caller sets the operands that depend on where the results go: x, y and the residual's two.
  template <class Output>
  FusedNorm<Output> program(Call& call, const NormArguments& a) const {
    FusedNorm<Output> norm{};
    norm.rows = x.rows();
    norm.width = static_cast<int>(x.width());
    norm.constants = NormConstants::of(x.width(), a.eps);
    norm.layer_norm = !a.rms;
    norm.gate_number = gate_number;
    norm.weight = call.operand(weight);
    norm.bias = call.operand(bias);
    norm.gate = gates.operands(call);
    norm.scale = scales.operands(call);
    norm.shift = shifts.operands(call);
    norm.index = rules.index(call);
    return norm;
  }
};

struct CheckedRmsNorm {
  const View &x, &weight;
  double eps;

  CheckedRmsNorm(Call& call, const Tensor& input, const OptionalTensor& weight_tensor, double eps)
      : x(call.floats("input", input)), weight(call.floats("weight", weight_tensor)), eps(eps) {
    call.require_row_shape(x);
    call.require_eps(eps);
    call.require_vector(weight, x.width());
  }

  template <class Output>
  void run(Call& call, const Layout& dense_x, const Output& out) const {
    call.run(RmsNorm<Output>{x.rows(), static_cast<int>(x.width()),
                             NormConstants::of(x.width(), eps), call.operand(dense_x),
                             call.operand(weight), out});
  }
};

Tensor run_rmsnorm(const Tensor& input, const OptionalTensor& weight, double eps,
                   const OptionalTensor& given) {
  Call call("rmsnorm", "input", input);
  const CheckedRmsNorm n(call, input, weight, eps);
  Result out = call.result("out", given, n.x, {&n.x});
  if (!n.x.empty()) n.run(call, call.make_dense(n.x, out), call.operand(out.layout));
  return std::move(out.tensor);
}

std::pair<Tensor, OptionalTensor> run_fused(const NormArguments& a, const GateArguments& g,
                                            const OptionalTensor& given_y = {},
                                            const OptionalTensor& given_residual = {}) {
  Call call(g.residual ? "fused_scale_residual_norm_scale_shift" : "fused_norm_scale_shift", "x",
            a.x);
  const CheckedNorm checked(call, a, g);
  const View &x = checked.x, &residual = checked.residual;
  Result y = call.result("out", given_y, x, {&x, &residual});
  std::optional<Result> sum;
  if (g.residual) sum = call.result("residual_out", given_residual, residual, {&x, &residual});

  if (!x.empty()) {
    auto norm = checked.program<Operand>(call, a);
    norm.x = call.operand(call.make_dense(x, y));
    norm.y = call.operand(y.layout);
    if (sum) {
      norm.residual = call.operand(call.make_dense(residual, *sum));
      norm.residual_out = call.operand(sum->layout);
    }
    call.run(norm);
  }
  return {y.tensor, sum ? OptionalTensor(sum->tensor) : std::nullopt};
}

std::tuple<Tensor, Tensor, OptionalTensor> run_fused_fp8(const NormArguments& a,
                                                         const GateArguments& g, double min_scale) {
  Call call(g.residual ? "fp8.fused_scale_residual_norm_scale_shift" : "fp8.fused_norm_scale_shift",
            "x", a.x);
  const CheckedNorm checked(call, a, g);
  Fp8Result y(call, checked.x, min_scale);
  std::optional<Result> sum;
  if (g.residual) sum = call.result(checked.residual.dtype, checked.residual.axes);

  if (!y.empty()) {
    auto norm = checked.program<Fp8Rows>(call, a);
    norm.x = call.operand(call.make_dense(checked.x));
    norm.y = y.rows();
    if (sum) {
      // A copy cannot go into the sum's memory, because the kernel may read it again after the sum
      // has been stored.
      norm.residual = call.operand(call.make_dense(checked.residual));
      norm.residual_out = call.operand(sum->layout);
    }
    call.run(norm);
  }
  return std::tuple_cat(y.take(), std::tuple(sum ? OptionalTensor(sum->tensor) : std::nullopt));
}

void run_backward(Call& call, const NormArguments& a, CheckedNorm& n, const View& grad_y,
                  const View& grad_sum, Gradients& gradients) {
  if (n.x.empty() || !(grad_y.present() || grad_sum.present())) return gradients.zero_all();
  GatedResidualBackward sum{};
  sum.width = n.x.width();
  sum.gate_number = n.gate_number;
  sum.update = call.operand(call.make_dense(n.x));
  if (grad_sum.present()) sum.grad_sum = call.operand(gradients.make_dense(grad_sum, n.residual));
  sum.grad_residual = gradients.output(n.residual);
  sum.grad_update = gradients.output(n.x);
  sum.gate = n.gates.operands(call);
  sum.index = n.rules.index(call);
  const bool writes_activations = gradients.wants(n.x) || gradients.wants(n.residual);
  Passes passes(call, gradients, n.x.rows(), n.x.width(), sum.index);
  passes.add_modulation(kGateSlot, n.gate, n.gate_table, n.rules);
  // If only residual_out has a gradient, the norm plays no part, and the gated residual's own
  // backward does the work.
  if (!grad_y.present()) {
    gradients.zero({&n.weight, &n.bias, &n.scale, &n.scale_table, &n.shift, &n.shift_table});
    return passes.run(sum, writes_activations);
  }

  passes.add_modulation(kScaleSlot, n.scale, n.scale_table, n.rules);
  passes.add_modulation(kShiftSlot, n.shift, n.shift_table, n.rules);
  passes.add_vector(kWeightSlot, n.weight);
  passes.add_vector(kBiasSlot, n.bias);
  NormBackward norm{};
  norm.sum = sum;
  norm.constants = NormConstants::of(n.x.width(), a.eps);
  norm.layer_norm = !a.rms;
  if (n.residual.present()) norm.residual = call.operand(call.make_dense(n.residual));
  norm.weight = call.operand(n.weight);
  norm.bias = call.operand(n.bias);
  norm.grad_y = call.operand(gradients.make_dense(grad_y, n.x));
  norm.scale = n.scales.operands(call);
  passes.run(norm, writes_activations);
}

Tensor rmsnorm(Tensor input, OptionalTensor weight, double eps) {
  return run_rmsnorm(input, weight, eps, {});
}

void rmsnorm_out(Tensor input, OptionalTensor weight, double eps, Tensor out) {
  run_rmsnorm(input, weight, eps, out);
}

auto rmsnorm_backward(Tensor grad, int64_t wanted, Tensor input, OptionalTensor weight,
                      double eps) {
  Call call("rmsnorm_backward", "input", input);
  NormArguments a{input, weight};
  a.rms = true;
  a.eps = eps;
  CheckedNorm n(call, a, GateArguments{}, "input");
  const View& grad_y = call.gradient("grad", grad, n.x);
  Gradients gradients(call, wanted, n.x, {&n.x, &n.weight});
  run_backward(call, a, n, grad_y, /*grad_sum=*/{}, gradients);
  return gradients.take<2>();
}

Tensor norm(Tensor x, OptionalTensor weight, OptionalTensor bias, OptionalTensor scale,
            OptionalTensor shift, bool rms, double eps, OptionalTensor scale_table,
            OptionalTensor shift_table, OptionalTensor index) {
  const NormArguments a{x, weight, bias, scale, shift, rms, eps, scale_table, shift_table, index};
  return run_fused(a, GateArguments{}).first;
}

void norm_out(Tensor x, OptionalTensor weight, OptionalTensor bias, OptionalTensor scale,
              OptionalTensor shift, bool rms, double eps, Tensor out, OptionalTensor scale_table,
              OptionalTensor shift_table, OptionalTensor index) {
  const NormArguments a{x, weight, bias, scale, shift, rms, eps, scale_table, shift_table, index};
  run_fused(a, GateArguments{}, out);
}

auto norm_backward(Tensor grad, int64_t wanted, Tensor x, OptionalTensor weight,
                   OptionalTensor bias, OptionalTensor scale, OptionalTensor shift, bool rms,
                   double eps, OptionalTensor scale_table, OptionalTensor shift_table,
                   OptionalTensor index) {
  Call call("fused_norm_scale_shift_backward", "x", x);
  const NormArguments a{x, weight, bias, scale, shift, rms, eps, scale_table, shift_table, index};
  CheckedNorm n(call, a);
  const View& grad_y = call.gradient("grad", grad, n.x);
  Gradients gradients(
      call, wanted, n.x,
      {&n.x, &n.weight, &n.bias, &n.scale, &n.shift, &n.scale_table, &n.shift_table});
  run_backward(call, a, n, grad_y, /*grad_sum=*/{}, gradients);
  return gradients.take<7>();
}

std::tuple<Tensor, Tensor> residual_norm(Tensor residual, Tensor x, OptionalTensor gate,
                                         OptionalTensor weight, OptionalTensor bias,
                                         OptionalTensor scale, OptionalTensor shift, bool rms,
                                         double eps, double gate_number, OptionalTensor gate_table,
                                         OptionalTensor scale_table, OptionalTensor shift_table,
                                         OptionalTensor index) {
  const NormArguments a{x, weight, bias, scale, shift, rms, eps, scale_table, shift_table, index};
  const auto [y, sum] = run_fused(a, {residual, gate, gate_number, gate_table});
  return {y, *sum};
}

void residual_norm_out(Tensor residual, Tensor x, OptionalTensor gate, OptionalTensor weight,
                       OptionalTensor bias, OptionalTensor scale, OptionalTensor shift, bool rms,
                       double eps, Tensor out, Tensor residual_out, double gate_number,
                       OptionalTensor gate_table, OptionalTensor scale_table,
                       OptionalTensor shift_table, OptionalTensor index) {
  const NormArguments a{x, weight, bias, scale, shift, rms, eps, scale_table, shift_table, index};
  run_fused(a, {residual, gate, gate_number, gate_table}, out, residual_out);
}

auto residual_norm_backward(OptionalTensor grad, OptionalTensor grad_residual_out, int64_t wanted,
                            Tensor residual, Tensor x, OptionalTensor gate, OptionalTensor weight,
                            OptionalTensor bias, OptionalTensor scale, OptionalTensor shift,
                            bool rms, double eps, double gate_number, OptionalTensor gate_table,
                            OptionalTensor scale_table, OptionalTensor shift_table,
                            OptionalTensor index) {
  Call call("fused_scale_residual_norm_scale_shift_backward", "x", x);
  const NormArguments a{x, weight, bias, scale, shift, rms, eps, scale_table, shift_table, index};
  const GateArguments g{residual, gate, gate_number, gate_table};
  CheckedNorm n(call, a, g);
  const View& grad_y = call.gradient("grad", grad, n.x);
  const View& grad_sum = call.gradient("grad_residual_out", grad_residual_out, n.x);
  Gradients gradients(call, wanted, n.residual,
                      {&n.residual, &n.x, &n.gate, &n.weight, &n.bias, &n.scale, &n.shift,
                       &n.gate_table, &n.scale_table, &n.shift_table});
  run_backward(call, a, n, grad_y, grad_sum, gradients);
  return gradients.take<10>();
}

auto fp8_rmsnorm(Tensor input, OptionalTensor weight, double eps, double min_scale) {
  Call call("fp8.rmsnorm", "input", input);
  const CheckedRmsNorm n(call, input, weight, eps);
  Fp8Result out(call, n.x, min_scale);
  if (!out.empty()) n.run(call, call.make_dense(n.x), out.rows());
  return out.take();
}

std::tuple<Tensor, Tensor> fp8_norm(Tensor x, OptionalTensor weight, OptionalTensor bias,
                                    OptionalTensor scale, OptionalTensor shift, bool rms,
                                    double eps, double min_scale, OptionalTensor scale_table,
                                    OptionalTensor shift_table, OptionalTensor index) {
  const NormArguments a{x, weight, bias, scale, shift, rms, eps, scale_table, shift_table, index};
  const auto [data, scales, sum] = run_fused_fp8(a, GateArguments{}, min_scale);
  return {data, scales};
}

std::tuple<Tensor, Tensor, Tensor> fp8_residual_norm(
    Tensor residual, Tensor x, OptionalTensor gate, OptionalTensor weight, OptionalTensor bias,
    OptionalTensor scale, OptionalTensor shift, bool rms, double eps, double min_scale,
    double gate_number, OptionalTensor gate_table, OptionalTensor scale_table,
    OptionalTensor shift_table, OptionalTensor index) {
  const NormArguments a{x, weight, bias, scale, shift, rms, eps, scale_table, shift_table, index};
  const auto [data, scales, sum] =
      run_fused_fp8(a, {residual, gate, gate_number, gate_table}, min_scale);
  return {data, scales, *sum};
}

const std::string kNormOperands =
    "Tensor? weight, Tensor? bias, Tensor? scale, Tensor? shift, bool rms";
const std::string kNormOptions =
    "Tensor? scale_table=None, Tensor? shift_table=None, Tensor? index=None";
const std::string kGatedOperands = "Tensor residual, Tensor x, Tensor? gate, " + kNormOperands;
const std::string kGateOptions = "float gate_number=1.0, Tensor? gate_table=None, " + kNormOptions;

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
    {"rmsnorm_backward",
     "(Tensor grad, int wanted, Tensor input, Tensor? weight=None, float eps=1e-6)" + returns(2),
     TORCH_BOX(&rmsnorm_backward)},
    {"fused_norm_scale_shift_backward",
     "(Tensor grad, int wanted, Tensor x, " + kNormOperands + ", float eps=1e-5, " + kNormOptions +
         ")" + returns(7),
     TORCH_BOX(&norm_backward)},
    {"fused_scale_residual_norm_scale_shift_backward",
     "(Tensor? grad, Tensor? grad_residual_out, int wanted, " + kGatedOperands +
         ", float eps=1e-5, " + kGateOptions + ")" + returns(10),
     TORCH_BOX(&residual_norm_backward)},
    {"fp8_rmsnorm",
     "(Tensor input, Tensor? weight=None, float eps=1e-6, float min_scale=0.0)" + returns(2),
     TORCH_BOX(&fp8_rmsnorm)},
    {"fp8_fused_norm_scale_shift",
     "(Tensor x, " + kNormOperands + ", float eps=1e-5, float min_scale=0.0, " + kNormOptions +
         ")" + returns(2),
     TORCH_BOX(&fp8_norm)},
    {"fp8_fused_scale_residual_norm_scale_shift",
     "(" + kGatedOperands + ", float eps=1e-5, float min_scale=0.0, " + kGateOptions + ")" +
         returns(3),
     TORCH_BOX(&fp8_residual_norm)},
};

}  // namespace

DITFUSE_REGISTER(kOps)

}  // namespace ditfuse
