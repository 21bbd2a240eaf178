#include "binding/call.h"
#include "binding/registry.h"
#include "ops/activation/activation.h"

namespace ditfuse {
namespace {

using Kind = Activation::Kind;

Tensor run(const char* name, Kind kind, const Tensor& a_tensor, const OptionalTensor& b_tensor,
           const OptionalTensor& given) {
  const char* const a_name = b_tensor ? "a" : "x";
  Call call(name, a_name, a_tensor);
  const View& a = call.floats(a_name, a_tensor);
  const View& b = call.floats("b", b_tensor);
  call.require_same_shape(b, a);
  if (!a.empty()) call.require_rows(a_name, a.rows());
  Result out = call.result("out", given, a, {&a, &b});
  if (a.empty()) return std::move(out.tensor);

  const Layout inputs = call.stream(a, out);
  const Layout factors = b.present() ? call.stream(b, out) : Layout{};
  // With no gaps between rows, their width no longer matters to alignment or occupancy.
  const bool flat = inputs.is_contiguous() && factors.is_contiguous() && out.layout.is_contiguous();
  const auto operand = [&](const Layout& layout) {
    return call.operand(flat ? layout.as_one_row() : layout);
  };
  call.run(Activation{flat ? 1 : a.rows(), flat ? a.rows() * a.width() : a.width(), kind,
                      operand(inputs), b.present() ? operand(factors) : Operand{},
                      operand(out.layout)});
  return std::move(out.tensor);
}

Kind gelu_kind(bool tanh) { return tanh ? Kind::kGeluTanh : Kind::kGeluExact; }

Tensor silu_mul(Tensor a, Tensor b) { return run("silu_mul", Kind::kSilu, a, b, {}); }
void silu_mul_out(Tensor a, Tensor b, Tensor out) { run("silu_mul", Kind::kSilu, a, b, out); }

Tensor gelu_mul(Tensor a, Tensor b, bool tanh) {
  return run("gelu_mul", gelu_kind(tanh), a, b, {});
}
void gelu_mul_out(Tensor a, Tensor b, bool tanh, Tensor out) {
  run("gelu_mul", gelu_kind(tanh), a, b, out);
}

Tensor gelu(Tensor x, bool tanh) { return run("gelu", gelu_kind(tanh), x, {}, {}); }
void gelu_out(Tensor x, bool tanh, Tensor out) { run("gelu", gelu_kind(tanh), x, {}, out); }

const OpEntry kOps[] = {
    {"silu_mul", "(Tensor a, Tensor b) -> Tensor", TORCH_BOX(&silu_mul)},
    {"silu_mul_out", "(Tensor a, Tensor b, Tensor(a!) out) -> ()", TORCH_BOX(&silu_mul_out)},
    {"gelu_mul", "(Tensor a, Tensor b, bool tanh=False) -> Tensor", TORCH_BOX(&gelu_mul)},
    {"gelu_mul_out", "(Tensor a, Tensor b, bool tanh, Tensor(a!) out) -> ()",
     TORCH_BOX(&gelu_mul_out)},
    {"gelu", "(Tensor x, bool tanh=False) -> Tensor", TORCH_BOX(&gelu)},
    {"gelu_out", "(Tensor x, bool tanh, Tensor(a!) out) -> ()", TORCH_BOX(&gelu_out)},
};

}  // namespace

DITFUSE_REGISTER(kOps)

}  // namespace ditfuse
