// The norms, as programs for the row engine. Everything is float32 until each result is rounded,
// once; the norm reads the residual sum before it is rounded.
#pragma once

#include <string>

#include "common/modulation.h"
#include "common/stream.h"
#include "row/engine.h"

namespace ditfuse {

// out = x / rms(x) * weight
struct RmsNorm {
  int64_t rows;
  int width;
  Population population;
  Operand x, weight, out;

  static std::string name() { return "rmsnorm"; }
  bool packable(int count) const { return ditfuse::packable(count, width, {&x, &out}, {&weight}); }
  DITFUSE_SHARED bool centered() const { return false; }

  template <class Tile>
  DITFUSE_SHARED void prologue(const Tile& tile, uint32_t row, typename Tile::Values& h) const {
    const auto xs = tile.fetch(x.row(row));
    tile.each([&](int i) { h[i] = xs[i]; });
  }

  template <class Tile>
  DITFUSE_SHARED void epilogue(const Tile& tile, uint32_t row, typename Tile::Values& h,
                               const Statistics& statistics) const {
    tile.each([&](int i) { h[i] = statistics.normalize(h[i]); });
    if (weight.present()) {
      tile.visit(weight.first_row(), [&](const auto& w) { tile.each([&](int i) { h[i] *= w[i]; }); });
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
  bool prefetch;  // TUNE
  float gate_number;  // stands in for an absent gate
  Operand x, residual, y, residual_out, weight, bias;
  Modulation gate, scale, shift;
  RowIndex index;

  bool has_options() const {
    return index.values.present() || gate.table.present() || scale.table.present() ||
           shift.table.present();
  }

  bool packable(int count) const {
    return ditfuse::packable(count, width, {&x, &residual, &y, &residual_out},
                             {&weight, &bias, &gate.rows, &gate.table, &scale.rows, &scale.table,
                              &shift.rows, &shift.table});
  }
};

template <bool kResidual, bool kOptions>
struct FusedNormProgram : FusedNorm {
  static std::string name() {
    return std::string(kResidual ? "residual_norm" : "norm") + (kOptions ? "+options" : "");
  }

  DITFUSE_SHARED bool centered() const { return layer_norm; }
  DITFUSE_SHARED int64_t pick(uint32_t row) const { return kOptions ? index.pick(row) : 0; }

  template <class Tile>
  DITFUSE_SHARED void prologue(const Tile& tile, uint32_t row, typename Tile::Values& h) const {
    const auto xs = tile.fetch(x.row(row));
    const auto prefetch_modulation = [&] {
      if (!prefetch) return;  // TUNE
      scale.prefetch(tile, row);
      shift.prefetch(tile, row);
    };
    if constexpr (kResidual) {
      const auto residuals = tile.fetch(residual.row(row));
      prefetch_modulation();
      const int64_t picked = pick(row);
      if (picked == RowIndex::kOutOfRange) return tile.each([&](int i) { h[i] = NAN; });
      if (!gate.present()) tile.each([&](int i) { h[i] = fmaf(gate_number, xs[i], residuals[i]); });
      gate.visit<kOptions>(tile, row, picked, [&](const auto& g) {
        tile.each([&](int i) { h[i] = fmaf(g[i], xs[i], residuals[i]); });
      });
    } else {
      prefetch_modulation();
      const bool poisoned = pick(row) == RowIndex::kOutOfRange;
      tile.each([&](int i) { h[i] = poisoned ? NAN : xs[i]; });
    }
  }

  template <class Tile>
  DITFUSE_SHARED void epilogue(const Tile& tile, uint32_t row, typename Tile::Values& h,
                               const Statistics& statistics) const {
    if constexpr (kResidual) tile.store(residual_out.row(row), h);
    tile.each([&](int i) { h[i] = statistics.normalize(h[i]); });
    const auto add = [&](const auto& terms) { tile.each([&](int i) { h[i] += terms[i]; }); };
    if (weight.present()) {
      tile.visit(weight.first_row(), [&](const auto& w) { tile.each([&](int i) { h[i] *= w[i]; }); });
    }
    if (bias.present()) tile.visit(bias.first_row(), add);
    const int64_t picked = pick(row);
    if (picked != RowIndex::kOutOfRange) {
      scale.visit<kOptions>(tile, row, picked, [&](const auto& s) {
        tile.each([&](int i) { h[i] = fmaf(h[i], s[i], h[i]); });
      });
      shift.visit<kOptions>(tile, row, picked, add);
    }
    tile.store(y.row(row), h);
  }
};

void run_cpu(const RmsNorm& norm);
void run_cpu(const FusedNorm& norm);
void run_cuda(const RmsNorm& norm, const Stream& stream);
void run_cuda(const FusedNorm& norm, const Stream& stream);
// Compiled apart from run_cuda's other half, so that the two build side by side.
void run_residual_norm(const FusedNorm& norm, const Stream& stream);

}  // namespace ditfuse
