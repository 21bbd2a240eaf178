// A gate, scale or shift is `rows[index] + table`, where any of the three may be absent.
#pragma once

#include "common/tile.h"

namespace ditfuse {

// The per-token index that picks a row of modulation.
struct RowIndex {
  static constexpr int kOutOfRange = -1;

  Operand values;
  int64_t choices = 0;

  DITFUSE_SHARED int pick(uint32_t row) const {
    if (!values.present()) return 0;
    const auto index = load_integer<int64_t>(values.row(row).data, values.dtype);
    return index >= 0 && index < choices ? static_cast<int>(index) : kOutOfRange;
  }
};

struct Modulation {
  Operand rows;
  int64_t pick_step = 0;  // bytes between the rows that the index chooses from
  Operand table;

  // `picked` is what `choose` gave. kTables is false in the kernels for calls with no table, which
  // need fewer registers.
  template <bool kTables, class Tile, class F>
  DITFUSE_SHARED void visit(const Tile& tile, uint32_t row, const Span& picked, F&& f) const {
    if constexpr (kTables) {
      if (!present()) return;
      typename Tile::Values sum;
      if (rows.present()) {
        tile.visit(picked,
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
      tile.visit(picked, f);
    }
  }

  // Visits the rows and then the table, for a caller that is linear in their sum.
  template <class Tile, class F>
  DITFUSE_SHARED void visit_parts(const Tile& tile, uint32_t row, int pick, F&& f) const {
    if (rows.present() && pick != RowIndex::kOutOfRange) tile.visit(choose(rows.row(row), pick), f);
    if (table.present()) tile.visit(table.row(row), f);
  }

  DITFUSE_SHARED Span choose(const Span& first, int pick) const {
    return first.offset(pick * pick_step);
  }

  DITFUSE_SHARED bool present() const { return rows.present() || table.present(); }
};

}  // namespace ditfuse
