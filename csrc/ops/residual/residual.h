// out = residual + update * (gate + gate_table). The forward rounds after every step, to the dtype
// that eager PyTorch would hold the value in, and uses no FMA, so it gives the bits of eager's
// result cast to the residual's dtype. The backward is float32, and rounds each gradient once.
#pragma once

#include <string>

#include "common/constant.h"
#include "engines/backward/engine.h"
#include "engines/backward/reduce_partials.h"
#include "ops/stages.h"

namespace ditfuse {

template <class T>
DITFUSE_HOST_DEVICE float rounded(float value) {
  return to_float(from_float<T>(value));
}

struct GatedResidual {
  int64_t rows;
  int64_t width;
  DType gate_dtype;  // float32 where the gate needs no rounding
  DType product_dtype;
  Operand residual, update, out;
  Modulation gate;
  RowIndex index;

  // Only the program for tables can round the gate, so it also takes any other gate that needs
  // rounding.
  bool needs_table_program() const { return gate.table.present() || gate_dtype != DType::kFloat32; }

  DType dtype() const { return out.dtype; }
  bool packable(int count) const {
    return ditfuse::packable(count, width, {&residual, &update, &out}, {&gate.rows, &gate.table});
  }

  // The input that the transposed kernel can read without a copy, or null. Exactly one input must
  // be transposed, and everything else packable.
  const Operand* transposed_input() const {
    const bool first = residual.is_transposed();
    const Operand &input = first ? residual : update, &other = first ? update : residual;
    const bool fits = input.is_transposed() && input.dtype == out.dtype &&
                      ditfuse::packable(kVectorBytes / float_size(out.dtype), width, {&other, &out},
                                        {&gate.rows, &gate.table});
    return fits ? &input : nullptr;
  }
};

template <bool kTables>
struct GatedResidualProgram : GatedResidual {
  static std::string name() { return kTables ? "gated_residual+tables" : "gated_residual"; }

  struct Row {
    uint32_t number;
    Span residual, update, gates, out;
  };

  template <class Tile>
  DITFUSE_HOST_DEVICE Row prepare(const Tile&, uint32_t r) const {
    return {r, residual.row(r), update.row(r), gate.rows.row(r), out.row(r)};
  }

  template <class Tile>
  DITFUSE_HOST_DEVICE void operator()(const Tile& tile, const Row& row) const {
    const auto residuals = tile.load(row.residual);
    const auto updates = tile.load(row.update);
    const int choice = index.choice(row.number);
    typename Tile::Values values;
    const auto add = [&](const auto& factors) {
      with_float_type(product_dtype, [&](auto type) {
        // Eager PyTorch computes the sum in residual's dtype or in float32. Either way, the store's
        // rounding gives the same bits.
        tile.each([&](int i) {
          values[i] = residuals[i] + rounded<decltype(type)>(factors[i] * updates[i]);
        });
      });
    };
    if (choice == RowIndex::kOutOfRange || !gate.present()) {
      add(Broadcast{choice == RowIndex::kOutOfRange ? NAN : 1.0f});
    } else {
      ModulationRow<kTables>{gate, row.number, row.gates, choice}(tile, [&](const auto& g) {
        if (!kTables) return add(g);
        with_float_type(gate_dtype, [&](auto type) {
          tile.each([&](int i) { values[i] = rounded<decltype(type)>(g[i]); });
        });
        add(values);
      });
    }
    tile.store(row.out, values);
  }
};

// The residual norm uses this too, for the sum that it normalises.
struct GatedResidualBackward {
  int64_t width;
  float gate_number = 1.0f;  // the gate, when there is no gate tensor
  Operand update, grad_sum, grad_residual, grad_update;
  Modulation gate;
  RowIndex index;

  // The activation whose dtype selects the kernel. `update` is absent if no gradient needs it.
  const Operand& anchor() const { return update.present() ? update : grad_sum; }

  DType dtype() const { return anchor().dtype; }
  bool packable(int count) const {
    return ditfuse::packable(count, width, {&anchor(), &grad_sum, &grad_residual, &grad_update},
                             {&gate.rows, &gate.table});
  }

  // sum += gate * values. The gate's rows and its table are applied one after the other, which
  // saves registers. An index out of range gives NaN.
  template <class Tile, class Factors>
  DITFUSE_HOST_DEVICE void add_gated(const Tile& tile, uint32_t row, int choice,
                                     const Factors& values, typename Tile::Values& sum) const {
    const auto add = [&](const auto& part) {
      tile.each([&](int i) { sum[i] = fmaf(part[i], values[i], sum[i]); });
    };
    if (choice == RowIndex::kOutOfRange || !gate.present()) {
      return add(Broadcast{choice == RowIndex::kOutOfRange ? NAN : gate_number});
    }
    gate.each_part(tile, row, choice, add);
  }

  // Given the gradient of the sum, produces those of the gate, the residual and the update.
  template <class Tile, class Sink>
  DITFUSE_HOST_DEVICE void propagate(const Tile& tile, const Sink& sink, uint32_t row, int choice,
                                     const typename Tile::Values& gradient) const {
    if (sink.wants(kGateSlot)) {
      sink.template emit<kGateSlot>(tile, row, gradient, tile.load(update.row(row)));
    }
    if (!sink.is_last()) return;
    if (grad_residual.present()) tile.store(grad_residual.row(row), gradient);
    if (!grad_update.present()) return;
    typename Tile::Values gated;
    tile.each([&](int i) { gated[i] = 0.0f; });
    add_gated(tile, row, choice, gradient, gated);
    tile.store(grad_update.row(row), gated);
  }
};

struct GatedResidualBackwardProgram : GatedResidualBackward {
  static std::string name() { return "gated_residual_backward"; }

  static constexpr int max_frozen_registers(int) { return 80; }

  static constexpr bool kTakesIndex = true, kTakesTurns = true;
  DITFUSE_HOST_DEVICE int choice(uint32_t row) const { return index.choice(row); }

  DITFUSE_NO_EXEC_CHECK
  template <class F>
  DITFUSE_HOST_DEVICE void each_prefetched_input(F&& f) const {
    f(grad_sum);
  }

  template <class Group, class Sink, class WithNext>
  DITFUSE_HOST_DEVICE void backward_row(Group& group, const Sink& sink, uint32_t row, int choice,
                                        const WithNext& with_next) const {
    group.each_tile(width, [&](const auto& tile) {
      const auto incoming = tile.load(grad_sum.row(row));
      // Only a packed tile needs converting to Values. On the CPU the copy would cost a pass over
      // the tile.
      using Values = typename Group::Tile::Values;
      if constexpr (std::is_same_v<decltype(incoming), const Values>) {
        propagate(tile, sink, row, choice, incoming);
      } else {
        Values gradient;
        tile.each([&](int i) { gradient[i] = incoming[i]; });
        propagate(tile, sink, row, choice, gradient);
      }
    });
    with_next([&](uint32_t next) { prefetch_rows_l2(group, width, next, grad_sum, update); });
  }
};

void run_cpu(const GatedResidual& op);
void run_cpu(const Backward<GatedResidualBackward>& job);
void run_cuda(const GatedResidual& op, const Stream& stream);
void run_cuda(const Backward<GatedResidualBackward>& job, const Stream& stream);

}  // namespace ditfuse
