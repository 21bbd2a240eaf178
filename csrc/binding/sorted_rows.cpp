#include "binding/sorted_rows.h"

#include <torch/csrc/stable/c/shim.h>
#include <torch/csrc/stable/stableivalue_conversions.h>

namespace ditfuse {
namespace {

// The sorted keys and their int64 places. The sort is stable, which fixes the order of each sum.
std::pair<Tensor, Tensor> sort_last_axis(const Call& call, const Tensor& keys) {
  namespace boxing = torch::stable::detail;
  const std::optional<bool> stable = true;
  const int64_t axis = -1;
  const bool descending = false;
  StableIValue stack[] = {boxing::from(keys), boxing::from(stable), boxing::from(axis),
                          boxing::from(descending)};
  // PyTorch's error loses its text, and with these arguments only an allocation can fail.
  if (torch_call_dispatcher("aten::sort", "stable", stack, TORCH_ABI_VERSION) !=
      AOTI_TORCH_SUCCESS) {
    call.fail("out of memory for sorting the index");
  }
  return {boxing::to<Tensor>(stack[0]), boxing::to<Tensor>(stack[1])};
}

}  // namespace

SortedRows sort_rows(Call& call, const Walk& walk, const RowIndex& index) {
  const uint32_t rows = walk.segments * walk.length, groups = walk.segments * walk.choices;
  // With one axis, PyTorch's CPU sort would put 4 KB for each of its threads on our stack.
  const Result keys = call.result(DType::kInt32, {{1, 0}, {rows, 0}});
  call.run(SortKeys{walk, index, reinterpret_cast<int32_t*>(keys.layout.data)});
  const auto [sorted_keys, order] = sort_last_axis(call, keys.tensor);
  const Layout scratch = call.scratch(DType::kInt32, {{int64_t{groups} + 1, 0}});
  auto* const bounds = reinterpret_cast<uint32_t*>(scratch.data);
  call.run(
      GroupBounds{static_cast<const int32_t*>(sorted_keys.const_data_ptr()), rows, groups, bounds});
  call.keep(order);
  return {static_cast<const int64_t*>(order.const_data_ptr()), bounds};
}

}  // namespace ditfuse
