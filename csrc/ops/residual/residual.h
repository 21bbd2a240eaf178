// out = residual + update * (gate + gate_table), rounded after every step to the dtype that eager
// PyTorch would hold it in, with no fused multiply-add: the two agree bit for bit.
#pragma once

#include <string>

#include "common/modulation.h"
#include "common/stream.h"

namespace ditfuse {

struct GatedResidual {
  int64_t rows;
  int64_t width;
  DType gate_dtype;  // float32 where the gate needs no rounding
  DType product_dtype;
  Operand residual, update, out;
  Modulation gate;
  RowIndex index;

  bool has_tables() const { return gate.table.present(); }

  bool packable(int count) const {
    return ditfuse::packable(count, width, {&residual, &update, &out}, {&gate.rows, &gate.table});
  }
};

template <bool kTables>
struct GatedResidualProgram : GatedResidual {
  static std::string name() { return kTables ? "gated_residual+tables" : "gated_residual"; }

  template <class Tile>
  DITFUSE_SHARED void operator()(const Tile& tile, uint32_t row) const {
    const auto residuals = tile.fetch(residual.row(row));
    const auto updates = tile.fetch(update.row(row));
    const int picked = index.pick(row);
    typename Tile::Values values;
    if (picked == RowIndex::kOutOfRange || !gate.present()) {
      tile.each([&](int i) { values[i] = picked == RowIndex::kOutOfRange ? NAN : 1.0f; });
    } else {
      gate.visit<kTables>(tile, row, picked,
                          [&](const auto& g) { tile.each([&](int i) { values[i] = g[i]; }); });
    }
    round_to(gate_dtype, tile, values);
    tile.each([&](int i) { values[i] *= updates[i]; });
    round_to(product_dtype, tile, values);
    // Eager's sum has residual's dtype or float32, so the store's rounding is its only one.
    tile.each([&](int i) { values[i] += residuals[i]; });
    tile.store(out.row(row), values);
  }
};

void run_cpu(const GatedResidual& op);
void run_cuda(const GatedResidual& op, const Stream& stream);

}  // namespace ditfuse
