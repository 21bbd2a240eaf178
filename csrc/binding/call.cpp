#include "binding/call.h"

#include <algorithm>
#include <cmath>

#include "engines/gather/gather.h"

namespace ditfuse {
namespace {

const View kAbsent;

bool has_dense_rows(const View& view) {
  return view.width() == 1 || view.axis(-1).stride == info(view.dtype).size;
}

}  // namespace

Call::Call(const char* op, const char* anchor_name, const Tensor& anchor)
    : op_(op), anchor_name_(anchor_name), device_(Device::of(anchor)) {
  if (device_.is_cuda()) {
    guard_.emplace(device_.index);
    stream_ = current_stream(device_.index);
  }
}

Layout Call::checked_layout(const char* name, const Tensor& tensor) const {
  const Device device = Device::of(tensor);
  if (device.type != device_.type || device.index != device_.index) {
    fail(name, " must be on ", anchor_name_, "'s device, ", device_.name(), ", got ",
         device.name());
  }
  Layout layout = layout_of(tensor);
  if (layout.dtype != DType::kOther && !storage_holds(tensor, layout)) {
    fail(name, " must have storage for its shape ", shape_text(layout.axes), ", got less");
  }
  return layout;
}

const View& Call::input(const char* name, const Tensor& tensor) {
  return inputs_.emplace_back(View{checked_layout(name, tensor), name});
}

const View& Call::floats(const char* name, const Tensor& tensor) {
  const View& view = input(name, tensor);
  if (!is_kernel_float(view.dtype)) {
    fail(name, " must be float16, bfloat16 or float32, got ", info(view.dtype).name);
  }
  return view;
}

const View& Call::floats(const char* name, const OptionalTensor& tensor) {
  return tensor ? floats(name, *tensor) : kAbsent;
}

const View& Call::integers(const char* name, const OptionalTensor& tensor) {
  if (!tensor) return kAbsent;
  const View& view = input(name, *tensor);
  if (!is_integer(view.dtype)) fail(name, " must hold integers, got ", info(view.dtype).name);
  return view;
}

const View& Call::gradient(const char* name, const OptionalTensor& tensor, const View& like) {
  const View& view = floats(name, tensor);
  require_same_shape(view, like);
  return view;
}

void Call::require_same_shape(const View& view, const View& like) const {
  if (view.present() && !view.same_shape(like)) {
    fail(view.name, " must have ", like.name, "'s shape ", shape_text(like.axes), ", got ",
         shape_text(view.axes));
  }
}

void Call::require_vector(const View& view, int64_t size) const {
  if (view.present() && (view.rank() != 1 || view.width() != size)) {
    fail(view.name, " must have shape [", size, "], got ", shape_text(view.axes));
  }
}

void Call::require_rows(const char* name, int64_t rows) const {
  if (rows > kMaxRows) fail(name, " is limited to 2^31 - 1 rows, got ", rows);
}

void Call::require_row_shape(const View& x, int64_t more_columns) const {
  if (x.rank() == 0) fail(x.name, " must have at least one axis, got []");
  const int64_t width = x.width() + more_columns;
  if (x.rows() == 0 || width == 0) return;
  require_rows(x.name, x.rows());
  if (width > kMaxRows) fail(x.name, " is limited to a width of 2^31 - 1, got ", width);
}

void Call::require_eps(double eps) const {
  if (!(eps >= 0) || std::isinf(eps)) fail("eps must be finite and not negative, got ", eps);
}

Result Call::result(DType dtype, Axes shape) {
  return result(Layout::contiguous(nullptr, dtype, std::move(shape)));
}

Result Call::result(Layout layout) {
  OptionalTensor tensor = allocate(device_, layout);
  // The Python functions turn this message into torch.OutOfMemoryError.
  if (!tensor) fail("out of memory for ", info(layout.dtype).name, shape_text(layout.axes));
  layout.data = static_cast<char*>(tensor->mutable_data_ptr());
  return {std::move(*tensor), std::move(layout), true};
}

Result Call::result(const char* name, const OptionalTensor& given, const Layout& like,
                    std::initializer_list<const View*> replaces) {
  if (!given) return result(like.dtype, like.axes);
  auto direct = check_result(name, *given, like, replaces);
  if (direct && (direct->rows() > kMaxRows || direct->empty() || as_operand(*direct))) {
    return {*given, std::move(*direct), false};
  }
  Layout staged = scratch_like(given_results_.back());
  copy_after_run(*given, scratch_.back());
  return {*given, std::move(staged), false};
}

std::optional<Layout> Call::check_result(const char* name, const Tensor& given, const Layout& like,
                                         std::initializer_list<const View*> replaces) {
  given.mutable_data_ptr();  // gives a copy-on-write tensor storage of its own
  Layout layout = checked_layout(name, given);
  if (layout.dtype != like.dtype) {
    fail(name, " must be ", info(like.dtype).name, ", got ", info(layout.dtype).name);
  }
  if (!layout.same_shape(like)) {
    fail(name, " must have shape ", shape_text(like.axes), ", got ", shape_text(layout.axes));
  }
  if (may_overlap_itself(layout)) {
    fail(name, " must have one place in memory for each element, got strides that overlap");
  }
  for (const View& other : given_results_) {
    if (may_overlap(layout, other))
      fail(name, " must not overlap ", other.name, ", got an overlap");
  }
  given_results_.push_back({layout, name});

  const bool clashes = std::any_of(inputs_.begin(), inputs_.end(), [&](const View& input) {
    const bool replaceable = std::count(replaces.begin(), replaces.end(), &input) > 0;
    return !(replaceable && same_elements(layout, input)) && may_overlap(layout, input);
  });
  if (clashes) return std::nullopt;
  return layout;
}

Layout Call::scratch(DType dtype, Axes shape) {
  Result scratch = result(dtype, std::move(shape));
  keep(std::move(scratch.tensor));
  return std::move(scratch.layout);
}

// The copy keeps the original's alignment, even if its own is better. Alignment selects the kernel,
// and so the order of a reduction. Whether a copy is needed can depend on the number of rows, and a
// row's bits must not.
Layout Call::scratch_like(const Layout& layout) {
  Layout copy = scratch(layout.dtype, layout.axes);
  const bool dense = layout.axes.empty() || layout.axis(-1).stride == info(layout.dtype).size;
  copy.alignment = dense ? std::min(copy.alignment, layout.alignment) : 1;
  return copy;
}

Layout Call::gather(const Layout& source, Layout target) const {
  launch(Gather::of(source, 1, target.data));
  return target;
}

Layout Call::make_dense(const View& view, Result& scratch) {
  if (has_dense_rows(view) || !scratch.spare || scratch.layout.dtype != view.dtype) {
    return make_dense(view);
  }
  scratch.spare = false;
  return gather(view, scratch.layout);
}

Layout Call::make_dense(const View& view) {
  if (has_dense_rows(view)) return view;
  return gather(view, scratch(view.dtype, view.axes));
}

Layout Call::copy(const Layout& layout) {
  Layout source = layout;
  const bool repeats = layout.axis(-1).stride == 0;
  if (repeats) source.axes.back().size = 1;
  Layout copy = gather(source, scratch_like(source));
  if (repeats) copy.axes.back() = layout.axes.back();
  return copy;
}

Operand Call::operand(const Layout& layout) {
  if (const auto in_place = as_operand(layout)) return *in_place;
  return *as_operand(copy(layout));
}

void Call::copy_out() const {
  for (const auto& [target, source] : copies_out_) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(target.get(), source.get(), 0));
  }
}

}  // namespace ditfuse
