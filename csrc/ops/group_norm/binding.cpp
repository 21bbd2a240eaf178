#include "binding/channels.h"
#include "binding/gradients.h"
#include "binding/registry.h"
#include "ops/group_norm/backward.h"

namespace ditfuse {
namespace {

// The checks and the first two launches, which the forward and the backward share.
class GroupNorm {
 public:
  const View &input, &weight, &bias, &input_bias;
  const ImageLayout layout;

  GroupNorm(Call& call, const Tensor& input_tensor, int64_t groups,
            const OptionalTensor& weight_tensor, const OptionalTensor& bias_tensor, double eps,
            const OptionalTensor& input_bias_tensor)
      : input(images(call, "input", input_tensor)),
        weight(channel_parameter(call, "weight", weight_tensor, input)),
        bias(channel_parameter(call, "bias", bias_tensor, input)),
        input_bias(channel_parameter(call, "input_bias", input_bias_tensor, input)),
        layout(layout_like(input)),
        call_(call),
        eps_(eps) {
    const int64_t channels = input.size(1);
    if (groups < 1 || channels % groups != 0) {
      call.fail("num_groups must be 1 or more and divide input's ", channels, " channels, got ",
                groups);
    }
    call.require_eps(eps);
    call.require_rows("input", input.size(0) * channels);
    groups_.shape = {input.size(0), channels, positions(input), layout == ImageLayout::kPlanar};
    groups_.groups = static_cast<uint32_t>(groups);
    groups_.group_size = static_cast<uint32_t>(channels / groups);
  }

  // For an input that is not empty. The functions below need this to have run.
  void make_operands(Result* spare) {
    x_ = call_.operand(dense_image_rows(call_, input, layout, spare));
    groups_.inverse_count = 1.0 / static_cast<double>(group_elements());
    groups_.input_bias = sample_rows(call_, input_bias, input);
    groups_.weight = sample_rows(call_, weight, input);
    groups_.bias = sample_rows(call_, bias, input);
  }

  // The whole forward as one launch, if the groups are small enough.
  std::optional<WholeGroups> whole_groups(const Operand& output, bool silu) const {
    const ChannelShape& shape = groups_.shape;
    const auto plan =
        call_.device().is_cuda()
            ? plan_whole_groups(shape, groups_.group_size, pass().plan.lanes, float_size(x_.dtype))
            : plan_whole_groups_cpu(shape, groups_.group_size);
    if (!plan) return std::nullopt;
    return WholeGroups{
        groups_, {shape, *plan, {x_, {}}, output}, NormConstants::of(group_elements(), eps_), silu};
  }

  // Returns every channel's coefficients.
  const ChannelAffine* find_statistics() {
    const ChannelPass reading = pass();
    const ChannelMoments moments{reading, partials(reading)};
    auto* const affines = per_channel<ChannelAffine>();
    call_.launch(moments);
    call_.launch(
        GroupStatistics{groups_, moments.partials, ChunkSizes::of(reading), eps_, affines});
    return affines;
  }

  const Groups& groups() const { return groups_; }

  ChannelPass pass(const Operand& second_input = {}, const Operand& output = {}) const {
    return ChannelPass::of(groups_.shape, call_.device().is_cuda(), x_, second_input, output);
  }

  ChannelPartials partials(const ChannelPass& pass) {
    return {per_channel<ChannelPartials::Entry>(pass.plan.chunks), pass.plan.chunks,
            Divisor::of(pass.plan.chunks)};
  }

  // Scratch memory for `count` values of T for each channel of each sample.
  template <class T>
  T* per_channel(int64_t count = 1) {
    const int64_t bytes = input.size(0) * input.size(1) * count * static_cast<int64_t>(sizeof(T));
    return reinterpret_cast<T*>(call_.scratch(DType::kUInt8, {{bytes, 0}}).data);
  }

 private:
  int64_t group_elements() const { return groups_.shape.positions * groups_.group_size; }

  Call& call_;
  double eps_;
  Groups groups_{};
  Operand x_;
};

Tensor run(const Tensor& input, int64_t groups, const OptionalTensor& weight,
           const OptionalTensor& bias, double eps, bool silu, const OptionalTensor& input_bias,
           const OptionalTensor& given) {
  Call call("group_norm", "input", input);
  GroupNorm norm(call, input, groups, weight, bias, eps, input_bias);
  Result out = image_result(call, given, norm.input, norm.layout, {&norm.input});
  if (norm.input.empty()) return std::move(out.tensor);
  norm.make_operands(&out);
  const Operand output = call.operand(out.layout);
  if (const auto whole = norm.whole_groups(output, silu)) {
    call.run(*whole);
  } else {
    call.run(GroupNormOutput{norm.pass({}, output), norm.find_statistics(), silu});
  }
  return std::move(out.tensor);
}

Tensor group_norm(Tensor input, int64_t groups, OptionalTensor weight, OptionalTensor bias,
                  double eps, bool silu, OptionalTensor input_bias) {
  return run(input, groups, weight, bias, eps, silu, input_bias, {});
}

void group_norm_out(Tensor input, int64_t groups, OptionalTensor weight, OptionalTensor bias,
                    double eps, bool silu, OptionalTensor input_bias, Tensor out) {
  run(input, groups, weight, bias, eps, silu, input_bias, out);
}

// Parameters with as many rows share a launch.
void sum_parameter_gradients(Call& call, const GroupNorm& norm, Gradients& gradients,
                             const ChannelPartials& sums) {
  const int64_t samples = norm.input.size(0);
  const auto launch_for = [&](int64_t rows) {
    const auto target = [&](const View& parameter) {
      const bool wanted = gradients.wants(parameter) && parameter.rows() == rows;
      return wanted ? gradients.output(parameter).first_row() : Span{};
    };
    const Span weight = target(norm.weight), bias = target(norm.bias);
    if (!weight.data && !bias.data) return;
    call.launch(ChannelParameterGradients{
        norm.input.size(1), rows, static_cast<uint32_t>(samples / rows), sums, weight, bias});
  };
  launch_for(1);
  if (samples > 1) launch_for(samples);
}

auto group_norm_backward(Tensor grad_tensor, int64_t wanted, Tensor input, int64_t groups,
                         OptionalTensor weight, OptionalTensor bias, double eps, bool silu,
                         OptionalTensor input_bias) {
  Call call("group_norm_backward", "input", input);
  GroupNorm norm(call, input, groups, weight, bias, eps, input_bias);
  const View& x = norm.input;
  const View& grad = call.gradient("grad", grad_tensor, x);
  Gradients gradients(call, wanted, x, {&x, &norm.weight, &norm.bias}, new_images(x, norm.layout));
  if (x.empty()) gradients.zero_all();
  if (x.empty() || wanted == 0) return gradients.take<3>();

  Result* const grad_x = gradients.wants(x) ? &gradients.of(x) : nullptr;
  if (grad_x) grad_x->layout = *image_rows(grad_x->layout, norm.layout);
  norm.make_operands(nullptr);
  const ChannelAffine* const affines = norm.find_statistics();
  const Operand incoming = call.operand(dense_image_rows(call, grad, norm.layout, grad_x));
  const ChannelPass reading = norm.pass(incoming);
  const ChannelPartials sums = norm.partials(reading);
  call.launch(ChannelGradientSums{reading, sums, affines, silu});
  sum_parameter_gradients(call, norm, gradients, sums);
  if (grad_x) {
    auto* const means = norm.per_channel<ChannelPartials::Entry>();
    call.launch(GroupGradientMeans{norm.groups(), sums, means});
    call.launch(
        GroupNormInputGradient{norm.pass(incoming, gradients.output(x)), affines, means, silu});
  }
  return gradients.take<3>();
}

const std::string kArguments =
    "Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, "
    "bool silu=False, Tensor? input_bias=None)";

const OpEntry kOps[] = {
    {"group_norm", "(" + kArguments + " -> Tensor", TORCH_BOX(&group_norm)},
    {"group_norm_out",
     "(Tensor input, int num_groups, Tensor? weight, Tensor? bias, float eps, bool silu, "
     "Tensor? input_bias, Tensor(a!) out) -> ()",
     TORCH_BOX(&group_norm_out)},
    {"group_norm_backward", "(Tensor grad, int wanted, " + kArguments + returns(3),
     TORCH_BOX(&group_norm_backward)},
};

}  // namespace

DITFUSE_REGISTER(kOps)

}  // namespace ditfuse
