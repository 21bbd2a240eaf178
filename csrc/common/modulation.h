// A gate, scale or shift is `rows[index] + table`, where any of the three may be absent.
#pragma once

#include "common/tile.h"

namespace ditfuse {

// The per-token index that picks a row of modulation.
struct RowIndex {
  static constexpr int64_t kOutOfRange = -1;

  Operand values;
  int64_t choices = 0;

  DITFUSE_SHARED int64_t pick(uint32_t row) const {
    if (!values.present()) return 0;
    const auto index = load_integer<int64_t>(values.row(row).data, values.dtype);
    return index >= 0 && index < choices ? index : kOutOfRange;
  }
};

struct Modulation {
  Operand rows;
  int64_t pick_step = 0;  // bytes between the rows that the index chooses from
  Operand table;

  // kOptions is false in the kernels for calls with no table and no index, which need fewer
  // registers.
  template <bool kOptions, class Tile, class F>
  DITFUSE_SHARED void visit(const Tile& tile, uint32_t row, int64_t pick, F&& f) const {
    if constexpr (kOptions) {
      if (!present()) return;
      typename Tile::Values sum;
      if (rows.present()) {
        tile.visit(rows.row(row).offset(pick * pick_step),
                   [&](const auto& values) { tile.each([&](int i) { sum[i] = values[i]; }); });
      } else {
        tile.each([&](int i) { sum[i] = -0.0f; });  // the one value that changes no addend
      }
      if (table.present()) {
        tile.visit(table.row(row),
                   [&](const auto& values) { tile.each([&](int i) { sum[i] += values[i]; }); });
      }
      f(sum);
    } else if (rows.present()) {
      tile.visit(rows.row(row), f);
    }
  }

  // Per-token rows come from DRAM, so ask for them while the activations are on their way.
  template <class Tile>
  DITFUSE_SHARED void prefetch(const Tile& tile, uint32_t row) const {
    if (rows.row_step != 0) tile.prefetch(rows.row(row));
  }

  DITFUSE_SHARED bool present() const { return rows.present() || table.present(); }
};

}  // namespace ditfuse
