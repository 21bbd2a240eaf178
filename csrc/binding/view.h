// Converts between PyTorch's tensors and Layouts. A View is the layout of a named argument.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>

#include "common/layout.h"

namespace ditfuse {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

struct Device {
  int32_t type;
  int32_t index;

  static Device of(const Tensor& tensor);
  bool is_cuda() const;
  std::string name() const;
};

struct View : Layout {
  const char* name = nullptr;  // of the argument; null when it is None

  bool present() const { return name != nullptr; }
};

Layout layout_of(const Tensor& tensor);

// False when the storage is smaller than the strides say, as after `storage.resize_(0)`.
bool storage_holds(const Tensor& tensor, const Layout& layout);

// Empty when the allocation fails.
OptionalTensor allocate(const Device& device, const Layout& layout);

std::string shape_text(const Axes& axes);

}  // namespace ditfuse
