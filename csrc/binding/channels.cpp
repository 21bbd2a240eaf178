#include "binding/channels.h"

#include <algorithm>

#include "engines/gather/gather.h"

namespace ditfuse {
namespace {

// Axes of size 1 are dropped, because their arbitrary strides would spoil the rows' alignment.
Axes space_of(const Layout& images) {
  Axes space;
  std::copy_if(images.axes.begin() + 2, images.axes.end(), std::back_inserter(space),
               [](const Axis& axis) { return axis.size != 1; });
  return space;
}

Layout channels_last(const Layout& images) {
  Axes axes = space_of(images);
  axes.insert(axes.begin(), images.axis(0));
  axes.push_back(
      {images.size(1), images.size(1) == 1 ? info(images.dtype).size : images.axis(1).stride});
  return Layout::of(images.data, images.dtype, std::move(axes));
}

Operand parameter_rows(Call& call, const View& parameter, const View& input, int64_t repeats) {
  if (!parameter.present()) return {};
  const Axis samples{input.size(0), parameter.rows() == 1 ? 0 : parameter.axis(0).stride};
  return call.operand(Layout{parameter.data,
                             parameter.dtype,
                             {samples, {repeats, 0}, parameter.axis(-1)},
                             parameter.alignment});
}

}  // namespace

const View& images(Call& call, const char* name, const Tensor& tensor) {
  const View& view = call.floats(name, tensor);
  if (view.rank() < 3 || view.rank() > 5) {
    call.fail(name, " must be [N, C, ...] of 3 to 5 axes, got ", shape_text(view.axes));
  }
  call.require_rows(name, view.size(0) * positions(view));
  return view;
}

const View& channel_parameter(Call& call, const char* name, const OptionalTensor& tensor,
                              const View& input) {
  const View& view = call.floats(name, tensor);
  const bool rows_fit = view.rank() == 1 ||
                        (view.rank() == 2 && (view.size(0) == 1 || view.size(0) == input.size(0)));
  if (view.present() && !(rows_fit && view.width() == input.size(1))) {
    call.fail(name, " must have shape [", input.size(1), "] or [", input.size(0), ", ",
              input.size(1), "], got ", shape_text(view.axes));
  }
  return view;
}

int64_t positions(const Layout& images) {
  int64_t count = 1;
  for (int64_t axis = 2; axis < images.rank(); ++axis) count *= images.size(axis);
  return count;
}

ImageLayout layout_like(const Layout& images) {
  const bool is_last = images.size(1) > 1 && positions(images) > 1 &&
                       images.axis(1).stride == info(images.dtype).size;
  return is_last ? ImageLayout::kChannelsLast : ImageLayout::kPlanar;
}

Layout new_images(const Layout& like, ImageLayout layout) {
  Axes axes = like.axes;
  if (layout == ImageLayout::kPlanar) return Layout::contiguous(nullptr, like.dtype, axes);
  std::rotate(axes.begin() + 1, axes.begin() + 2, axes.end());
  Layout result = Layout::contiguous(nullptr, like.dtype, std::move(axes));
  std::rotate(result.axes.begin() + 1, result.axes.end() - 1, result.axes.end());
  return result;
}

std::optional<Layout> image_rows(const Layout& images, ImageLayout layout) {
  const int size = info(images.dtype).size;
  if (layout == ImageLayout::kChannelsLast) {
    Layout rows = channels_last(images);
    if (rows.axis(-1).stride != size) return std::nullopt;
    return rows;
  }
  if (!Layout{images.data, images.dtype, space_of(images)}.is_contiguous()) return std::nullopt;
  return Layout::of(images.data, images.dtype,
                    {images.axis(0), images.axis(1), {positions(images), size}});
}

Layout dense_image_rows(Call& call, const View& images, ImageLayout layout, Result* spare) {
  if (auto rows = image_rows(images, layout)) return std::move(*rows);
  const bool can_use_spare = spare && spare->spare && spare->layout.dtype == images.dtype;
  if (can_use_spare) spare->spare = false;
  Layout copy = new_images(images, layout);
  copy.data = can_use_spare ? spare->layout.data : call.scratch(images.dtype, images.axes).data;
  if (layout == ImageLayout::kPlanar) {
    call.launch(Gather::of(images, static_cast<int>(images.rank()) - 2, copy.data));
  } else {
    call.launch(Gather::of(channels_last(images), 1, copy.data));
  }
  return *image_rows(copy, layout);
}

Result image_result(Call& call, const OptionalTensor& given, const Layout& like, ImageLayout layout,
                    std::initializer_list<const View*> replaces) {
  if (given) {
    const auto direct = call.check_result("out", *given, like, replaces);
    if (auto rows = direct ? image_rows(*direct, layout) : std::nullopt)
      return {*given, std::move(*rows), false};
  }
  Result result = call.result(new_images(like, layout));
  if (given) call.copy_after_run(*given, std::exchange(result.tensor, *given));
  if (!like.empty()) result.layout = *image_rows(result.layout, layout);
  return result;
}

Operand sample_rows(Call& call, const View& parameter, const View& input) {
  return parameter_rows(call, parameter, input, 1);
}

Operand position_rows(Call& call, const View& parameter, const View& input) {
  return parameter_rows(call, parameter, input, positions(input));
}

}  // namespace ditfuse
