// The first half of patch embedding: gathers images or videos into one row for each patch, with the
// columns in the order of a flattened convolution weight. PyTorch does the matrix product that
// follows.
#include "binding/call.h"
#include "binding/registry.h"
#include "engines/gather/gather.h"

namespace ditfuse {
namespace {

Tensor patch_rows(Tensor x_tensor, int64_t frames, int64_t height, int64_t width) {
  Call call("patch_rows", "x", x_tensor);
  const View& x = call.floats("x", x_tensor);
  if (x.rank() != 4 && x.rank() != 5) {
    call.fail("x must be [B, C, H, W] or [B, C, T, H, W], got ", shape_text(x.axes));
  }
  const Axis space[] = {x.rank() == 5 ? x.axis(2) : Axis{1, 0}, x.axis(-2), x.axis(-1)};
  const int64_t patch[] = {frames, height, width};

  // A view of x as [B, T, H, W] patches by [C, frames, height, width] columns.
  Axes axes(8);
  axes[0] = x.axis(0);
  axes[4] = x.axis(1);
  int64_t tokens = 1;
  int64_t columns = x.size(1);
  for (int i = 0; i < 3; ++i) {
    if (patch[i] < 1 || patch[i] > space[i].size) {
      call.fail("x must hold at least one patch of frames, height and width [", frames, ", ",
                height, ", ", width, "], each 1 or more, got ", shape_text(x.axes));
    }
    axes[1 + i] = {space[i].size / patch[i], space[i].stride * patch[i]};
    axes[5 + i] = {patch[i], space[i].stride};
    tokens *= axes[1 + i].size;
    columns *= patch[i];
  }
  call.require_rows("x", x.size(0) * tokens);
  Result out = call.result(x.dtype, {x.axis(0), {tokens, 0}, {columns, 0}});
  if (!out.layout.empty()) {
    call.run(Gather::of(Layout::of(x.data, x.dtype, std::move(axes)), 4, out.layout.data));
  }
  return std::move(out.tensor);
}

const OpEntry kOps[] = {
    {"patch_rows", "(Tensor x, int frames, int height, int width) -> Tensor",
     TORCH_BOX(&patch_rows)},
};

}  // namespace

DITFUSE_REGISTER(kOps)

}  // namespace ditfuse
