#include "binding/fp8.h"
#include "binding/registry.h"
#include "ops/quantize/quantize.h"

namespace ditfuse {
namespace {

using Kind = ActivationKind;

void require_prefix(const Call& call, const View& prefix, const View& a) {
  if (prefix.dtype != a.dtype) {
    call.fail("prefix must have ", a.name, "'s dtype, ", info(a.dtype).name, ", got ",
              info(prefix.dtype).name);
  }
  bool fits = prefix.rank() == a.rank();
  for (int axis = 0; fits && axis < a.rank() - 1; ++axis)
    fits = prefix.axes[axis].size == a.axes[axis].size;
  if (!fits) {
    call.fail("prefix must have ", a.name, "'s shape ", shape_text(a.axes),
              " but for the last axis, got ", shape_text(prefix.axes));
  }
}

auto run(const char* name, std::optional<Kind> kind, const Tensor& a_tensor,
         const OptionalTensor& b_tensor, double min_scale, const OptionalTensor& prefix_tensor) {
  const char* const a_name = b_tensor ? "a" : "x";
  Call call(name, a_name, a_tensor);
  const View& a = call.floats(a_name, a_tensor);
  const View& b = call.floats("b", b_tensor);
  const View& prefix = call.floats("prefix", prefix_tensor);
  call.require_same_shape(b, a);
  if (prefix.present()) require_prefix(call, prefix, a);
  const int64_t seam = prefix.present() ? prefix.width() : 0;
  Fp8Result out(call, a, min_scale, seam);
  if (out.empty()) return out.take();

  const auto dense = [&](const View& view) {
    return view.present() && !view.empty() ? call.operand(call.make_dense(view)) : Operand{};
  };
  Quantize op{};
  op.rows = a.rows();
  op.out = out.rows();
  op.width = op.out.width;
  if (a.empty()) {
    op.a = dense(prefix);
  } else {
    op.seam = static_cast<int>(seam);
    op.activates = kind.has_value();
    op.kind = kind.value_or(Kind{});
    op.prefix = dense(prefix);
    op.a = dense(a);
    op.b = dense(b);
  }
  call.run(op);
  return out.take();
}

auto quantize(Tensor x, double min_scale, OptionalTensor prefix) {
  return run("fp8.quantize", std::nullopt, x, {}, min_scale, prefix);
}
auto gelu(Tensor x, bool tanh, double min_scale, OptionalTensor prefix) {
  return run("fp8.gelu", gelu_kind(tanh), x, {}, min_scale, prefix);
}
auto silu_mul(Tensor a, Tensor b, double min_scale, OptionalTensor prefix) {
  return run("fp8.silu_mul", Kind::kSilu, a, b, min_scale, prefix);
}
auto gelu_mul(Tensor a, Tensor b, bool tanh, double min_scale, OptionalTensor prefix) {
  return run("fp8.gelu_mul", gelu_kind(tanh), a, b, min_scale, prefix);
}

const std::string kOptions = "float min_scale=0.0, Tensor? prefix=None)" + returns(2);

const OpEntry kOps[] = {
    {"fp8_quantize", "(Tensor x, " + kOptions, TORCH_BOX(&quantize)},
    {"fp8_gelu", "(Tensor x, bool tanh=False, " + kOptions, TORCH_BOX(&gelu)},
    {"fp8_silu_mul", "(Tensor a, Tensor b, " + kOptions, TORCH_BOX(&silu_mul)},
    {"fp8_gelu_mul", "(Tensor a, Tensor b, bool tanh=False, " + kOptions, TORCH_BOX(&gelu_mul)},
};

}  // namespace

DITFUSE_REGISTER(kOps)

}  // namespace ditfuse
