// The norms, as programs for the row engine. Everything is float32 until each result is rounded,
// once; the norm reads the residual sum before it is rounded.
#pragma once

#include <string>

#include "common/modulation.h"
#include "common/stream.h"
#include "row/engine.h"

namespace ditfuse {

// The first rows find the parameters in DRAM, and would wait for one after the other once their
// statistic is known. Later rows find them in L1.
template <class Tile, class... Operands>
DITFUSE_SHARED void warm_parameters(const Tile& tile, uint32_t row, const Operands&... parameters) {
  constexpr uint32_t kFirstRows = 256;
  if (row >= kFirstRows) return;
  ((parameters.present() ? tile.prefetch(parameters.row(row)) : void()), ...);
}

// out = x / rms(x) * weight
struct RmsNorm {
  using Row = uint32_t;

  int64_t rows;
  int width;
  Population population;
  Operand x, weight, out;

  static std::string name() { return "rmsnorm"; }
  bool packable(int count) const { return ditfuse::packable(count, width, {&x, &out}, {&weight}); }
  DITFUSE_SHARED bool centered() const { return false; }

  template <class Tile>
  DITFUSE_SHARED void prologue(const Tile& tile, Row row, typename Tile::Values& h) const {
    const auto xs = tile.fetch(x.row(row));
    warm_parameters(tile, row, weight);
    tile.each([&](int i) { h[i] = xs[i]; });
  }

  template <class Tile>
  DITFUSE_SHARED void epilogue(const Tile& tile, Row row, typename Tile::Values& h,
                               const Statistics& statistics) const {
    tile.each([&](int i) { h[i] = statistics.normalize(h[i]); });
    if (weight.present()) {
      tile.visit(weight.first_row(),
                 [&](const auto& w) { tile.each([&](int i) { h[i] *= w[i]; }); });
    }
    tile.store(out.row(row), h);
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
    int pick = 0;
  };

  static std::string name() {
    return std::string(kResidual ? "residual_norm" : "norm") + (kTables ? "+tables" : "");
  }

  DITFUSE_SHARED bool centered() const { return layer_norm; }

  template <class Tile>
  DITFUSE_SHARED void prologue(const Tile& tile, Row& row, typename Tile::Values& h) const {
    const auto xs = tile.fetch(x.row(row.number));
    const auto look_ahead = [&] {
      warm_parameters(tile, row.number, scale.rows, shift.rows);
      row.pick = index.pick(row.number);
    };
    if constexpr (kResidual) {
      const auto residuals = tile.fetch(residual.row(row.number));
      look_ahead();
      const auto add = [&](auto&& factor) {
        tile.each([&](int i) { h[i] = fmaf(factor(i), xs[i], residuals[i]); });
      };
      if (row.pick == RowIndex::kOutOfRange || !gate.present()) {
        const float number = row.pick == RowIndex::kOutOfRange ? NAN : gate_number;
        return add([&](int) { return number; });
      }
      gate.visit<kTables>(tile, row.number, row.pick,
                          [&](const auto& g) { add([&](int i) { return g[i]; }); });
    } else {
      look_ahead();
      tile.each([&](int i) { h[i] = xs[i]; });
    }
  }

  template <class Tile>
  DITFUSE_SHARED void epilogue(const Tile& tile, Row row, typename Tile::Values& h,
                               Statistics statistics) const {
    if constexpr (kResidual) tile.store(residual_out.row(row.number), h);
    if (row.pick == RowIndex::kOutOfRange) statistics.inverse_deviation = NAN;
    tile.each([&](int i) { h[i] = statistics.normalize(h[i]); });
    const auto add = [&](const auto& terms) { tile.each([&](int i) { h[i] += terms[i]; }); };
    if (weight.present()) {
      tile.visit(weight.first_row(),
                 [&](const auto& w) { tile.each([&](int i) { h[i] *= w[i]; }); });
    }
    if (bias.present()) tile.visit(bias.first_row(), add);
    if (row.pick != RowIndex::kOutOfRange) {
      scale.visit<kTables>(tile, row.number, row.pick, [&](const auto& s) {
        tile.each([&](int i) { h[i] = fmaf(h[i], s[i], h[i]); });
      });
      shift.visit<kTables>(tile, row.number, row.pick, add);
    }
    tile.store(y.row(row.number), h);
  }
};

void run_cpu(const RmsNorm& norm);
void run_cpu(const FusedNorm& norm);
void run_cuda(const RmsNorm& norm, const Stream& stream);
void run_cuda(const FusedNorm& norm, const Stream& stream);
// Compiled apart from run_cuda's other half, so that the two build side by side.
void run_residual_norm(const FusedNorm& norm, const Stream& stream);

}  // namespace ditfuse
