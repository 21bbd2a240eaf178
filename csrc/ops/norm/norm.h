// The forward norms, as programs for the row engine. The arithmetic is float32, and each result is
// rounded once. The norm reads the residual sum before that sum is rounded. Each is a template of
// its output (see ops/store_row.h), and sums in the same order for both kinds.
#pragma once

#include <string>

#include "common/constant.h"
#include "common/registers.h"
#include "common/stream.h"
#include "ops/store_row.h"

namespace ditfuse {

// The epilogue loads its parameters one after another, and would wait for each, so the prologue
// prefetches them into L1. That helps only for a parameter that consecutive rows share, and that is
// not in L1 yet: in a kernel's first rows, or when it changes with the sample or frame. A parameter
// with a row for every token would be evicted before the epilogue reads it.
DITFUSE_HOST_DEVICE bool should_prefetch(const Operand& parameter, uint32_t row) {
  constexpr uint32_t kFirstRows = 256;
  return parameter.row_stride == 0 && (row < kFirstRows || parameter.outer_count != 0);
}

// Hides a value's origin from the compiler, which then keeps nothing that it has derived from it.
DITFUSE_HOST_DEVICE uint32_t opaque(uint32_t value) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+r"(value));
#endif
  return value;
}

// out = x / rms(x) * weight
template <class Output>
struct RmsNorm {
  struct Row {
    uint32_t number;
    Span x;
    RowOf<Output> out;
  };

  int64_t rows;
  int width;
  NormConstants constants;
  Operand x, weight;
  Output out;

  static std::string name() { return output_name<Output>() + "rmsnorm"; }
  static constexpr int max_registers(int vectors) { return vectors == 2 ? 40 : 64; }
  DType dtype() const { return x.dtype; }
  bool packable(int count) const {
    return ditfuse::packable(count, width, {&x, as_activation(out)}, {&weight});
  }
  DITFUSE_HOST_DEVICE Row locate(uint32_t r) const { return {r, x.row(r), out.row(r)}; }

  DITFUSE_NO_EXEC_CHECK
  template <class F>
  DITFUSE_HOST_DEVICE void each_prefetched_input(F&& f) const {
    f(x);
  }

  template <class Tile>
  DITFUSE_HOST_DEVICE void prologue(const Tile& tile, Row& row, typename Tile::Values& h) const {
    const auto xs = tile.load(row.x);
    if (should_prefetch(weight, row.number)) tile.prefetch_l1(weight.first_row(), 0);
    tile.each([&](int i) { h[i] = xs[i]; });
  }

  template <class Group, class Sweep>
  DITFUSE_HOST_DEVICE void epilogue(Group& group, const Row& row, Sweep&& sweep) const {
    const NormStats stats = compute_norm_stats(group, constants, /*centered=*/false, sweep);
    store_row(row.out, group, sweep, [&](const auto& tile, auto& h) {
      run_stages(tile, h, Normalize{stats}, Multiply<ColumnVector>{{weight}});
    });
  }
};

// h = x, or residual + gate * x;  y = (norm(h) * weight + bias) * (1 + scale) + shift
template <class Output>
struct FusedNorm {
  int64_t rows;
  int width;
  NormConstants constants;
  bool layer_norm;
  float gate_number;  // the gate, when there is no gate tensor
  Operand x, residual;
  Output y;
  Operand residual_out, weight, bias;
  Modulation gate, scale, shift;
  RowIndex index;

  bool has_tables() const {
    return gate.table.present() || scale.table.present() || shift.table.present();
  }

  DType dtype() const { return x.dtype; }
  bool packable(int count) const {
    return ditfuse::packable(count, width, {&x, &residual, as_activation(y), &residual_out},
                             {&weight, &bias, &gate.rows, &gate.table, &scale.rows, &scale.table,
                              &shift.rows, &shift.table});
  }
};

// A packed tile holds its part of a whole row, in registers.
template <class Tile, class = void>
inline constexpr bool kIsPacked = false;
template <class Tile>
inline constexpr bool kIsPacked<Tile, std::void_t<decltype(Tile::kVectors)>> = true;

// Storing the residual sum before the reductions frees its registers. The FP8 form always does so.
// In the plain one the sum may overwrite an input, so it can only if no later sweep reads that
// again, and it does only where it would otherwise spill.
template <class Output, class Tile>
inline constexpr bool kStoresSumEarly = kIsFp8<Output> || (kSpareRegisters > 0 && kIsPacked<Tile>);

template <class Output, bool kResidual, bool kTables>
struct FusedNormProgram : FusedNorm<Output> {
  using Norm = FusedNorm<Output>;
  using Norm::constants, Norm::layer_norm, Norm::gate_number, Norm::x, Norm::residual, Norm::y,
      Norm::residual_out, Norm::weight, Norm::bias, Norm::gate, Norm::scale, Norm::shift,
      Norm::index;

  struct Row {
    uint32_t number;
    Span x;
    RowOf<Output> y;
    Span scales, shifts;
    Span residual{}, residual_out{}, gates{};
    int choice = 0;
  };

  static std::string name() {
    return output_name<Output>() + (kResidual ? "residual_norm" : "norm") +
           (kTables ? "+tables" : "");
  }

  static constexpr int max_registers(int vectors) {
    return kTables ? 128 : RmsNorm<Output>::max_registers(vectors) + (kResidual ? 16 : 0);
  }

  // Prefetching a per-token scale and shift pays only in the kernel for tables, whose high register
  // count leaves few rows in flight.
  DITFUSE_NO_EXEC_CHECK
  template <class F>
  DITFUSE_HOST_DEVICE void each_prefetched_input(F&& f) const {
    f(x);
    if constexpr (kResidual) {
      f(residual);
    } else if constexpr (kTables) {
      f(scale.rows);
      f(shift.rows);
    }
  }

  DITFUSE_HOST_DEVICE Row locate(uint32_t r) const {
    Row row{r, x.row(r), y.row(r), scale.rows.row(r), shift.rows.row(r)};
    if constexpr (kResidual) {
      row.residual = residual.row(r);
      row.residual_out = residual_out.row(r);
      row.gates = gate.rows.row(r);
    }
    return row;
  }

  template <class Tile>
  DITFUSE_HOST_DEVICE void prologue(const Tile& tile, Row& row, typename Tile::Values& h) const {
    const auto xs = tile.load(row.x);
    const auto prefetch_and_read_index = [&] {
      if (!kTables && should_prefetch(scale.rows, row.number)) tile.prefetch_l1(row.scales, 0);
      if (!kTables && should_prefetch(shift.rows, row.number)) tile.prefetch_l1(row.shifts, 1);
      row.choice = index.choice(row.number);
    };
    if constexpr (kResidual) {
      const auto add = [&](const auto& g, const auto& residuals) {
        tile.each([&](int i) { h[i] = fmaf(g[i], xs[i], residuals[i]); });
      };
      const auto with_gate = [&](auto&& f) {
        prefetch_and_read_index();
        if (row.choice == RowIndex::kOutOfRange || !gate.present()) {
          f(Broadcast{row.choice == RowIndex::kOutOfRange ? NAN : gate_number});
        } else {
          ModulationRow<kTables>{gate, row.number, row.gates, row.choice}(tile, f);
        }
      };
      // Except on sm_90, the largest blocks would spill if they loaded the residual before a gate
      // and its table.
      if constexpr (kTables && kSpareRegisters > 0) {
        with_gate([&](const auto& g) { add(g, tile.load(row.residual)); });
      } else {
        const auto residuals = tile.load(row.residual);
        with_gate([&](const auto& g) { add(g, residuals); });
      }
      if constexpr (kStoresSumEarly<Output, Tile>) tile.store(residual_out.row(row.number), h);
    } else {
      prefetch_and_read_index();
      tile.each([&](int i) { h[i] = xs[i]; });
    }
  }

  template <class Group, class Sweep>
  DITFUSE_HOST_DEVICE void epilogue(Group& group, Row& row, Sweep&& sweep) const {
    const NormStats stats = compute_norm_stats(group, constants, layer_norm, sweep);
    const auto finish = [&](const auto& tile, auto& h) { finish_tile(tile, row, h, stats); };
    if constexpr (kIsFp8<Output>) {
      // Reading the index again frees a register, without which a block of 1024 threads spills.
      if constexpr (kTables && kResidual && Group::kRowInRegisters)
        row.choice = index.choice(opaque(row.number));
      store_row(row.y, group, sweep, finish);
    } else {
      sweep(finish);
    }
  }

 private:
  // The plain form stores its results here, where it has their addresses.
  template <class Tile>
  DITFUSE_HOST_DEVICE void finish_tile(const Tile& tile, const Row& early, typename Tile::Values& h,
                                       NormStats stats) const {
    // With tables there are no registers to spare for addresses, so they are computed again.
    Row row = kTables ? locate(kIsFp8<Output> ? opaque(early.number) : early.number) : early;
    row.choice = early.choice;
    if constexpr (kResidual && !kStoresSumEarly<Output, Tile>)
      run_stages(tile, h, Store{row.residual_out});
    // An index out of range makes the whole row NaN, and no modulation is read for it.
    if (row.choice == RowIndex::kOutOfRange) stats.rstd = NAN;
    run_stages(tile, h, Normalize{stats}, Affine<ColumnVector>{{weight}, {bias}});
    if (row.choice != RowIndex::kOutOfRange) {
      const ModulationRow<kTables> scales{scale, row.number, row.scales, row.choice};
      const ModulationRow<kTables> shifts{shift, row.number, row.shifts, row.choice};
      run_stages(tile, h, Modulate<ModulationRow<kTables>>{scales, shifts});
    }
    if constexpr (!kIsFp8<Output>) run_stages(tile, h, Store{row.y});
  }
};

template <>
inline constexpr int kSpareRegistersOf<FusedNormProgram<Fp8Rows, false, false>> =
    3 * kSpareRegisters;

template <class Output>
void run_cpu(const RmsNorm<Output>& norm);
template <class Output>
void run_cpu(const FusedNorm<Output>& norm);
template <class Output>
void run_cuda(const RmsNorm<Output>& norm, const Stream& stream);

// Each of the four instances has a file of its own, so that they compile in parallel.
template <bool kResidual, class Output>
void launch_fused_norm(const FusedNorm<Output>& norm, const Stream& stream);

template <class Output>
void run_cuda(const FusedNorm<Output>& norm, const Stream& stream) {
  if (norm.residual.present()) return launch_fused_norm<true>(norm, stream);
  launch_fused_norm<false>(norm, stream);
}

}  // namespace ditfuse
