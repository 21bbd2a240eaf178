#include "gather/gather.h"

#include "common/cpu.h"
#include "common/variant.h"

namespace ditfuse {
namespace {

GatherSide flatten(const Axes& axes, int64_t begin, int64_t end) {
  GatherSide side;
  for (int64_t i = end - 1; i >= begin; --i) {
    if (axes[i].size == 1) continue;
    Axis* const inner = side.rank > 0 ? &side.axes[side.rank - 1] : nullptr;
    if (inner && axes[i].step == inner->size * inner->step) {
      inner->size *= axes[i].size;
    } else {
      side.axes[side.rank++] = axes[i];
    }
    side.count *= axes[i].size;
  }
  return side;
}

}  // namespace

Gather Gather::of(const Layout& source, int column_axes, char* target) {
  const int64_t split = source.rank() - column_axes;
  const GatherSide rows = flatten(source.axes, 0, split);
  const GatherSide columns = flatten(source.axes, split, source.rank());
  // Rows also win when the columns' runs are too short to fill a 32-byte sector.
  const int size = info(source.dtype).size;
  const int64_t column_run = columns.axes[0].step == size ? columns.axes[0].size * size : size;
  const bool rows_are_closer = column_run < 16 && rows.axes[0].step < 16;
  return {source.data, target, size, rows_are_closer, rows, columns};
}

void run_cpu(const Gather& gather) {
  constexpr int kTile = Gather::kTile;
  cpu_variant<Gather>.count_launch();
  const int64_t across = ceil_div(gather.columns.count, kTile);
  with_element_type(gather.element_size, [&](auto type) {
    using T = decltype(type);
    parallel_for(ceil_div(gather.rows.count, kTile) * across, kTile * kTile, [&](int64_t tile) {
      const int64_t top = tile / across * kTile;
      const int64_t left = tile % across * kTile;
      const int64_t width = std::min<int64_t>(gather.columns.count - left, kTile);
      int64_t offsets[kTile];
      for (int64_t c = 0; c < width; ++c) offsets[c] = gather.columns.offset(left + c);
      for (int64_t row = top; row < std::min(top + kTile, gather.rows.count); ++row) {
        const char* const from = gather.source + gather.rows.offset(row);
        T* const to = reinterpret_cast<T*>(gather.target) + row * gather.columns.count + left;
        for (int64_t c = 0; c < width; ++c) to[c] = load<T>(from + offsets[c]);
      }
    });
  });
}

}  // namespace ditfuse
