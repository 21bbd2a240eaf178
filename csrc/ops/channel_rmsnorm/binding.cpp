#include "binding/channels.h"
#include "binding/registry.h"
#include "ops/channel_rmsnorm/channel_rmsnorm.h"

namespace ditfuse {
namespace {

Tensor run(const Tensor& input_tensor, const OptionalTensor& weight_tensor,
           const OptionalTensor& bias_tensor, double eps, bool silu,
           const OptionalTensor& input_bias_tensor, const OptionalTensor& given) {
  Call call("channel_rmsnorm", "input", input_tensor);
  const View& input = images(call, "input", input_tensor);
  const View& weight = channel_parameter(call, "weight", weight_tensor, input);
  const View& bias = channel_parameter(call, "bias", bias_tensor, input);
  const View& input_bias = channel_parameter(call, "input_bias", input_bias_tensor, input);
  const int64_t channels = input.size(1);
  if (channels > kMaxRows) call.fail("input is limited to 2^31 - 1 channels, got ", channels);
  call.require_eps(eps);
  Result out = image_result(call, given, input, ImageLayout::kChannelsLast, {&input});
  if (input.empty()) return std::move(out.tensor);

  ChannelRmsNorm norm{};
  norm.rows = out.layout.rows();
  norm.width = static_cast<int>(channels);
  norm.constants = NormConstants::of(channels, eps);
  norm.silu = silu;
  norm.x = call.operand(dense_image_rows(call, input, ImageLayout::kChannelsLast, &out));
  norm.input_bias = position_rows(call, input_bias, input);
  norm.weight = position_rows(call, weight, input);
  norm.bias = position_rows(call, bias, input);
  norm.out = call.operand(out.layout);
  call.run(norm);
  return std::move(out.tensor);
}

Tensor channel_rmsnorm(Tensor input, OptionalTensor weight, OptionalTensor bias, double eps,
                       bool silu, OptionalTensor input_bias) {
  return run(input, weight, bias, eps, silu, input_bias, {});
}

void channel_rmsnorm_out(Tensor input, OptionalTensor weight, OptionalTensor bias, double eps,
                         bool silu, OptionalTensor input_bias, Tensor out) {
  run(input, weight, bias, eps, silu, input_bias, out);
}

const OpEntry kOps[] = {
    {"channel_rmsnorm",
     "(Tensor input, Tensor? weight=None, Tensor? bias=None, float eps=1e-06, bool silu=False, "
     "Tensor? input_bias=None) -> Tensor",
     TORCH_BOX(&channel_rmsnorm)},
    {"channel_rmsnorm_out",
     "(Tensor input, Tensor? weight, Tensor? bias, float eps, bool silu, Tensor? input_bias, "
     "Tensor(a!) out) -> ()",
     TORCH_BOX(&channel_rmsnorm_out)},
};

}  // namespace

DITFUSE_REGISTER(kOps)

}  // namespace ditfuse
