#ifdef __x86_64__
#include "engines/backward/engine_cpu.h"
#include "ops/avx2_cpu.h"
#include "ops/norm/backward.h"
#include "ops/residual/avx2_cpu.h"

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {
namespace {

// The letters are those of NormBackwardProgram.
[[gnu::flatten]] void backward(const NormBackward& op, const Sink& sink, uint32_t row, int choice,
                               uint32_t next) {
  const auto width = static_cast<int>(op.sum.width);
  LongFloats buffers[2];
  const KeptRow h(buffers[0]), u(buffers[1]);
  const SumGradients sum = SumGradients::of(op.sum, sink, row, choice);
  const DenseRow residual = dense_row(op.residual, row), g = dense_row(op.grad_y, row);
  const DenseRow weight = dense_row(op.weight, 0), bias = dense_row(op.bias, 0);
  const DenseModulation scale = DenseModulation::of(op.scale, row, choice);

  const DenseRow grad_sum = residual.present() ? dense_row(op.sum.grad_sum, row) : DenseRow{};
  const Pair<double> sums =
      sum_row_twice(0, width, [&](const auto& tile, const Pair<Lanes>& partial) {
        Lanes input = tile.load(sum.update);
        if (residual.present()) input = sum.gate.add_gated(tile, input, tile.load(residual));
        h.keep(tile, input);
        const Lanes sum_h = partial.first + input, incoming = tile.load(g);
        Lanes scaled = incoming;
        scale.each_part(tile, [&](const Lanes& part) { scaled = fma(incoming, part, scaled); });
        scaled = affine(tile, scaled, weight, {});
        u.keep(tile, scaled);
        return Pair<Lanes>{sum_h, partial.second + scaled};
      });
  const NormConstants& constants = op.constants;
  const float mean = op.layer_norm ? constants.mean(static_cast<float>(sums.first)) : 0.0f;
  const float mean_u = op.layer_norm ? constants.mean(static_cast<float>(sums.second)) : 0.0f;
  const DenseRow next_g = dense_row(op.grad_y, next);
  const Pair<double> products =
      sum_row_twice(0, width, [&](const auto& tile, const Pair<Lanes>& partial) {
        tile.prefetch(grad_sum);
        tile.prefetch(next_g);
        const Lanes difference = h[tile] - broadcast(mean);
        return Pair<Lanes>{fma(difference, difference, partial.first),
                           fma(difference, u[tile], partial.second)};
      });
  const float rstd = constants.rstd(static_cast<float>(products.first));
  const NormStats forward{mean, choice == RowIndex::kOutOfRange ? NAN : rstd};
  const NormGradStats stats{forward, mean_u,
                            static_cast<float>(products.second) * rstd * constants.inverse_count};

  // The parameters come first, because an activation's gradient may overwrite g.
  const SlotRow grad_scale = SlotRow::of(sink, kScaleSlot, row);
  const SlotRow grad_shift = SlotRow::of(sink, kShiftSlot, row);
  if (grad_scale.wanted() || grad_shift.wanted()) {
    each_tile(0, width, [&](const auto& tile) {
      const Lanes incoming = tile.load(g);
      grad_shift.emit(tile, incoming, broadcast(1.0f));
      grad_scale.emit(tile, affine(tile, normalize(forward, h[tile]), weight, bias), incoming);
    });
  }
  const SlotRow grad_weight = SlotRow::of(sink, kWeightSlot, row);
  const SlotRow grad_bias = SlotRow::of(sink, kBiasSlot, row);
  if (grad_weight.wanted() || grad_bias.wanted()) {
    each_tile(0, width, [&](const auto& tile) {
      const Lanes incoming = tile.load(g), n = normalize(forward, h[tile]);
      const auto add = [&](const Lanes& part) {
        grad_bias.add(tile, incoming, part);
        grad_weight.add(tile, n, incoming * part);
      };
      add(broadcast(1.0f));
      scale.each_part(tile, add);
    });
  }

  const DenseRow next_x = dense_row(op.sum.update, next),
                 next_residual = dense_row(op.residual, next);
  const auto gradient = [&](const auto& tile) {
    tile.prefetch(next_x);
    tile.prefetch(next_residual);
    return input_gradient(stats, normalize(forward, h[tile]), u[tile]);
  };
  if (residual.present()) {
    each_tile(0, width, [&](const auto& tile) {
      sum.propagate(tile, affine(tile, gradient(tile), {}, grad_sum));
    });
  } else if (sum.grad_update.present()) {
    each_tile(0, width, [&](const auto& tile) { tile.store(sum.grad_update, gradient(tile)); });
  }
}

}  // namespace

bool run(const NormBackward& op, const PlannedPass& pass) {
  if (op.sum.width > KeptRow::kMaxWidth || !is_dense(op.sum) || !is_dense(op.scale)) return false;
  if (!are_dense(op.residual, op.weight, op.bias, op.grad_y)) return false;
  run_backward_rows(NormBackwardProgram<false>{op}, pass, backward);
  return true;
}

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
#endif
