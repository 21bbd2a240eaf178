// The steps that ops are composed from.
//
// A stage is called as stage(tile, values), and updates a tile's float32 values in place.
// run_stages applies several in order. A stage reads its operands through a parameter, which is
// called as parameter(tile, f): that loads the tile's columns and calls f with them, or does
// nothing if the operand is absent. Both hold references, so make them in the expression that runs
// them.
#pragma once

#include "common/row_index.h"
#include "common/tile.h"
#include "ops/activation_math.h"
#include "ops/norm_math.h"

namespace ditfuse {

// The slots in which the backward engine sums each kind of parameter's gradient. The modulations
// come first, because only they can have a row for every token (see kPerRowSlots).
enum Slot : int { kGateSlot, kScaleSlot, kShiftSlot, kWeightSlot, kBiasSlot };

// A parameter with one value a column, which all rows share. It may be absent.
struct ColumnVector {
  const Operand& operand;

  template <class Tile, class F>
  DITFUSE_HOST_DEVICE void operator()(const Tile& tile, F&& f) const {
    if (operand.present()) tile.load_parameter(operand.first_row(), f);
  }
};

// A parameter whose values depend on the row, as one for each sample does. It may be absent.
struct ParameterRow {
  const Operand& operand;
  uint32_t row;

  template <class Tile, class F>
  DITFUSE_HOST_DEVICE void operator()(const Tile& tile, F&& f) const {
    if (operand.present()) tile.load_parameter(operand.row(row), f);
  }
};

// A gate, scale or shift: `rows[index] + table`, where any of the three may be absent.
struct Modulation {
  Operand rows;
  int64_t choice_stride = 0;  // bytes between the rows that the index chooses from
  Operand table;

  DITFUSE_HOST_DEVICE bool present() const { return rows.present() || table.present(); }

  // Moves from a row of `rows`, which is choice 0, to the row that the index chose.
  DITFUSE_HOST_DEVICE Span choose(const Span& first, int choice) const {
    return first.offset(choice * choice_stride);
  }

  // Calls f with the rows' values and then with the table's. For a caller that is linear in their
  // sum, this saves the registers that would hold the sum.
  template <class Tile, class F>
  DITFUSE_HOST_DEVICE void each_part(const Tile& tile, uint32_t row, int choice, F&& f) const {
    if (rows.present() && choice != RowIndex::kOutOfRange)
      tile.load_parameter(choose(rows.row(row), choice), f);
    if (table.present()) tile.load_parameter(table.row(row), f);
  }
};

// The parameter that a Modulation gives for one row. Calls with no table get kernels of their own,
// with kTables false, because adding the table takes more registers.
template <bool kTables>
struct ModulationRow {
  const Modulation& modulation;
  uint32_t row;
  const Span& first;  // modulation.rows.row(row), which the program has computed early
  int choice;         // must be in range

  template <class Tile, class F>
  DITFUSE_HOST_DEVICE void operator()(const Tile& tile, F&& f) const {
    const Span chosen = modulation.choose(first, choice);
    if constexpr (kTables) {
      if (!modulation.present()) return;
      typename Tile::Values sum;
      if (modulation.rows.present()) {
        tile.load_parameter(
            chosen, [&](const auto& values) { tile.each([&](int i) { sum[i] = values[i]; }); });
      } else {
        tile.each([&](int i) { sum[i] = -0.0f; });  // +0 would turn a table's -0 into +0
      }
      if (modulation.table.present()) {
        tile.load_parameter(modulation.table.row(row), [&](const auto& values) {
          tile.each([&](int i) { sum[i] += values[i]; });
        });
      }
      f(sum);
    } else if (modulation.rows.present()) {
      tile.load_parameter(chosen, f);
    }
  }
};

struct Normalize {
  NormStats stats;

  template <class Tile>
  DITFUSE_HOST_DEVICE void operator()(const Tile& tile, typename Tile::Values& values) const {
    tile.each([&](int i) { values[i] = stats.normalize(values[i]); });
  }
};

template <class Parameter>
struct Multiply {
  Parameter factor;

  template <class Tile>
  DITFUSE_HOST_DEVICE void operator()(const Tile& tile, typename Tile::Values& values) const {
    factor(tile, [&](const auto& w) { tile.each([&](int i) { values[i] *= w[i]; }); });
  }
};

template <class Parameter>
struct Add {
  Parameter term;

  template <class Tile>
  DITFUSE_HOST_DEVICE void operator()(const Tile& tile, typename Tile::Values& values) const {
    term(tile, [&](const auto& b) { tile.each([&](int i) { values[i] += b[i]; }); });
  }
};

// values * weight + bias, rounded after each step.
template <class Parameter>
struct Affine {
  Parameter weight, bias;

  template <class Tile>
  DITFUSE_HOST_DEVICE void operator()(const Tile& tile, typename Tile::Values& values) const {
    Multiply<Parameter>{weight}(tile, values);
    Add<Parameter>{bias}(tile, values);
  }
};

// values * (1 + scale) + shift
template <class Parameter>
struct Modulate {
  Parameter scale, shift;

  template <class Tile>
  DITFUSE_HOST_DEVICE void operator()(const Tile& tile, typename Tile::Values& values) const {
    scale(tile, [&](const auto& s) {
      tile.each([&](int i) { values[i] = apply_scale(values[i], s[i]); });
    });
    Add<Parameter>{shift}(tile, values);
  }
};

template <bool kWithSilu>
struct Activate {
  ActivationKind kind;

  template <class Tile>
  DITFUSE_HOST_DEVICE void operator()(const Tile& tile, typename Tile::Values& values) const {
    (*this)(tile, values, values);
  }

  // As a first stage it can read what tile.load returned, which saves the CPU a copy.
  template <class Tile, class Inputs>
  DITFUSE_HOST_DEVICE void operator()(const Tile& tile, const Inputs& inputs,
                                      typename Tile::Values& values) const {
    with_activation<kWithSilu>(kind, [&](auto function) {
      tile.each([&](int i) { values[i] = function.value(inputs[i]); });
    });
  }
};

// A first stage: values = f(inputs), or with kGated f(inputs) * b.
template <bool kGated, class Tile, class Inputs>
DITFUSE_HOST_DEVICE void activate(const Tile& tile, ActivationKind kind, const Inputs& inputs,
                                  [[maybe_unused]] const Span& b, typename Tile::Values& values) {
  if constexpr (kGated) {
    const auto factors = tile.load(b);  // before the arithmetic, so that both loads overlap
    Activate<true>{kind}(tile, inputs, values);
    tile.each([&](int i) { values[i] *= factors[i]; });
  } else {
    Activate<false>{kind}(tile, inputs, values);
  }
}

// Rounds the values to the destination's dtype and stores them. It leaves them unrounded for any
// later stage.
struct Store {
  const Span& to;

  template <class Tile>
  DITFUSE_HOST_DEVICE void operator()(const Tile& tile, const typename Tile::Values& values) const {
    tile.store(to, values);
  }
};

template <class Tile, class... Stages>
DITFUSE_HOST_DEVICE void run_stages(const Tile& tile, typename Tile::Values& values,
                                    const Stages&... stages) {
  (stages(tile, values), ...);
}

}  // namespace ditfuse
