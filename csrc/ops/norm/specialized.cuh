// Specialized programs for the commonest forward norms, whose parameters are contiguous and have a
// dtype known at compile time. They load the parameters together with the row and have no branches
// after the reduction, which saves a third of a row's latency. They give the same bits as the
// general programs in norm.h.
#pragma once

#include "engines/row/engine.cuh"
#include "ops/norm/norm.h"

namespace ditfuse {

template <class Output, class Tile>
struct SpecializedRmsNorm : RmsNorm<Output> {
  using Norm = RmsNorm<Output>;
  using Norm::constants, Norm::x, Norm::weight, Norm::out;

  struct Row {
    Span x, weight;
    RowOf<Output> out;
    typename Tile::Loaded weights{};
  };

  static bool can_implement(const Norm& norm) { return norm.weight.is_dense(norm.x.dtype); }
  explicit SpecializedRmsNorm(const Norm& norm) : Norm(norm) {}

  static std::string name() { return Norm::name() + "/specialized"; }
  static constexpr int kEnoughRowsPerSm = 1;
  static constexpr bool kPairsRows = true;
  DITFUSE_DEVICE Row locate(uint32_t r) const {
    return {precomputed(x.row(r)), precomputed(weight.first_row()), precomputed(out.row(r))};
  }

  DITFUSE_DEVICE void prologue(const Tile& tile, Row& row, typename Tile::Values& h) const {
    const auto xs = tile.load(row.x);
    row.weights = tile.load(row.weight);
    tile.each([&](int i) { h[i] = xs[i]; });
  }

  template <class Group, class Sweep>
  DITFUSE_DEVICE void epilogue(Group& group, const Row& row, Sweep&& sweep) const {
    const NormStats stats = compute_norm_stats(group, constants, /*centered=*/false, sweep);
    store_row(row.out, group, sweep, [&](const Tile& tile, auto& h) {
      tile.each([&](int i) { h[i] = stats.normalize(h[i]) * row.weights[i]; });
    });
  }
};

// A scale and a shift, and with kResidual a gate, all of type Parameter. There is no weight, bias,
// table or index.
template <class Output, bool kResidual, class Tile, class Parameter>
struct SpecializedFusedNorm {
  static constexpr DType kDType = kDTypeOf<Parameter>;
  static constexpr bool kMixed = sizeof(Parameter) > sizeof(typename Tile::Element);

  struct Row {
    Span x;
    RowOf<Output> y;
    Span scale, shift;
    Span residual{}, residual_out{}, gate{};
    typename Tile::template LoadedAs<Parameter> scales{}, shifts{};
  };

  int64_t rows;
  int width;
  NormConstants constants;
  bool layer_norm;
  Operand x;
  Output y;
  Operand scale, shift, residual, residual_out, gate;

  static bool can_implement(const FusedNorm<Output>& n) {
    return n.scale.rows.is_dense(kDType) && n.shift.rows.is_dense(kDType) &&
           (!kResidual || n.gate.rows.is_dense(kDType)) && !n.weight.present() &&
           !n.bias.present() && !n.index.values.present() && !n.has_tables();
  }

  explicit SpecializedFusedNorm(const FusedNorm<Output>& n)
      : rows(n.rows),
        width(n.width),
        constants(n.constants),
        layer_norm(n.layer_norm),
        x(n.x),
        y(n.y),
        scale(n.scale.rows),
        shift(n.shift.rows),
        residual(n.residual),
        residual_out(n.residual_out),
        gate(n.gate.rows) {}

  static std::string name() {
    return FusedNormProgram<Output, kResidual, false>::name() +
           (kMixed ? "/specialized/mixed" : "/specialized");
  }
  static constexpr int kEnoughRowsPerSm = kResidual ? 2 : 4;
  // With float32 parameters or an FP8 result, many rows go to the persistent kernel instead.
  static constexpr bool kPairsRows = !kResidual && !kMixed && !kIsFp8<Output>;
  static constexpr int max_registers(int vectors) {
    if (kMixed) return vectors == 2 ? (kResidual ? 80 : 64) : vectors == 3 ? 96 : 128;
    if (vectors == 3) return kResidual ? 80 : kIsFp8<Output> ? 72 : 64;
    return vectors == 2 ? (kResidual ? 56 : 48) : 96;
  }

  // The plain 16-bit form has the fewest bytes in flight while it reduces. It gains from
  // prefetching sooner than the others, provided that its rows take more than one wave.
  double min_prefetch_windows() const {
    constexpr bool kPlain = !kResidual && !kIsFp8<Output> && sizeof(Parameter) == 2;
    return kPlain && rows >= 2048 ? 3.5 : kMinPrefetchWindows;
  }

  DITFUSE_NO_EXEC_CHECK
  template <class F>
  DITFUSE_HOST_DEVICE void each_prefetched_input(F&& f) const {
    f(x);
    if constexpr (kResidual) f(residual);
  }

  DITFUSE_DEVICE Row locate(uint32_t r) const {
    Row row{precomputed(x.row(r)), precomputed(y.row(r)), precomputed(scale.row(r)),
            precomputed(shift.row(r))};
    if constexpr (kResidual) {
      row.residual = precomputed(residual.row(r));
      row.residual_out = precomputed(residual_out.row(r));
      row.gate = precomputed(gate.row(r));
    }
    return row;
  }

  DITFUSE_DEVICE void prologue(const Tile& tile, Row& row, typename Tile::Values& h) const {
    const auto xs = tile.load(row.x);
    if constexpr (kResidual) {
      const auto residuals = tile.load(row.residual);
      const auto gates = tile.template load<Parameter>(row.gate);
      tile.each([&](int i) { h[i] = fmaf(gates[i], xs[i], residuals[i]); });
    } else {
      tile.each([&](int i) { h[i] = xs[i]; });
    }
    row.scales = tile.template load<Parameter>(row.scale);
    row.shifts = tile.template load<Parameter>(row.shift);
    if constexpr (kResidual && kStoresSumEarly<Output, Tile>)
      run_stages(tile, h, Store{row.residual_out});
  }

  template <class Group, class Sweep>
  DITFUSE_DEVICE void epilogue(Group& group, const Row& row, Sweep&& sweep) const {
    store(group, row, sweep, compute_norm_stats(group, constants, layer_norm, sweep));
  }

  template <class Group, class Sweep>
  DITFUSE_DEVICE void store(Group& group, const Row& row, Sweep&& sweep, NormStats stats) const {
    store_row(row.y, group, sweep, [&](const Tile& tile, auto& h) {
      if constexpr (kResidual && !kStoresSumEarly<Output, Tile>)
        run_stages(tile, h, Store{row.residual_out});
      tile.each(
          [&](int i) { h[i] = apply_scale(stats.normalize(h[i]), row.scales[i]) + row.shifts[i]; });
    });
  }
};

template <class Output, class T>
inline constexpr int
    kSpareRegistersOf<SpecializedFusedNorm<Output, true, PackedTile<T, 8, 3>, float>> =
        2 * kSpareRegisters;

// A weight and a scale, and perhaps a shift, all of the activations' dtype. The scale's table may
// be a single number. That and a shift for every token make it `shift + gate * norm(x)`, the
// residual of a sandwich norm.
template <class Output, class Tile>
struct SpecializedWeightedNorm {
  struct Row {
    Span x;
    RowOf<Output> y;
    Span scale, shift;
    typename Tile::Loaded weights{}, scales{}, shifts{};
    float table = -0.0f;  // adding this changes nothing, not even the sign of a zero
  };

  int64_t rows;
  int width;
  NormConstants constants;
  bool layer_norm;
  Operand x;
  Output y;
  Operand weight, scale, shift;
  const float* table;

  static bool can_implement(const FusedNorm<Output>& n) {
    const Operand& table = n.scale.table;
    const bool is_number = table.dtype == DType::kFloat32 && table.column_stride == 0 &&
                           table.row_stride == 0 && table.outer_count == 0;
    return n.weight.is_dense(n.x.dtype) && n.scale.rows.is_dense(n.x.dtype) &&
           (!n.shift.rows.present() || n.shift.rows.is_dense(n.x.dtype)) &&
           (!table.present() || is_number) && !n.shift.table.present() && !n.bias.present() &&
           !n.index.values.present();
  }

  explicit SpecializedWeightedNorm(const FusedNorm<Output>& n)
      : rows(n.rows),
        width(n.width),
        constants(n.constants),
        layer_norm(n.layer_norm),
        x(n.x),
        y(n.y),
        weight(n.weight),
        scale(n.scale.rows),
        shift(n.shift.rows),
        table(reinterpret_cast<const float*>(n.scale.table.data)) {
    // A sandwich norm runs from the last row to the first. The norm that follows it then starts
    // with the rows that are still in L2.
    if constexpr (!kIsFp8<Output>) {
      if (shift.has_own_dense_rows())
        for (Operand* operand : {&x, &y, &scale, &shift}) *operand = operand->reversed(rows);
    }
  }

  static std::string name() { return output_name<Output>() + "norm/specialized/weighted"; }
  static constexpr int kEnoughRowsPerSm = 2;
  static constexpr bool kPairsRows = false;
  static constexpr int max_registers(int vectors) {
    return 20 * vectors + (vectors == 3 ? 20 : 24);
  }

  DITFUSE_NO_EXEC_CHECK
  template <class F>
  DITFUSE_HOST_DEVICE void each_prefetched_input(F&& f) const {
    f(x);
    f(shift);
  }

  DITFUSE_DEVICE Row locate(uint32_t r) const {
    return {precomputed(x.row(r)), precomputed(y.row(r)), precomputed(scale.row(r)),
            precomputed(shift.row(r))};
  }

  DITFUSE_DEVICE void prologue(const Tile& tile, Row& row, typename Tile::Values& h) const {
    const auto xs = tile.load(row.x);
    if (shift.present()) tile.reload(row.shift, row.shifts);
    row.weights = tile.load(weight.first_row());
    row.scales = tile.load(row.scale);
    if (table) row.table = *table;
    tile.each([&](int i) { h[i] = xs[i]; });
  }

  template <class Group, class Sweep>
  DITFUSE_DEVICE void epilogue(Group& group, const Row& row, Sweep&& sweep) const {
    const NormStats stats = compute_norm_stats(group, constants, layer_norm, sweep);
    store_row(row.y, group, sweep, [&](const Tile& tile, auto& h) {
      tile.each([&](int i) {
        h[i] = apply_scale(stats.normalize(h[i]) * row.weights[i], row.scales[i] + row.table);
      });
      if (shift.present()) tile.each([&](int i) { h[i] += row.shifts[i]; });
    });
  }
};

// The programs that launch_rows tries. For the fused norms there are three: parameters of the
// activations' dtype (Alike), float32 parameters beside 16-bit activations (Mixed), and Weighted.
template <class Output, bool kResidual = false>
struct SpecializedNorms {
  template <class Tile>
  using Rms = SpecializedRmsNorm<Output, Tile>;
  template <class Tile>
  using Alike = SpecializedFusedNorm<Output, kResidual, Tile, typename Tile::Element>;
  // Without a residual, the mixed program with four vectors a thread would never pass the test of
  // kEnoughRowsPerSm, so it is not compiled.
  template <class Tile>
  static constexpr bool kHasMixed =
      sizeof(typename Tile::Element) == 2 && (kResidual || Tile::kVectors != 4);
  template <class Tile>
  using Mixed = std::conditional_t<kHasMixed<Tile>,
                                   SpecializedFusedNorm<Output, kResidual, Tile, float>, void>;
  template <class Tile>
  using Weighted = std::conditional_t<sizeof(typename Tile::Element) == 2 && !kResidual,
                                      SpecializedWeightedNorm<Output, Tile>, void>;
};

}  // namespace ditfuse
