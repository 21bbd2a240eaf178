#include "binding/passes.h"
#include "binding/registry.h"
#include "ops/rope/rope.h"

namespace ditfuse {
namespace {

struct SideViews {
  const View& x;
  const View& weight;
  const View& bias;
  bool across_heads = false;
};

void check_heads(const Call& call, const View& q, const View& k, bool rotates) {
  if (q.rank() != 3 && q.rank() != 4) {
    call.fail("q must be [B, S, H, d] or [S, H, d], got ", shape_text(q.axes));
  }
  if (!k.present()) return;
  const bool alike = k.rank() == q.rank() && k.width() == q.width() &&
                     (q.rank() == 3 || k.size(0) == q.size(0)) &&
                     (!rotates || k.size(-3) == q.size(-3));
  if (!alike) {
    call.fail("k must match q's shape ", shape_text(q.axes), " but for the heads",
              rotates ? "" : " and tokens", ", got ", shape_text(k.axes));
  }
}

// Checks one side's limits, weight and bias. Returns whether those span a whole token, which makes
// the norm one across heads.
bool check_side(const Call& call, const SideViews& side) {
  const View& x = side.x;
  const View& given = side.weight.present() ? side.weight : side.bias;
  if (!x.present()) return false;
  const int64_t token_width = x.size(-2) * x.width();
  if (!x.empty()) call.require_rows(x.name, x.rows());
  if (token_width > kMaxRows)
    call.fail(x.name, " is limited to H * d of 2^31 - 1, got ", token_width);
  if (!given.present()) return false;
  if (given.rank() != 1 || (given.width() != x.width() && given.width() != token_width)) {
    call.fail(given.name, " must have shape [", x.width(), "], for each head, or [", token_width,
              "], for the whole token, got ", shape_text(given.axes));
  }
  call.require_vector(side.bias, given.width());
  return given.width() != x.width();
}

// Returns the table broadcast over the tokens and heads of x.
Layout check_table(const Call& call, const View& table, const View& x) {
  Axes shape = x.axes;
  shape.back().size = table.width();
  const Layout layout = table.rank() == 2 ? table.with_unit_axis(1) : Layout(table);
  std::optional<Layout> result = broadcast_to(layout, shape);
  if (!result) {
    call.fail(table.name, " must be [S, ", table.width(), "] or broadcast to ", shape_text(shape),
              " (one a sample is [B, S, 1, ", table.width(), "]), got ", shape_text(table.axes));
  }
  return *std::move(result);
}

// Returns how many channels of a head are rotated.
int64_t check_rotation(const Call& call, const View& q, const View& cos, const View& sin,
                       std::optional<int64_t> rotary_dim) {
  if (cos.present() != sin.present()) {
    call.fail("cos and sin must both be tensors or both be None, got only ",
              cos.present() ? "cos" : "sin");
  }
  if (!cos.present()) return 0;
  const int64_t size = rotary_dim.value_or(q.width());
  if (size < 0 || size > q.width() || size % 2 != 0) {
    call.fail("rotary_dim, by default q's head size, must be even and from 0 to ", q.width(),
              ", got ", size);
  }
  if (cos.rank() == 0 || (cos.width() != size && cos.width() != size / 2)) {
    call.fail("cos must end in ", size / 2, " values, one a pair, or ", size,
              ", one a channel, got ", shape_text(cos.axes));
  }
  call.require_same_shape(sin, cos);
  return size;
}

HeadOperand head_operand(Call& call, const Layout& layout) {
  return {call.operand(layout.without_axis(-2)), layout.axis(-2).stride};
}

struct Arguments {
  const Tensor& q;
  const OptionalTensor &k, &q_weight, &k_weight, &cos, &sin;
  std::optional<bool> rms;
  bool interleaved;
  double eps;
  std::optional<int64_t> rotary_dim;
  const OptionalTensor &q_bias, &k_bias;
};

class Checked {
 public:
  Checked(Call& call, const Arguments& a)
      : q{call.floats("q", a.q), used(call, "q_weight", a.q_weight, a.rms.has_value()),
          used(call, "q_bias", a.q_bias, a.rms.has_value())},
        k{call.floats("k", a.k), used(call, "k_weight", a.k_weight, a.rms && a.k),
          used(call, "k_bias", a.k_bias, a.rms && a.k)},
        call_(call),
        arguments_(a),
        cos_(call.floats("cos", a.cos)),
        sin_(call.floats("sin", a.sin)) {
    call.require_eps(a.eps);
    if (a.rms == true && (q.bias.present() || k.bias.present())) {
      call.fail(q.bias.present() ? "q_bias" : "k_bias", " needs the layer norm, got the RMS norm");
    }
    check_heads(call, q.x, k.x, cos_.present());
    q.across_heads = check_side(call, q);
    k.across_heads = check_side(call, k);
    rotary_size_ = check_rotation(call, q.x, cos_, sin_, a.rotary_dim);
    if (cos_.present()) check_table(call, cos_, q.x);
    if (cos_.present() && a.k) check_table(call, cos_, k.x);
  }

  RopeSettings settings() const {
    using Norm = RopeSettings::Norm;
    const std::optional<bool> rms = arguments_.rms;
    RopeSettings rope{};
    rope.head_size = static_cast<int>(q.x.width());
    rope.rotary_size = static_cast<int>(rotary_size_);
    rope.norm = !rms ? Norm::kNone : *rms ? Norm::kRms : Norm::kLayer;
    rope.interleaved = arguments_.interleaved;
    if (rotary_size_ > 0) {
      rope.table_per_pair = cos_.width() != rotary_size_;
      rope.cos = head_operand(call_, check_table(call_, cos_, q.x));
      rope.sin = head_operand(call_, check_table(call_, sin_, q.x));
    }
    return rope;
  }

  // The side must not be empty. `x` is its input with contiguous columns.
  RopeSide side(const SideViews& views, const Layout& x, const Layout* out) const {
    const auto parameter = [&](const View& view) {
      // A weight that spans the token has a separate slice for each head.
      const bool spans_token = views.across_heads && view.present();
      return HeadOperand{call_.operand(view), spans_token ? x.width() * view.axis(0).stride : 0};
    };
    RopeSide side;
    side.heads = static_cast<int>(x.size(-2));
    side.tokens = x.rows() / side.heads;
    side.across_heads = views.across_heads;
    side.constants =
        NormConstants::of(x.width() * (side.across_heads ? side.heads : 1), arguments_.eps);
    side.x = head_operand(call_, x);
    if (out) side.out = head_operand(call_, *out);
    side.weight = parameter(views.weight);
    side.bias = parameter(views.bias);
    return side;
  }

  SideViews q, k;

 private:
  static const View& used(Call& call, const char* name, const OptionalTensor& tensor,
                          bool is_used) {
    return call.floats(name, is_used ? tensor : std::nullopt);
  }

  Call& call_;
  const Arguments& arguments_;
  const View &cos_, &sin_;
  int64_t rotary_size_;
};

std::tuple<Tensor, Tensor> run(const Arguments& a, const OptionalTensor& given_q = {},
                               const OptionalTensor& given_k = {}) {
  Call call("qk_norm_rope", "q", a.q);
  const Checked checked(call, a);
  const SideViews &q = checked.q, &k = checked.k;
  if (given_q && given_k.has_value() != a.k.has_value()) {
    call.fail("k_out must be given exactly when k is, got only ", a.k ? "k" : "k_out");
  }
  Result q_out = call.result("q_out", given_q, q.x, {&q.x});
  // A schema's results cannot be None, so an empty tensor stands for the absent k.
  Result k_out =
      a.k ? call.result("k_out", given_k, k.x, {&k.x}) : call.result(q.x.dtype, {{0, 0}});
  const auto side = [&](const SideViews& views, Result& out) {
    if (out.layout.empty()) return RopeSide{};
    return checked.side(views, call.make_dense(views.x, out), &out.layout);
  };
  if (!q_out.layout.empty() || !k_out.layout.empty()) {
    call.run(Rope{checked.settings(), {side(q, q_out), side(k, k_out)}});
  }
  return {q_out.tensor, k_out.tensor};
}

RopeSettings transposed_settings(const Checked& checked) {
  RopeSettings settings = checked.settings();
  settings.transposed = true;
  return settings;
}

// Without a norm, the backward is the forward kernel with the rotation transposed. Only the shapes
// of q and k are used, so autograd need not keep their values.
void run_rotation_backward(Call& call, const Checked& checked, const View& grad_q,
                           const View& grad_k, Gradients& gradients) {
  const auto side = [&](const SideViews& views, const View& grad) {
    if (!grad.present()) gradients.zero({&views.x});
    if (!grad.present() || views.x.empty() || !gradients.wants(views.x)) return RopeSide{};
    return checked.side(views, gradients.make_dense(grad, views.x), &gradients.of(views.x).layout);
  };
  const RopeSide q = side(checked.q, grad_q), k = side(checked.k, grad_k);
  if (q.rows() + k.rows() > 0) call.run(Rope{transposed_settings(checked), {q, k}});
}

void run_side_backward(Call& call, const Checked& checked, const SideViews& views, const View& grad,
                       Gradients& gradients) {
  if (!grad.present() || views.x.empty())
    return gradients.zero({&views.x, &views.weight, &views.bias});
  const bool writes_input = gradients.wants(views.x);
  const Layout incoming = gradients.make_dense(grad, views.x);
  RopeBackward rope{transposed_settings(checked), {}, head_operand(call, incoming)};
  const Layout x = call.make_dense(views.x);
  rope.side = checked.side(views, x, writes_input ? &gradients.of(views.x).layout : nullptr);
  const int64_t width = x.width() * (views.across_heads ? rope.side.heads : 1);
  Passes passes(call, gradients, rope.side.rows(), width);
  passes.add_vector(kWeightSlot, views.weight);
  passes.add_vector(kBiasSlot, views.bias);
  passes.run(rope, writes_input);
}

auto rope_backward(OptionalTensor grad_q, OptionalTensor grad_k, int64_t wanted, Tensor q,
                   OptionalTensor k, OptionalTensor q_weight, OptionalTensor k_weight,
                   OptionalTensor cos, OptionalTensor sin, std::optional<bool> rms,
                   bool interleaved, double eps, std::optional<int64_t> rotary_dim,
                   OptionalTensor q_bias, OptionalTensor k_bias) {
  Call call("qk_norm_rope_backward", "q", q);
  const Arguments a{q,   k,           q_weight, k_weight,   cos,    sin,
                    rms, interleaved, eps,      rotary_dim, q_bias, k_bias};
  const Checked c(call, a);
  const View& for_q = call.gradient("grad_q", grad_q, c.q.x);
  if (grad_k && !k) call.fail("grad_k needs k, got None");
  const View& for_k = call.gradient("grad_k", grad_k, c.k.x);
  Gradients gradients(call, wanted, c.q.x,
                      {&c.q.x, &c.k.x, &c.q.weight, &c.k.weight, &c.q.bias, &c.k.bias});
  if (rms.has_value()) {
    run_side_backward(call, c, c.q, for_q, gradients);
    run_side_backward(call, c, c.k, for_k, gradients);
  } else {
    run_rotation_backward(call, c, for_q, for_k, gradients);
  }
  return gradients.take<6>();
}

std::tuple<Tensor, Tensor> rope(Tensor q, OptionalTensor k, OptionalTensor q_weight,
                                OptionalTensor k_weight, OptionalTensor cos, OptionalTensor sin,
                                std::optional<bool> rms, bool interleaved, double eps,
                                std::optional<int64_t> rotary_dim, OptionalTensor q_bias,
                                OptionalTensor k_bias) {
  return run(
      {q, k, q_weight, k_weight, cos, sin, rms, interleaved, eps, rotary_dim, q_bias, k_bias});
}

void rope_out(Tensor q, OptionalTensor k, OptionalTensor q_weight, OptionalTensor k_weight,
              OptionalTensor cos, OptionalTensor sin, std::optional<bool> rms, bool interleaved,
              double eps, std::optional<int64_t> rotary_dim, OptionalTensor q_bias,
              OptionalTensor k_bias, Tensor q_out, OptionalTensor k_out) {
  run({q, k, q_weight, k_weight, cos, sin, rms, interleaved, eps, rotary_dim, q_bias, k_bias},
      q_out, k_out);
}

const std::string kOperands =
    "Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor? cos, Tensor? sin, ";
const std::string kOptions =
    "bool? rms=True, bool interleaved=True, float eps=1e-6, int? rotary_dim=None, "
    "Tensor? q_bias=None, Tensor? k_bias=None)";

const OpEntry kOps[] = {
    {"qk_norm_rope", "(" + kOperands + kOptions + returns(2), TORCH_BOX(&rope)},
    {"qk_norm_rope_backward",
     "(Tensor? grad_q, Tensor? grad_k, int wanted, " + kOperands + kOptions + returns(6),
     TORCH_BOX(&rope_backward)},
    {"qk_norm_rope_out",
     "(" + kOperands +
         "bool? rms, bool interleaved, float eps, int? rotary_dim, Tensor? q_bias, "
         "Tensor? k_bias, Tensor(a!) q_out, Tensor(b!)? k_out) -> ()",
     TORCH_BOX(&rope_out)},
};

}  // namespace

DITFUSE_REGISTER(kOps)

}  // namespace ditfuse
