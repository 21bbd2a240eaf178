// The norms' backward, as a program for the backward engine. It recomputes the forward from its
// inputs in float32, and rounds each gradient once.
#pragma once

#include <string>

#include "engines/row/engine.h"
#include "ops/residual/residual.h"

namespace ditfuse {

// `sum` describes h = residual + gate * x, where x is sum.update. Without a residual, h is x, and
// only sum's width, update, grad_update and index are used.
struct NormBackward {
  GatedResidualBackward sum;
  NormConstants constants;
  bool layer_norm;
  Operand residual, weight, bias, grad_y;
  Modulation scale;

  DType dtype() const { return grad_y.dtype; }
  bool packable(int count) const {
    return sum.packable(count) &&
           ditfuse::packable(count, sum.width, {&sum.update, &residual, &grad_y},
                             {&weight, &bias, &scale.rows, &scale.table});
  }
};

template <bool kResidual>
struct NormBackwardProgram : NormBackward {
  static std::string name() { return kResidual ? "residual_norm_backward" : "norm_backward"; }

  static constexpr int max_frozen_registers(int vectors) {
    return vectors == 2 ? (kResidual ? 80 : 64) : (kResidual ? 128 : 96);
  }

  static constexpr bool kTakesIndex = true;
  static constexpr bool kTakesTurns = false;  // It has no registers for another loop.
  DITFUSE_HOST_DEVICE int choice(uint32_t row) const { return sum.index.choice(row); }

  DITFUSE_NO_EXEC_CHECK
  template <class F>
  DITFUSE_HOST_DEVICE void each_prefetched_input(F&& f) const {
    f(sum.update);
    f(grad_y);
    if constexpr (kResidual) f(residual);
  }

  template <class Group, class Sink, class WithNext>
  DITFUSE_HOST_DEVICE void backward_row(Group& group, const Sink& sink, uint32_t row, int choice,
                                        const WithNext& with_next) const {
    using Tile = typename Group::Tile;
    // h is the norm's input, and later its normalised value. u is the gradient with respect to the
    // normalised value, and later to h. g is grad_y, which stays packed to save registers.
    typename Tile::Values h, u;
    decltype(std::declval<Tile>().load(Span{})) g;
    const auto load = [&](const Tile& tile) {
      if constexpr (kResidual) {
        const auto xs = tile.load(sum.update.row(row));
        const auto residuals = tile.load(residual.row(row));
        g = tile.load(grad_y.row(row));
        tile.each([&](int i) { h[i] = residuals[i]; });
        sum.add_gated(tile, row, choice, xs, h);
      } else {
        const auto xs = tile.load(sum.update.row(row));
        g = tile.load(grad_y.row(row));
        tile.each([&](int i) { h[i] = xs[i]; });
      }
      scale_gradient(tile, row, choice, g, u);
      run_stages(tile, u, Multiply<ColumnVector>{{weight}});
      g.keep_packed();
    };
    if constexpr (kResidual) prefetch_rows_l2(group, sum.width, row, sum.grad_sum);
    RowSweeper<Group> sweeper(group, sum.width, load);

    NormGradStats grad_stats = compute_norm_grad_stats(group, constants, layer_norm, [&](auto&& f) {
      sweeper.sweep(load, [&](const Tile& tile) { f(tile, h, u); });
    });
    // With a residual there are more inputs, and the next rows of all groups would not fit in L2.
    if constexpr (!kResidual) {
      with_next(
          [&](uint32_t next) { prefetch_rows_l2(group, sum.width, next, sum.update, grad_y); });
    }
    if (choice == RowIndex::kOutOfRange) grad_stats.forward.rstd = NAN;

    sweeper.sweep(load, [&](const Tile& tile) {
      tile.each([&](int i) {
        h[i] = grad_stats.forward.normalize(h[i]);
        u[i] = grad_stats.input_gradient(h[i], u[i]);
      });
      if constexpr (kResidual) {
        if (sum.grad_sum.present()) {
          const auto other = tile.load(sum.grad_sum.row(row));
          tile.each([&](int i) { u[i] += other[i]; });
        }
        emit_parameter_gradients(tile, sink, row, choice, g, h);
        sum.propagate(tile, sink, row, choice, u);
      } else {
        if (sink.is_last() && sum.grad_update.present()) tile.store(sum.grad_update.row(row), u);
        emit_parameter_gradients(tile, sink, row, choice, g, h);
      }
    });
  }

 private:
  // result = g * (1 + scale)
  template <class Tile, class Loaded>
  DITFUSE_HOST_DEVICE void scale_gradient(const Tile& tile, uint32_t row, int choice,
                                          const Loaded& g, typename Tile::Values& result) const {
    if (choice != RowIndex::kOutOfRange && scale.rows.present()) {
      tile.load_parameter(scale.choose(scale.rows.row(row), choice), [&](const auto& s) {
        tile.each([&](int i) { result[i] = apply_scale(g[i], s[i]); });
      });
    } else {
      tile.each([&](int i) { result[i] = g[i]; });
    }
    if (!scale.table.present()) return;
    tile.load_parameter(scale.table.row(row), [&](const auto& s) {
      tile.each([&](int i) { result[i] = fmaf(g[i], s[i], result[i]); });
    });
  }

  // Overwrites `normalized`. The weight's and the bias's gradients have the factor 1 + scale. Its
  // three parts (1, the rows and the table) are accumulated one after another, so that no registers
  // have to hold their sum.
  template <class Tile, class Sink, class Loaded>
  DITFUSE_HOST_DEVICE void emit_parameter_gradients(const Tile& tile, const Sink& sink,
                                                    uint32_t row, int choice, Loaded& g,
                                                    typename Tile::Values& normalized) const {
    sink.template emit<kShiftSlot>(tile, row, g);
    if (sink.wants(kWeightSlot) || sink.wants(kBiasSlot)) {
      const auto emit = [&](const auto& part) {
        g.keep_packed();
        const auto scaled = [&](int i) { return g[i] * part[i]; };
        sink.template emit<kBiasSlot>(tile, row, g, part);
        sink.template emit<kWeightSlot>(tile, row, normalized, Lazy<decltype(scaled)>{scaled});
      };
      emit(Broadcast{1.0f});
      scale.each_part(tile, row, choice, emit);
    }
    if (!sink.wants(kScaleSlot)) return;
    run_stages(tile, normalized, Affine<ColumnVector>{{weight}, {bias}});
    g.keep_packed();
    sink.template emit<kScaleSlot>(tile, row, normalized, g);
  }
};

void run_cpu(const Backward<NormBackward>& job);
void run_cuda(const Backward<NormBackward>& job, const Stream& stream);
// The half of run_cuda for calls with a residual. It has a file of its own, so that the two halves
// compile in parallel.
void run_cuda_with_residual(const Backward<NormBackward>& job, const Stream& stream);

}  // namespace ditfuse
