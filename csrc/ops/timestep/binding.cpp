#include <algorithm>

#include "binding/call.h"
#include "binding/registry.h"
#include "ops/timestep/timestep.h"

namespace ditfuse {
namespace {

using torch::headeronly::ScalarType;

DType result_dtype(const Call& call, std::optional<ScalarType> asked) {
  if (!asked || asked == ScalarType::Float) return DType::kFloat32;
  if (asked == ScalarType::BFloat16) return DType::kBFloat16;
  if (asked == ScalarType::Half) return DType::kFloat16;
  call.fail("out_dtype must be float16, bfloat16 or float32, got ", toString(*asked));
}

// How many timesteps a thread takes: as many as possible while there are still enough threads to
// fill the device.
int64_t group_size(const Call& call, int64_t timesteps, int64_t frequencies) {
  const int64_t angles = timesteps * frequencies;
  if (!call.device().is_cuda()) return std::clamp<int64_t>(angles >> 11, 1, 64);
  return angles < 1 << 19 ? 1 : angles < 1 << 23 ? 2 : 4;
}

Tensor embed(Tensor t_tensor, int64_t dim, bool flip_sin_to_cos, double shift, double scale,
             double max_period, std::optional<ScalarType> out_dtype) {
  Call call("timestep_embedding", "t", t_tensor);
  const View& t = call.input("t", t_tensor);
  const int64_t half = dim / 2;
  if (t.dtype == DType::kOther) {
    call.fail("t must hold integers or floats of 16 bits or more, got ",
              toString(t_tensor.scalar_type()));
  }
  if (dim < 0 || dim > kMaxRows) call.fail("dim must be from 0 to 2^31 - 1, got ", dim);
  if (!(max_period > 0) || std::isinf(max_period)) {
    call.fail("max_period must be positive and finite, got ", max_period);
  }
  if (half > 0 && static_cast<double>(half) == shift) {
    call.fail("downscale_freq_shift must differ from dim // 2, got ", shift, " for dim ", dim);
  }
  const Layout column = t.as_column();
  call.require_rows("t", column.rows());
  Axes shape = t.axes;
  shape.push_back({dim, 0});
  Result out = call.result(result_dtype(call, out_dtype), std::move(shape));
  if (out.layout.empty()) return std::move(out.tensor);

  const auto columns_from = [&](int64_t first) {
    const int size = info(out.layout.dtype).size;
    return PitchedRows{out.layout.data + first * size, dim * size, out.layout.dtype};
  };
  const int64_t group = group_size(call, column.rows(), half);
  TimestepEmbedding op{};
  op.rows = ceil_div(column.rows(), group);
  op.width = half;
  op.group = static_cast<uint32_t>(group);
  op.timesteps = static_cast<uint32_t>(column.rows());
  op.octaves_per_column = -std::log2(max_period) / (static_cast<double>(half) - shift);
  op.t = call.operand(column);
  op.sines = columns_from(flip_sin_to_cos ? half : 0);
  op.cosines = columns_from(flip_sin_to_cos ? 0 : half);
  if (dim % 2 == 1) op.padding = columns_from(dim - 1);
  if (dim == 1) {
    // There are no frequencies, but the zero column must still be written. So run with one dummy
    // frequency, whose results the padding then overwrites.
    op.width = 1;
    op.octaves_per_column = 0;
  }
  for (int i = 0; i < TimestepEmbedding::kRun; ++i) {
    op.first_frequencies[i] = scale / (2 * M_PI) * std::exp2(i * op.octaves_per_column);
  }
  call.run(op);
  return std::move(out.tensor);
}

const OpEntry kOps[] = {
    {"timestep_embedding",
     "(Tensor t, int dim, bool flip_sin_to_cos=False, float downscale_freq_shift=0.0, "
     "float scale=1.0, float max_period=10000.0, ScalarType? out_dtype=None) -> Tensor",
     TORCH_BOX(&embed)},
};

}  // namespace

DITFUSE_REGISTER(kOps)

}  // namespace ditfuse
