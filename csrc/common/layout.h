// A tensor's shape and strides as plain data, with the broadcasting and overlap rules.
#pragma once

#include <optional>
#include <vector>

#include "common/operand.h"

namespace ditfuse {

struct Axis {
  int64_t size;
  int64_t stride;  // bytes

  bool operator==(const Axis& other) const { return size == other.size && stride == other.stride; }
};

using Axes = std::vector<Axis>;

struct Layout {
  char* data = nullptr;
  DType dtype = DType::kOther;
  Axes axes;
  // The alignment of every row's start in bytes, at most 16. It includes the strides of axes of
  // size 1, although they address nothing, so that a single row gets the same kernel, and so the
  // same bits, as it would in a batch.
  int alignment = 16;

  static Layout of(char* data, DType dtype, Axes axes);
  static Layout contiguous(char* data, DType dtype, Axes axes);

  int64_t rank() const { return static_cast<int64_t>(axes.size()); }
  const Axis& axis(int64_t index) const { return axes[index < 0 ? index + rank() : index]; }
  int64_t size(int64_t index) const { return axis(index).size; }
  int64_t width() const { return axes.empty() ? 1 : axes.back().size; }
  int64_t rows() const;
  bool empty() const { return rows() == 0 || width() == 0; }
  bool is_contiguous() const;
  bool same_shape(const Layout& other) const;
  int64_t extent() const;  // bytes from the first element to the end of the last

  Layout without_axis(int64_t index) const;
  Layout with_unit_axis(int64_t index) const;                  // as torch.unsqueeze
  Layout as_column() const { return with_unit_axis(rank()); }  // each element becomes a row
  Layout as_one_row() const;                                   // for contiguous layouts
};

// PyTorch's broadcasting of `layout` to exactly the sizes of `shape`, if there is one.
std::optional<Layout> broadcast_to(const Layout& layout, const Axes& shape);

// The last axis becomes the columns. Empty when the other axes need more outer strides than an
// Operand holds.
std::optional<Operand> as_operand(const Layout& layout);

// These two are conservative: they return false only when there is certainly no overlap.
bool may_overlap(const Layout& a, const Layout& b);
bool may_overlap_itself(const Layout& layout);

bool same_elements(const Layout& a, const Layout& b);

}  // namespace ditfuse
