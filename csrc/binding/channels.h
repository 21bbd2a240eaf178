// The arguments of the ops on images and videos, [N, C, *space], and how kernels see them as rows.
#pragma once

#include "binding/call.h"

namespace ditfuse {

enum class ImageLayout {
  kPlanar,        // a row is one channel's plane: [N, C, positions]
  kChannelsLast,  // a row is one position's channels: [N, *space, C]
};

// Checks a float tensor of 3 to 5 axes.
const View& images(Call& call, const char* name, const Tensor& tensor);
// Checks a parameter of shape [C], [1, C] or [N, C].
const View& channel_parameter(Call& call, const char* name, const OptionalTensor& tensor,
                              const View& input);

int64_t positions(const Layout& images);

// The layout of a result that follows its input's. With one channel or one position the two are the
// same in memory, and this says planar, as PyTorch does. Keep it equal to `is_channels_last` in
// _core/images.py.
ImageLayout layout_like(const Layout& images);

// The strides of a new tensor.
Layout new_images(const Layout& like, ImageLayout layout);

// The tensor as rows, or nothing if their columns would not be contiguous.
std::optional<Layout> image_rows(const Layout& images, ImageLayout layout);

// The same, from a copy if need be. `spare` may be null, and is otherwise used as in make_dense.
Layout dense_image_rows(Call& call, const View& images, ImageLayout layout, Result* spare);

// Call::result, with the layout given as rows. If the caller's `out` has another layout, the kernel
// writes to a temporary.
Result image_result(Call& call, const OptionalTensor& given, const Layout& like, ImageLayout layout,
                    std::initializer_list<const View*> replaces = {});

// A channel parameter with a row for each sample, or for each channels-last row of the input.
Operand sample_rows(Call& call, const View& parameter, const View& input);
Operand position_rows(Call& call, const View& parameter, const View& input);

}  // namespace ditfuse
