#include "binding/fp8.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>

#include <algorithm>
#include <cfloat>

namespace ditfuse {
namespace {

Axes with_width(Axes shape, int64_t width) {
  shape.back().size = width;
  return shape;
}

Axes checked_shape(const Call& call, const View& x, double min_scale, int64_t prefix_width) {
  if (!(min_scale >= 0 && min_scale <= 1))
    call.fail("min_scale must be from 0 to 1, got ", min_scale);
  call.require_row_shape(x, prefix_width);
  return with_width(x.axes, prefix_width + x.width());
}

}  // namespace

Fp8Result::Fp8Result(Call& call, const View& x, double min_scale, int64_t prefix_width)
    : data_(call.result(DType::kFloat8, checked_shape(call, x, min_scale, prefix_width))),
      scales_(call.result(DType::kFloat32, with_width(x.axes, 1))),
      rows_{data_.layout.data, reinterpret_cast<float*>(scales_.layout.data),
            static_cast<int>(data_.layout.width()),
            std::max(static_cast<float>(min_scale), FLT_MIN), x.dtype} {
  // A row of no columns has a scale too.
  if (empty())
    TORCH_ERROR_CODE_CHECK(aoti_torch_aten_fill__Scalar(scales_.tensor.get(), rows_.min_scale));
}

}  // namespace ditfuse
