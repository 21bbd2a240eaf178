#include "binding/channels.h"
#include "binding/registry.h"
#include "ops/bias_residual/bias_residual.h"

namespace ditfuse {
namespace {

Tensor run(const Tensor& input_tensor, const OptionalTensor& bias_tensor,
           const OptionalTensor& residual_tensor, double scale, const OptionalTensor& given) {
  Call call("bias_residual_add", "input", input_tensor);
  const View& input = images(call, "input", input_tensor);
  const View& bias = channel_parameter(call, "bias", bias_tensor, input);
  const View& residual = call.floats("residual", residual_tensor);
  call.require_same_shape(residual, input);
  Result out = image_result(call, given, input, ImageLayout::kChannelsLast, {&input, &residual});
  if (input.empty()) return std::move(out.tensor);

  const auto rows_of = [&](const View& view) {
    return call.operand(dense_image_rows(call, view, ImageLayout::kChannelsLast, &out));
  };
  BiasResidual op{};
  op.rows = out.layout.rows();
  op.width = out.layout.width();
  op.scale = static_cast<float>(scale);
  op.x = rows_of(input);
  op.bias = position_rows(call, bias, input);
  if (residual.present()) op.residual = rows_of(residual);
  op.out = call.operand(out.layout);
  call.run(op);
  return std::move(out.tensor);
}

Tensor bias_residual_add(Tensor input, OptionalTensor bias, OptionalTensor residual, double scale) {
  return run(input, bias, residual, scale, {});
}

void bias_residual_add_out(Tensor input, OptionalTensor bias, OptionalTensor residual, double scale,
                           Tensor out) {
  run(input, bias, residual, scale, out);
}

const OpEntry kOps[] = {
    {"bias_residual_add",
     "(Tensor input, Tensor? bias=None, Tensor? residual=None, float scale=1.0) -> Tensor",
     TORCH_BOX(&bias_residual_add)},
    {"bias_residual_add_out",
     "(Tensor input, Tensor? bias, Tensor? residual, float scale, Tensor(a!) out) -> ()",
     TORCH_BOX(&bias_residual_add_out)},
};

}  // namespace

DITFUSE_REGISTER(kOps)

}  // namespace ditfuse
