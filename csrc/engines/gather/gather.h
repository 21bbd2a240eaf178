// Copies any strided view into a contiguous matrix, one square tile at a time. It collects image
// patches, and makes contiguous copies of inputs that the other kernels would read slowly.
#pragma once

#include <string>

#include "common/layout.h"
#include "common/stream.h"

namespace ditfuse {

// The axes that are flattened into one side of the matrix, innermost first.
struct GatherSide {
  static constexpr int kMaxAxes = 31;  // each has a size of 2 or more, and rows are below 2^31

  int64_t count = 1;
  int rank = 0;
  Axis axes[kMaxAxes] = {};

  DITFUSE_HOST_DEVICE int64_t offset(int64_t index) const {
    int64_t offset = 0;
    int axis = 0;
    for (; axis + 1 < rank; ++axis) {
      const int64_t outer = index / axes[axis].size;
      offset += (index - outer * axes[axis].size) * axes[axis].stride;
      index = outer;
    }
    return offset + index * axes[axis].stride;
  }
};

struct Gather {
  static constexpr int kTile = 64;

  const char* source;
  char* target;
  int element_size;
  bool rows_are_closer;  // in the source, than columns are; if so, reads go down the rows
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
