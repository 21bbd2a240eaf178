// Copies any strided view into a contiguous matrix, a square tile at a time. It collects image
// patches, and puts transposed activations into the order that the other kernels read quickly.
#pragma once

#include <string>

#include "common/layout.h"
#include "common/stream.h"

namespace ditfuse {

// The axes that are flattened into one side of the matrix, innermost first.
struct GatherSide {
  static constexpr int kMaxAxes = 31;  // all that kMaxRows rows can have, none being of size 1

  int64_t count = 1;
  int rank = 0;
  Axis axes[kMaxAxes] = {};

  DITFUSE_SHARED int64_t offset(int64_t index) const {
    int64_t offset = 0;
    int axis = 0;
    for (; axis + 1 < rank; ++axis) {
      const int64_t outer = index / axes[axis].size;
      offset += (index - outer * axes[axis].size) * axes[axis].step;
      index = outer;
    }
    return offset + index * axes[axis].step;
  }
};

struct Gather {
  static constexpr int kTile = 64;

  const char* source;
  char* target;
  int element_size;
  bool rows_are_closer;  // than columns, in the source
  GatherSide rows;
  GatherSide columns;

  // The last `column_axes` axes of `source` become the columns.
  static Gather of(const Layout& source, int column_axes, char* target);
  static std::string name() { return "gather"; }
};

// Calls f with an unsigned integer of `size` bytes.
template <class F>
void with_element_type(int size, F&& f) {
  if (size == 1) return f(uint8_t{});
  if (size == 2) return f(uint16_t{});
  if (size == 4) return f(uint32_t{});
  return f(uint64_t{});
}

void run_cpu(const Gather& gather);
void run_cuda(const Gather& gather, const Stream& stream);

}  // namespace ditfuse
