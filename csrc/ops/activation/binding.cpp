#include <algorithm>

#include "binding/gradients.h"
#include "binding/registry.h"
#include "ops/activation/activation.h"

namespace ditfuse {
namespace {

using Kind = ActivationKind;

struct Operands {
  const View &a, &b;

  static const char* anchor_name(const OptionalTensor& b) { return b ? "a" : "x"; }

  Operands(Call& call, const Tensor& a_tensor, const OptionalTensor& b_tensor)
      : a(call.floats(anchor_name(b_tensor), a_tensor)), b(call.floats("b", b_tensor)) {
    call.require_same_shape(b, a);
    if (!a.empty()) call.require_rows(a.name, a.rows());
  }
};

// Sets the op's size, and each operand from its layout. A default Layout leaves its operand absent.
void lay_out(Call& call, Activation& op,
             std::initializer_list<std::pair<Operand*, const Layout*>> operands) {
  // If every tensor is contiguous, treat it as one long row, so that an awkward width costs neither
  // alignment nor idle threads.
  const bool flat = std::all_of(operands.begin(), operands.end(),
                                [](const auto& pair) { return pair.second->is_contiguous(); });
  const Layout& first = *operands.begin()->second;
  op.rows = flat ? 1 : first.rows();
  op.width = flat ? first.rows() * first.width() : first.width();
  for (const auto& [operand, layout] : operands) {
    if (layout->data) *operand = call.operand(flat ? layout->as_one_row() : *layout);
  }
}

Tensor run(const char* name, Kind kind, const Tensor& a_tensor, const OptionalTensor& b_tensor,
           const OptionalTensor& given) {
  Call call(name, Operands::anchor_name(b_tensor), a_tensor);
  const auto [a, b] = Operands(call, a_tensor, b_tensor);
  Result out = call.result("out", given, a, {&a, &b});
  if (a.empty()) return std::move(out.tensor);

  const Layout inputs = call.make_dense(a, out);
  const Layout factors = b.present() ? call.make_dense(b, out) : Layout{};
  Activation op{};
  op.kind = kind;
  lay_out(call, op, {{&op.a, &inputs}, {&op.b, &factors}, {&op.out, &out.layout}});
  call.run(op);
  return std::move(out.tensor);
}

template <size_t kResults>
auto run_backward(const char* name, Kind kind, const Tensor& grad_tensor, int64_t wanted,
                  const Tensor& a_tensor, const OptionalTensor& b_tensor) {
  Call call(name, Operands::anchor_name(b_tensor), a_tensor);
  const auto [a, b] = Operands(call, a_tensor, b_tensor);
  const View& grad = call.gradient("grad", grad_tensor, a);
  Gradients gradients =
      b_tensor ? Gradients(call, wanted, a, {&a, &b}) : Gradients(call, wanted, a, {&a});
  if (a.empty() || wanted == 0) return gradients.take<kResults>();

  const Layout none;
  const Layout inputs = call.make_dense(a), factors = b.present() ? call.make_dense(b) : none;
  const Layout incoming = gradients.make_dense(grad, a);
  ActivationBackward op{};
  op.kind = kind;
  lay_out(call, op,
          {{&op.a, &inputs},
           {&op.b, &factors},
           {&op.grad, &incoming},
           {&op.out, gradients.wants(a) ? &gradients.of(a).layout : &none},
           {&op.grad_b, gradients.wants(b) ? &gradients.of(b).layout : &none}});
  call.run(op);
  return gradients.take<kResults>();
}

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

auto silu_mul_backward(Tensor grad, int64_t wanted, Tensor a, Tensor b) {
  return run_backward<2>("silu_mul_backward", Kind::kSilu, grad, wanted, a, b);
}
auto gelu_mul_backward(Tensor grad, int64_t wanted, Tensor a, Tensor b, bool tanh) {
  return run_backward<2>("gelu_mul_backward", gelu_kind(tanh), grad, wanted, a, b);
}
Tensor gelu_backward(Tensor grad, int64_t wanted, Tensor x, bool tanh) {
  return std::get<0>(run_backward<1>("gelu_backward", gelu_kind(tanh), grad, wanted, x, {}));
}

const OpEntry kOps[] = {
    {"silu_mul", "(Tensor a, Tensor b) -> Tensor", TORCH_BOX(&silu_mul)},
    {"silu_mul_out", "(Tensor a, Tensor b, Tensor(a!) out) -> ()", TORCH_BOX(&silu_mul_out)},
    {"gelu_mul", "(Tensor a, Tensor b, bool tanh=False) -> Tensor", TORCH_BOX(&gelu_mul)},
    {"gelu_mul_out", "(Tensor a, Tensor b, bool tanh, Tensor(a!) out) -> ()",
     TORCH_BOX(&gelu_mul_out)},
    {"gelu", "(Tensor x, bool tanh=False) -> Tensor", TORCH_BOX(&gelu)},
    {"gelu_out", "(Tensor x, bool tanh, Tensor(a!) out) -> ()", TORCH_BOX(&gelu_out)},
    {"silu_mul_backward", "(Tensor grad, int wanted, Tensor a, Tensor b)" + returns(2),
     TORCH_BOX(&silu_mul_backward)},
    {"gelu_mul_backward",
     "(Tensor grad, int wanted, Tensor a, Tensor b, bool tanh=False)" + returns(2),
     TORCH_BOX(&gelu_mul_backward)},
    {"gelu_backward", "(Tensor grad, int wanted, Tensor x, bool tanh=False) -> Tensor",
     TORCH_BOX(&gelu_backward)},
};

}  // namespace

DITFUSE_REGISTER(kOps)

}  // namespace ditfuse
