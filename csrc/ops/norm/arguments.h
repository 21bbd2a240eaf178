// The norms' arguments and their checks, which the forward and the backward ops share.
#pragma once

#include "binding/modulation.h"

namespace ditfuse {

using Maybe = OptionalTensor;

inline const std::string kNormOperands =
    "Tensor? weight, Tensor? bias, Tensor? scale, Tensor? shift, bool rms";
inline const std::string kNormOptions =
    "Tensor? scale_table=None, Tensor? shift_table=None, Tensor? index=None";
inline const std::string kGatedOperands =
    "Tensor residual, Tensor x, Tensor? gate, " + kNormOperands;
inline const std::string kGateOptions =
    "float gate_number=1.0, Tensor? gate_table=None, " + kNormOptions;

inline void require_normalizable(const Call& call, const View& x, double eps) {
  if (x.rank() == 0) call.fail(x.name, " must have at least one axis, got []");
  call.require_eps(eps);
  if (x.empty()) return;
  call.require_rows(x.name, x.rows());
  if (x.width() > kMaxRows)
    call.fail(x.name, " is limited to a width of 2^31 - 1, got ", x.width());
}

// Of both fused norms; the plain one leaves out the first four.
struct NormArguments {
  Maybe residual, gate, gate_table;
  double gate_number;
  Tensor x;
  Maybe weight, bias, scale, shift;
  bool rms;
  double eps;
  Maybe scale_table, shift_table, index;
};

struct CheckedNorm {
  const View &x, &residual, &weight, &bias;
  const View &gate, &gate_table, &scale, &scale_table, &shift, &shift_table;
  ModulationRules rules;
  ModulationLayouts gates, scales, shifts;

  CheckedNorm(Call& call, const NormArguments& a, const char* x_name = "x")
      : x(call.floats(x_name, a.x)),
        residual(call.floats("residual", a.residual)),
        weight(call.floats("weight", a.weight)),
        bias(call.floats("bias", a.rms ? std::nullopt : a.bias)),
        gate(call.floats("gate", a.gate)),
        gate_table(call.floats("gate_table", a.gate_table)),
        scale(call.floats("scale", a.scale)),
        scale_table(call.floats("scale_table", a.scale_table)),
        shift(call.floats("shift", a.shift)),
        shift_table(call.floats("shift_table", a.shift_table)),
        rules(call, x, call.integers("index", a.index), Matrix::kPerSample) {
    require_normalizable(call, x, a.eps);
    call.require_same_shape(residual, x);
    call.require_vector(weight, x.width());
    call.require_vector(bias, x.width());
    if (a.gate_number != 1.0 && (a.gate || a.gate_table)) {
      call.fail("gate_number must be 1 beside a gate or gate_table, got ", a.gate_number);
    }
    gates = rules.check(gate, gate_table);
    scales = rules.check(scale, scale_table);
    shifts = rules.check(shift, shift_table);
    rules.require_index_used();
  }
};

}  // namespace ditfuse
