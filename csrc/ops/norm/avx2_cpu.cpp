#ifdef __x86_64__
#include "ops/avx2_cpu.h"

#include "engines/row/engine_cpu.h"
#include "ops/lane_stages_cpu.h"
#include "ops/norm/norm.h"

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {
namespace {

// Stores the results that finish(tile) computes.
template <class Finish>
void store_results(const Operand& output, uint32_t row, int width, LongFloats&, Finish&& finish) {
  const DenseRow to = dense_row(output, row);
  each_tile(0, width, [&](const auto& tile) { tile.store(to, finish(tile)); });
}

template <class Finish>
void store_results(const Fp8Rows& output, uint32_t row, int width, LongFloats& buffer,
                   Finish&& finish) {
  const KeptRow results(buffer);
  each_tile(0, width, [&](const auto& tile) { results.keep(tile, finish(tile)); });
  CpuRowGroup<kLongTile> group;
  const auto sweep = [&](auto&& f) { f(CpuTile<kLongTile>(0, width), buffer); };
  store_row(output.row(row), group, sweep, [&](const auto&, auto&) {});
}

template <class Output>
[[gnu::flatten]] void normalize_row(const RmsNorm<Output>& norm, uint32_t row, uint32_t next,
                                    LongFloats& buffer) {
  const KeptRow h(buffer);
  const DenseRow x = dense_row(norm.x, row);
  const NormStats stats = load_with_stats(h, norm.width, norm.constants, /*centered=*/false,
                                          [&](const auto& tile) { return tile.load(x); });
  const DenseRow weight = dense_row(norm.weight, 0), next_x = dense_row(norm.x, next);
  store_results(norm.out, row, norm.width, buffer, [&](const auto& tile) {
    tile.prefetch(next_x);
    return affine(tile, h[tile] * broadcast(stats.rstd), weight, {});
  });
}

template <class Output>
[[gnu::flatten]] void normalize_row(const FusedNorm<Output>& norm, uint32_t row, uint32_t next,
                                    LongFloats& buffer) {
  const KeptRow h(buffer);
  const int choice = norm.index.choice(row);
  const DenseRow x = dense_row(norm.x, row), residual = dense_row(norm.residual, row);
  const DenseRow residual_out = dense_row(norm.residual_out, row);
  const DenseGate gate = DenseGate::of(norm.gate, norm.gate_number, row, choice);
  NormStats stats =
      load_with_stats(h, norm.width, norm.constants, norm.layer_norm, [&](const auto& tile) {
        if (!residual.present()) return tile.load(x);
        return fma(gate.load(tile), tile.load(x), tile.load(residual));
      });
  if (choice == RowIndex::kOutOfRange) stats.rstd = NAN;

  const DenseRow weight = dense_row(norm.weight, 0), bias = dense_row(norm.bias, 0);
  const DenseModulation scale = DenseModulation::of(norm.scale, row, choice);
  const DenseModulation shift = DenseModulation::of(norm.shift, row, choice);
  const DenseRow next_x = dense_row(norm.x, next), next_residual = dense_row(norm.residual, next);
  store_results(norm.y, row, norm.width, buffer, [&](const auto& tile) {
    tile.prefetch(next_x);
    if (residual.present()) {
      tile.prefetch(next_residual);
      tile.store(residual_out, h[tile]);
    }
    Lanes y = affine(tile, normalize(stats, h[tile]), weight, bias);
    if (scale.present()) y = fma(y, scale.load(tile), y);
    return shift.present() ? y + shift.load(tile) : y;
  });
}

template <class Norm>
bool normalize_rows(const Norm& norm) {
  if (norm.width > KeptRow::kMaxWidth) return false;
  parallel_ranges(norm.rows, norm.width, [&](int64_t begin, int64_t end) {
    LongFloats buffer;
    for (int64_t row = begin; row < end; ++row) {
      const int64_t next = std::min(row + 1, end - 1);
      normalize_row(norm, static_cast<uint32_t>(row), static_cast<uint32_t>(next), buffer);
    }
  });
  return true;
}

}  // namespace

template <class Output>
bool run(const RmsNorm<Output>& norm) {
  return are_dense(norm.x, norm.weight, *as_activation(norm.out)) && normalize_rows(norm);
}

template <class Output>
bool run(const FusedNorm<Output>& norm) {
  return are_dense(norm.x, norm.residual, *as_activation(norm.y), norm.residual_out, norm.weight,
                   norm.bias) &&
         is_dense(norm.gate) && is_dense(norm.scale) && is_dense(norm.shift) &&
         normalize_rows(norm);
}

template bool run(const RmsNorm<Operand>&);
template bool run(const RmsNorm<Fp8Rows>&);
template bool run(const FusedNorm<Operand>&);
template bool run(const FusedNorm<Fp8Rows>&);

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
#endif
