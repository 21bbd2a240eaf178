// What the AVX2 kernels use in place of a GradientSink.
#pragma once

#include "common/lane_tile_cpu.h"
#include "engines/backward/engine.h"

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {

using Sink = GradientSink<ScratchAccumulators>;

// Where one row's contributions to one slot go. Either destination may be absent.
struct SlotRow {
  DenseRow per_row, sums;

  static SlotRow of(const Sink& sink, int slot, uint32_t row) {
    const SlotSum& sum = sink.pass.sums[slot];
    return {slot < kPerRowSlots ? dense_row(sink.pass.per_row[slot], row) : DenseRow{},
            sum.target.present() ? dense_row(sink.accumulators.span(sum)) : DenseRow{}};
  }

  bool wanted() const { return per_row.present() || sums.present(); }

  template <class Tile>
  void emit(const Tile& tile, const Lanes& values, const Lanes& factors) const {
    if (per_row.present()) tile.store(per_row, values * factors);
    add(tile, values, factors);
  }

  template <class Tile>
  void add(const Tile& tile, const Lanes& values, const Lanes& factors) const {
    const DenseRow floats{sums.data, DType::kFloat32};
    if (floats.present()) tile.store(floats, fma(values, factors, tile.load(floats)));
  }
};

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
