#ifdef __x86_64__
#include "ops/avx2_cpu.h"

#include "ops/channel_rmsnorm/channel_rmsnorm.h"
#include "ops/lane_activations_cpu.h"
#include "ops/lane_stages_cpu.h"

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {
namespace {

[[gnu::flatten]] void normalize_row(const ChannelRmsNorm& norm, uint32_t row, KeptRow h) {
  const DenseRow x = dense_row(norm.x, row), input_bias = dense_row(norm.input_bias, row);
  const NormStats stats =
      load_with_stats(h, norm.width, norm.constants, /*centered=*/false,
                      [&](const auto& tile) { return affine(tile, tile.load(x), {}, input_bias); });
  const DenseRow weight = dense_row(norm.weight, row), bias = dense_row(norm.bias, row);
  const DenseRow out = dense_row(norm.out, row);
  each_tile(0, norm.width, [&](const auto& tile) {
    const Lanes y = affine(tile, normalize(stats, h[tile]), weight, bias);
    tile.store(out, norm.silu ? value(Silu{}, y) : y);
  });
}

}  // namespace

bool run(const ChannelRmsNorm& norm) {
  if (norm.width > KeptRow::kMaxWidth) return false;
  if (!are_dense(norm.x, norm.input_bias, norm.weight, norm.bias, norm.out)) return false;
  parallel_ranges(norm.rows, norm.width, [&](int64_t begin, int64_t end) {
    LongFloats buffer;
    for (int64_t row = begin; row < end; ++row)
      normalize_row(norm, static_cast<uint32_t>(row), KeptRow(buffer));
  });
  return true;
}

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
#endif
