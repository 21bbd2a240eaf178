// out = residual + update * (gate + gate_table), rounded after every step to the dtype that eager
// PyTorch would hold it in, with no fused multiply-add: the two agree bit for bit.
#pragma once

#include <string>

#include "common/modulation.h"
#include "common/stream.h"

namespace ditfuse {

template <class T>
DITFUSE_SHARED float rounded(float value) {
  return widen(narrow<T>(value));
}

struct GatedResidual {
  int64_t rows;
  int64_t width;
  DType gate_dtype;  // float32 where the gate needs no rounding
  DType product_dtype;
  Operand residual, update, out;
  Modulation gate;
  RowIndex index;

  // The program for tables also serves any other gate that must be rounded.
  bool has_tables() const { return gate.table.present() || gate_dtype != DType::kFloat32; }

  bool packable(int count) const {
    return ditfuse::packable(count, width, {&residual, &update, &out}, {&gate.rows, &gate.table});
  }

  // The one input that map/transposed.cuh can read where it lies, if there is such.
  const Operand* transposed_input() const {
    const bool first = residual.is_transposed();
    const Operand &input = first ? residual : update, &other = first ? update : residual;
    const bool fits = input.is_transposed() && input.dtype == out.dtype &&
                      ditfuse::packable(16 / float_size(out.dtype), width, {&other, &out},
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
  DITFUSE_SHARED Row prepare(const Tile&, uint32_t r) const {
    return {r, residual.row(r), update.row(r), gate.rows.row(r), out.row(r)};
  }

  template <class Tile>
  DITFUSE_SHARED void operator()(const Tile& tile, const Row& row) const {
    const auto residuals = tile.fetch(row.residual);
    const auto updates = tile.fetch(row.update);
    const int picked = index.pick(row.number);
    typename Tile::Values values;
    const auto add = [&](const auto& factors) {
      with_float_type(product_dtype, [&](auto type) {
        // Eager's sum has residual's dtype or float32, so the store's rounding is its only one.
        tile.each([&](int i) {
          values[i] = residuals[i] + rounded<decltype(type)>(factors[i] * updates[i]);
        });
      });
    };
    if (picked == RowIndex::kOutOfRange || !gate.present()) {
      add(Repeated{picked == RowIndex::kOutOfRange ? NAN : 1.0f});
    } else {
      gate.visit<kTables>(tile, row.number, gate.choose(row.gates, picked), [&](const auto& g) {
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

void run_cpu(const GatedResidual& op);
void run_cuda(const GatedResidual& op, const Stream& stream);

}  // namespace ditfuse
