#include "binding/channels.h"
#include "binding/registry.h"
#include "ops/upsample/upsample.h"

namespace ditfuse {
namespace {

constexpr int64_t kMaxFactor = 1024;

Tensor upsample_nearest(Tensor input_tensor, int64_t height, int64_t width, int64_t frames) {
  Call call("upsample_nearest", "input", input_tensor);
  const View& input = images(call, "input", input_tensor);
  const int64_t factors[] = {frames, height, width};
  // The factor of axis `a` is factors[a - skipped], and an axis that the input lacks has none.
  const int64_t skipped = input.rank() - 3;
  Layout shape = input;
  for (int64_t i = 0; i < 3; ++i) {
    const bool has_axis = i + skipped >= 2;
    if (factors[i] < 1 || factors[i] > (has_axis ? kMaxFactor : 1)) {
      call.fail("frames, height and width must be from 1 to ", kMaxFactor,
                ", and 1 for an axis that input lacks, got [", frames, ", ", height, ", ", width,
                "] for ", shape_text(input.axes));
    }
    if (has_axis) shape.axes[i + skipped].size *= factors[i];
  }
  Result out = call.result(new_images(shape, ImageLayout::kChannelsLast));
  if (input.empty()) return std::move(out.tensor);

  Upsample op{};
  Layout first_copies = out.layout;
  for (int64_t i = 0; i < 3; ++i) {
    op.copies[i] = {factors[i], 0};
    if (factors[i] == 1) continue;
    Axis& axis = first_copies.axes[i + skipped];
    op.copies[i].stride = axis.stride;
    axis = {axis.size / factors[i], axis.stride * factors[i]};
  }
  op.rows = input.size(0) * positions(input);
  op.width = input.size(1);
  op.x = call.operand(dense_image_rows(call, input, ImageLayout::kChannelsLast, nullptr));
  op.out = call.operand(*image_rows(first_copies, ImageLayout::kChannelsLast));
  call.run(op);
  return std::move(out.tensor);
}

const OpEntry kOps[] = {
    {"upsample_nearest", "(Tensor input, int height=2, int width=2, int frames=1) -> Tensor",
     TORCH_BOX(&upsample_nearest)},
};

}  // namespace

DITFUSE_REGISTER(kOps)

}  // namespace ditfuse
