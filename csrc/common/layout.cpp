#include "common/layout.h"

#include <algorithm>

namespace ditfuse {
namespace {

int64_t address(const Layout& layout) { return reinterpret_cast<intptr_t>(layout.data); }

// The bytes that a layout covers once addresses are taken modulo `period`.
int64_t extent_modulo(const Layout& layout, int64_t period) {
  int64_t extent = info(layout.dtype).size;
  for (const Axis& axis : layout.axes) extent += (axis.size - 1) * (axis.stride % period);
  return extent;
}

// True for slices of one buffer that alternate without touching, such as q and k of a fused
// projection.
bool interleave_apart(const Layout& a, const Layout& b) {
  return std::any_of(a.axes.begin(), a.axes.end(), [&](const Axis& axis) {
    const int64_t period = axis.stride;
    if (period == 0) return false;
    const int64_t gap = ((address(b) - address(a)) % period + period) % period;
    return extent_modulo(a, period) <= gap && gap + extent_modulo(b, period) <= period;
  });
}

}  // namespace

Layout Layout::of(char* data, DType dtype, Axes axes) {
  auto bits = reinterpret_cast<uintptr_t>(data) | 16;
  for (size_t i = 0; i + 1 < axes.size(); ++i) bits |= static_cast<uintptr_t>(axes[i].stride);
  return {data, dtype, std::move(axes), static_cast<int>(bits & (~bits + 1))};
}

Layout Layout::contiguous(char* data, DType dtype, Axes axes) {
  int64_t stride = info(dtype).size;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    axis->stride = stride;
    stride *= std::max<int64_t>(axis->size, 1);
  }
  return of(data, dtype, std::move(axes));
}

int64_t Layout::rows() const {
  int64_t rows = 1;
  for (size_t i = 0; i + 1 < axes.size(); ++i) rows *= axes[i].size;
  return rows;
}

bool Layout::is_contiguous() const {
  int64_t stride = info(dtype).size;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    if (axis->size != 1 && axis->stride != stride) return false;
    stride *= axis->size;
  }
  return true;
}

bool Layout::same_shape(const Layout& other) const {
  return std::equal(axes.begin(), axes.end(), other.axes.begin(), other.axes.end(),
                    [](const Axis& a, const Axis& b) { return a.size == b.size; });
}

int64_t Layout::extent() const {
  if (empty()) return 0;
  int64_t extent = info(dtype).size;
  for (const Axis& axis : axes) extent += (axis.size - 1) * axis.stride;
  return extent;
}

Layout Layout::without_axis(int64_t index) const {
  Layout result = *this;
  result.axes.erase(result.axes.begin() + (index < 0 ? index + rank() : index));
  return result;
}

Layout Layout::with_unit_axis(int64_t index) const {
  Layout result = *this;
  result.axes.insert(result.axes.begin() + index, {1, 0});
  return result;
}

Layout Layout::as_one_row() const { return contiguous(data, dtype, {{rows() * width(), 0}}); }

std::optional<Layout> broadcast_to(const Layout& layout, const Axes& shape) {
  if (layout.axes.size() > shape.size()) return std::nullopt;
  Layout result{layout.data, layout.dtype, shape, layout.alignment};
  const size_t missing = shape.size() - layout.axes.size();
  for (size_t i = 0; i < shape.size(); ++i) {
    const Axis own = i < missing ? Axis{1, 0} : layout.axes[i - missing];
    if (own.size != 1 && own.size != shape[i].size) return std::nullopt;
    result.axes[i].stride = own.size == 1 ? 0 : own.stride;
  }
  return result;
}

std::optional<Operand> as_operand(const Layout& layout) {
  Operand operand;
  operand.data = layout.data;
  operand.dtype = layout.dtype;
  operand.alignment = static_cast<uint8_t>(layout.alignment);
  operand.column_stride = layout.axes.empty() ? 0 : layout.axes.back().stride;
  int64_t period = 1;
  int64_t contiguous_stride = 0;
  for (int64_t i = layout.rank() - 2; i >= 0; --i) {
    const Axis& axis = layout.axes[i];
    if (axis.size == 1) continue;
    if (period == 1) {
      operand.row_stride = axis.stride;
    } else if (axis.stride != contiguous_stride) {
      if (operand.outer_count == Operand::kMaxOuterStrides) return std::nullopt;
      operand.outer_strides[operand.outer_count++] = {Divisor::of(period),
                                                      axis.stride - contiguous_stride};
    }
    period *= axis.size;
    contiguous_stride = axis.size * axis.stride;
  }
  return operand;
}

bool may_overlap(const Layout& a, const Layout& b) {
  if (a.empty() || b.empty()) return false;
  if (address(a) + a.extent() <= address(b) || address(b) + b.extent() <= address(a)) return false;
  return !interleave_apart(a, b) && !interleave_apart(b, a);
}

bool may_overlap_itself(const Layout& layout) {
  if (layout.empty() || layout.is_contiguous()) return false;
  Axes axes = layout.axes;
  std::sort(axes.begin(), axes.end(),
            [](const Axis& a, const Axis& b) { return a.stride < b.stride; });
  int64_t extent = info(layout.dtype).size;
  for (const Axis& axis : axes) {
    if (axis.size > 1 && axis.stride < extent) return true;
    extent += (axis.size - 1) * axis.stride;
  }
  return false;
}

bool same_elements(const Layout& a, const Layout& b) {
  return a.data == b.data && a.dtype == b.dtype &&
         std::equal(a.axes.begin(), a.axes.end(), b.axes.begin(), b.axes.end(),
                    [](const Axis& x, const Axis& y) {
                      return x.size == y.size && (x.size == 1 || x.stride == y.stride);
                    });
}

}  // namespace ditfuse
