// The norms, as programs for the row engine. Everything is float32 until each result is rounded,
// once; the norm reads the residual sum before it is rounded.
#pragma once

#include <string>

#include "common/modulation.h"
#include "common/stream.h"
#include "row/engine.h"

namespace ditfuse {

// A thread would wait for one parameter after the other once its statistic is known. Past the first
// rows, a parameter that all rows share is in L1 already. One for each token would be pushed out
// before its use.
DITFUSE_SHARED bool is_cold(const Operand& parameter, uint32_t row) {
  constexpr uint32_t kFirstRows = 256;
  return parameter.row_step == 0 && (row < kFirstRows || parameter.jump_count != 0);
}

// out = x / rms(x) * weight
struct RmsNorm {
  struct Row {
    uint32_t number;
    Span x, out;
  };

  int64_t rows;
  int width;
  Population population;
  Operand x, weight, out;

  static std::string name() { return "rmsnorm"; }
  static constexpr int registers(int packs) { return packs == 2 ? 40 : 64; }
  bool packable(int count) const { return ditfuse::packable(count, width, {&x, &out}, {&weight}); }
  DITFUSE_SHARED bool centered() const { return false; }
  DITFUSE_SHARED Row locate(uint32_t r) const { return {r, x.row(r), out.row(r)}; }

  DITFUSE_ANY_CALLER
  template <class F>
  DITFUSE_SHARED void each_input(F&& f) const {
    f(x);
  }

  template <class Tile>
  DITFUSE_SHARED void prologue(const Tile& tile, Row& row, typename Tile::Values& h) const {
    const auto xs = tile.fetch(row.x);
    if (is_cold(weight, row.number)) tile.prefetch(weight.first_row(), 0);
    tile.each([&](int i) { h[i] = xs[i]; });
  }

  template <class Tile>
  DITFUSE_SHARED void epilogue(const Tile& tile, const Row& row, typename Tile::Values& h,
                               const Statistics& statistics) const {
    tile.each([&](int i) { h[i] = statistics.normalize(h[i]); });
    if (weight.present()) {
      tile.visit(weight.first_row(),
                 [&](const auto& w) { tile.each([&](int i) { h[i] *= w[i]; }); });
    }
    tile.store(row.out, h);
  }
};

// h = x, or residual + gate * x;  y = (norm(h) * weight + bias) * (1 + scale) + shift
struct FusedNorm {
  int64_t rows;
  int width;
  Population population;
  bool layer_norm;
  float gate_number;  // stands in for an absent gate
  Operand x, residual, y, residual_out, weight, bias;
  Modulation gate, scale, shift;
  RowIndex index;

  bool has_tables() const {
    return gate.table.present() || scale.table.present() || shift.table.present();
  }

  bool packable(int count) const {
    return ditfuse::packable(count, width, {&x, &residual, &y, &residual_out},
                             {&weight, &bias, &gate.rows, &gate.table, &scale.rows, &scale.table,
                              &shift.rows, &shift.table});
  }
};

template <bool kResidual, bool kTables>
struct FusedNormProgram : FusedNorm {
  struct Row {
    uint32_t number;
    Span x, y, scales, shifts;
    Span residual{}, residual_out{}, gates{};
    int pick = 0;
  };

  static std::string name() {
    return std::string(kResidual ? "residual_norm" : "norm") + (kTables ? "+tables" : "");
  }

  static constexpr int registers(int packs) {
    return kTables ? 128 : RmsNorm::registers(packs) + (kResidual ? 16 : 0);
  }

  DITFUSE_SHARED bool centered() const { return layer_norm; }

  // Requests for modulation pay only where so few rows are in flight as with a table.
  DITFUSE_ANY_CALLER
  template <class F>
  DITFUSE_SHARED void each_input(F&& f) const {
    f(x);
    if constexpr (kResidual) {
      f(residual);
    } else if constexpr (kTables) {
      f(scale.rows);
      f(shift.rows);
    }
  }

  DITFUSE_SHARED Row locate(uint32_t r) const {
    Row row{r, x.row(r), y.row(r), scale.rows.row(r), shift.rows.row(r)};
    if constexpr (kResidual) {
      row.residual = residual.row(r);
      row.residual_out = residual_out.row(r);
      row.gates = gate.rows.row(r);
    }
    return row;
  }

  template <class Tile>
  DITFUSE_SHARED void prologue(const Tile& tile, Row& row, typename Tile::Values& h) const {
    const auto xs = tile.fetch(row.x);
    const auto look_ahead = [&] {
      if (!kTables && is_cold(scale.rows, row.number)) tile.prefetch(row.scales, 0);
      if (!kTables && is_cold(shift.rows, row.number)) tile.prefetch(row.shifts, 1);
      row.pick = index.pick(row.number);
    };
    if constexpr (kResidual) {
      const auto residuals = tile.fetch(row.residual);
      look_ahead();
      const auto add = [&](const auto& g) {
        tile.each([&](int i) { h[i] = fmaf(g[i], xs[i], residuals[i]); });
      };
      if (row.pick == RowIndex::kOutOfRange || !gate.present()) {
        add(Repeated{row.pick == RowIndex::kOutOfRange ? NAN : gate_number});
      } else {
        gate.visit<kTables>(tile, row.number, gate.choose(row.gates, row.pick), add);
      }
    } else {
      look_ahead();
      tile.each([&](int i) { h[i] = xs[i]; });
    }
  }

  template <class Tile>
  DITFUSE_SHARED void epilogue(const Tile& tile, const Row& early, typename Tile::Values& h,
                               Statistics statistics) const {
    // A table's sum leaves no registers to keep addresses in.
    Row row = kTables ? locate(early.number) : early;
    row.pick = early.pick;
    if constexpr (kResidual) tile.store(row.residual_out, h);
    if (row.pick == RowIndex::kOutOfRange) statistics.inverse_deviation = NAN;
    tile.each([&](int i) { h[i] = statistics.normalize(h[i]); });
    const auto add = [&](const auto& terms) { tile.each([&](int i) { h[i] += terms[i]; }); };
    if (weight.present()) {
      tile.visit(weight.first_row(),
                 [&](const auto& w) { tile.each([&](int i) { h[i] *= w[i]; }); });
    }
    if (bias.present()) tile.visit(bias.first_row(), add);
    if (row.pick != RowIndex::kOutOfRange) {
      scale.visit<kTables>(
          tile, row.number, scale.choose(row.scales, row.pick),
          [&](const auto& s) { tile.each([&](int i) { h[i] = fmaf(h[i], s[i], h[i]); }); });
      shift.visit<kTables>(tile, row.number, shift.choose(row.shifts, row.pick), add);
    }
    tile.store(row.y, h);
  }
};

void run_cpu(const RmsNorm& norm);
void run_cpu(const FusedNorm& norm);
void run_cuda(const RmsNorm& norm, const Stream& stream);
void run_cuda(const FusedNorm& norm, const Stream& stream);
// Compiled apart from run_cuda's other half, so that the two build side by side.
void run_residual_norm(const FusedNorm& norm, const Stream& stream);

}  // namespace ditfuse
