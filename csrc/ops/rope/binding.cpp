#include "binding/call.h"
#include "binding/registry.h"
#include "ops/rope/rope.h"

namespace ditfuse {
namespace {

using Maybe = OptionalTensor;

struct SideViews {
  const View& x;
  const View& weight;
  const View& bias;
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

// Whether the weight and bias span a whole token.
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

// A table broadcast over the tokens and heads of x.
Layout check_table(const Call& call, const View& table, const View& x) {
  Layout layout = table;
  if (table.rank() == 2) layout.axes.insert(layout.axes.begin() + 1, {1, 0});
  Axes shape = x.axes;
  shape.back().size = table.width();
  std::optional<Layout> result = broadcast_to(layout, shape);
  if (!result) {
    call.fail(table.name, " must be [S, ", table.width(), "] or broadcast to ", shape_text(shape),
              " (one a sample is [B, S, 1, ", table.width(), "]), got ", shape_text(table.axes));
  }
  return *std::move(result);
}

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
  return {call.operand(layout.without_axis(-2)), layout.axis(-2).step};
}

RopeSide side_operands(Call& call, const SideViews& views, bool across_heads, double eps,
                       Result& out) {
  const View& x = views.x;
  if (x.empty()) return {};
  const auto parameter = [&](const View& view) {
    const int64_t head_step = across_heads && view.present() ? x.width() * view.axis(0).step : 0;
    return HeadOperand{call.operand(view), head_step};
  };
  RopeSide side;
  side.heads = static_cast<int>(x.size(-2));
  side.tokens = x.rows() / side.heads;
  side.across_heads = across_heads;
  side.population = Population::of(x.width() * (across_heads ? side.heads : 1), eps);
  side.x = head_operand(call, call.stream(x, out));
  side.out = head_operand(call, out.layout);
  side.weight = parameter(views.weight);
  side.bias = parameter(views.bias);
  return side;
}

std::tuple<Tensor, Tensor> run(const Tensor& q_tensor, const Maybe& k_tensor, const Maybe& q_weight,
                               const Maybe& k_weight, const Maybe& cos_tensor,
                               const Maybe& sin_tensor, std::optional<bool> rms, bool interleaved,
                               double eps, std::optional<int64_t> rotary_dim, const Maybe& q_bias,
                               const Maybe& k_bias, const Maybe& given_q, const Maybe& given_k) {
  Call call("qk_norm_rope", "q", q_tensor);
  const auto used = [&](const char* name, const Maybe& tensor, bool side_present) -> const View& {
    return call.floats(name, rms && side_present ? tensor : std::nullopt);
  };
  const bool has_k = k_tensor.has_value();
  const SideViews q{call.floats("q", q_tensor), used("q_weight", q_weight, true),
                    used("q_bias", q_bias, true)};
  const SideViews k{call.floats("k", k_tensor), used("k_weight", k_weight, has_k),
                    used("k_bias", k_bias, has_k)};
  const View& cos = call.floats("cos", cos_tensor);
  const View& sin = call.floats("sin", sin_tensor);
  call.require_eps(eps);
  if (rms == true && (q.bias.present() || k.bias.present())) {
    call.fail(q.bias.present() ? "q_bias" : "k_bias", " needs the layer norm, got the RMS norm");
  }
  check_heads(call, q.x, k.x, cos.present());
  const bool q_across = check_side(call, q);
  const bool k_across = check_side(call, k);
  const int64_t rotary_size = check_rotation(call, q.x, cos, sin, rotary_dim);
  if (cos.present()) check_table(call, cos, q.x);
  if (cos.present() && has_k) check_table(call, cos, k.x);
  if (given_q && given_k.has_value() != has_k) {
    call.fail("k_out must be given exactly when k is, got only ", has_k ? "k" : "k_out");
  }

  Result q_out = call.result("q_out", given_q, q.x, {&q.x});
  // A schema's results cannot be None, so an empty tensor stands for the absent k.
  Result k_out =
      has_k ? call.result("k_out", given_k, k.x, {&k.x}) : call.result(q.x.dtype, {{0, 0}});
  if (!q_out.layout.empty() || !k_out.layout.empty()) {
    Rope rope{};
    rope.sides[0] = side_operands(call, q, q_across, eps, q_out);
    if (has_k) rope.sides[1] = side_operands(call, k, k_across, eps, k_out);
    rope.head_size = static_cast<int>(q.x.width());
    rope.rotary_size = static_cast<int>(rotary_size);
    rope.norm = !rms ? Rope::Norm::kNone : *rms ? Rope::Norm::kRms : Rope::Norm::kLayer;
    rope.interleaved = interleaved;
    if (rotary_size > 0) {
      rope.table_per_pair = cos.width() != rotary_size;
      rope.cos = head_operand(call, check_table(call, cos, q.x));
      rope.sin = head_operand(call, check_table(call, sin, q.x));
    }
    call.run(rope);
  }
  return {q_out.tensor, k_out.tensor};
}

std::tuple<Tensor, Tensor> rope(Tensor q, Maybe k, Maybe q_weight, Maybe k_weight, Maybe cos,
                                Maybe sin, std::optional<bool> rms, bool interleaved, double eps,
                                std::optional<int64_t> rotary_dim, Maybe q_bias, Maybe k_bias) {
  return run(q, k, q_weight, k_weight, cos, sin, rms, interleaved, eps, rotary_dim, q_bias, k_bias,
             {}, {});
}

void rope_out(Tensor q, Maybe k, Maybe q_weight, Maybe k_weight, Maybe cos, Maybe sin,
              std::optional<bool> rms, bool interleaved, double eps,
              std::optional<int64_t> rotary_dim, Maybe q_bias, Maybe k_bias, Tensor q_out,
              Maybe k_out) {
  run(q, k, q_weight, k_weight, cos, sin, rms, interleaved, eps, rotary_dim, q_bias, k_bias, q_out,
      k_out);
}

const std::string kOperands =
    "(Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor? cos, Tensor? sin, ";

const OpEntry kOps[] = {
    {"qk_norm_rope",
     kOperands + "bool? rms=True, bool interleaved=True, float eps=1e-6, int? rotary_dim=None, "
                 "Tensor? q_bias=None, Tensor? k_bias=None) -> (Tensor, Tensor)",
     TORCH_BOX(&rope)},
    {"qk_norm_rope_out",
     kOperands + "bool? rms, bool interleaved, float eps, int? rotary_dim, Tensor? q_bias, "
                 "Tensor? k_bias, Tensor(a!) q_out, Tensor(b!)? k_out) -> ()",
     TORCH_BOX(&rope_out)},
};

}  // namespace

DITFUSE_REGISTER(kOps)

}  // namespace ditfuse
