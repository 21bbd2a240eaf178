#include "binding/view.h"

#include <algorithm>
#include <array>

namespace ditfuse {
namespace {

// PyTorch's code for each DType, in DType's order.
const std::array<int32_t, static_cast<size_t>(DType::kOther)>& dtype_codes() {
  static const std::array codes = {
      aoti_torch_dtype_float16(),      aoti_torch_dtype_bfloat16(), aoti_torch_dtype_float32(),
      aoti_torch_dtype_float64(),      aoti_torch_dtype_int8(),     aoti_torch_dtype_uint8(),
      aoti_torch_dtype_int16(),        aoti_torch_dtype_uint16(),   aoti_torch_dtype_int32(),
      aoti_torch_dtype_uint32(),       aoti_torch_dtype_int64(),    aoti_torch_dtype_uint64(),
      aoti_torch_dtype_float8_e4m3fn()};
  return codes;
}

}  // namespace

Device Device::of(const Tensor& tensor) {
  Device device{};
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &device.type));
  device.index = device.is_cuda() ? tensor.get_device_index() : -1;
  return device;
}

bool Device::is_cuda() const { return type == aoti_torch_device_type_cuda(); }

std::string Device::name() const {
  if (is_cuda()) return "cuda:" + std::to_string(index);
  return type == aoti_torch_device_type_cpu() ? "cpu" : "another kind of device";
}

static DType dtype_from_code(int32_t code) {
  const auto& codes = dtype_codes();
  return static_cast<DType>(std::find(codes.begin(), codes.end(), code) - codes.begin());
}

Layout layout_of(const Tensor& tensor) {
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  const DType dtype = dtype_from_code(code);
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  Axes axes(sizes.size());
  for (size_t i = 0; i < axes.size(); ++i) axes[i] = {sizes[i], strides[i] * info(dtype).size};
  // const_data_ptr, because asking for the mutable pointer would copy a copy-on-write tensor. Only
  // Call::result does that.
  auto* const data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
  return Layout::of(data, dtype, std::move(axes));
}

bool storage_holds(const Tensor& tensor, const Layout& layout) {
  if (layout.empty()) return true;
  int64_t bytes = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  return layout.data != nullptr &&
         tensor.storage_offset() * info(layout.dtype).size + layout.extent() <= bytes;
}

OptionalTensor allocate(const Device& device, const Layout& layout) {
  const int64_t rank = layout.rank();
  std::vector<int64_t> numbers(2 * rank + 1);
  int64_t* const sizes = numbers.data();
  int64_t* const strides = sizes + rank;
  for (int64_t i = 0; i < rank; ++i) {
    sizes[i] = layout.axes[i].size;
    strides[i] = layout.axes[i].stride / info(layout.dtype).size;
  }
  AtenTensorHandle handle = nullptr;
  const int32_t code = dtype_codes()[static_cast<size_t>(layout.dtype)];
  if (aoti_torch_empty_strided(rank, sizes, strides, code, device.type, device.index, &handle) !=
      AOTI_TORCH_SUCCESS) {
    return std::nullopt;
  }
  return Tensor(handle);
}

std::string shape_text(const Axes& axes) {
  std::string text;
  for (const Axis& axis : axes) text += (text.empty() ? "" : ", ") + std::to_string(axis.size);
  return "[" + text + "]";
}

}  // namespace ditfuse
