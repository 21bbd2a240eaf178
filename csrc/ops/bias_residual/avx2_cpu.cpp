#ifdef __x86_64__
#include "ops/avx2_cpu.h"

#include "common/lane_tile_cpu.h"
#include "ops/bias_residual/bias_residual.h"

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {
namespace {

[[gnu::flatten]] void add(const BiasResidual& op, uint32_t row, int64_t begin, int64_t end) {
  const DenseRow x = dense_row(op.x, row), bias = dense_row(op.bias, row);
  const DenseRow residual = dense_row(op.residual, row), out = dense_row(op.out, row);
  const Lanes scale = broadcast(op.scale);
  each_tile(begin, end, [&](const auto& tile) {
    Lanes values = tile.load(x);
    if (bias.present()) values = values + tile.load(bias);
    if (residual.present()) values = values + tile.load(residual);
    tile.store(out, values * scale);
  });
}

}  // namespace

bool run(const BiasResidual& op) {
  if (!are_dense(op.x, op.bias, op.residual, op.out)) return false;
  each_run(op.rows, op.width, [&](auto... run) { add(op, run...); });
  return true;
}

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
#endif
