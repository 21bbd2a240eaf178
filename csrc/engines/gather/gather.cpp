#include "engines/gather/gather.h"

namespace ditfuse {
namespace {

// Drops axes of size 1, and merges axes that are contiguous with each other.
GatherSide flatten(const Axes& axes, int64_t begin, int64_t end) {
  GatherSide side;
  for (int64_t i = end - 1; i >= begin; --i) {
    if (axes[i].size == 1) continue;
    Axis* const inner = side.rank > 0 ? &side.axes[side.rank - 1] : nullptr;
    if (inner && axes[i].stride == inner->size * inner->stride) {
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
  // Read down the rows if they are close together and the columns' contiguous runs are too short to
  // fill half of a 32-byte sector.
  const int size = info(source.dtype).size;
  const int64_t column_run = columns.axes[0].stride == size ? columns.axes[0].size * size : size;
  const bool rows_are_closer = column_run < 16 && rows.axes[0].stride < 16;
  return {source.data, target, size, rows_are_closer, rows, columns};
}

}  // namespace ditfuse
