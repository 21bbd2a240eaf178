#include "binding/passes.h"

#include <torch/csrc/stable/c/shim.h>
#include <torch/csrc/stable/stableivalue_conversions.h>

#include "engines/backward/sort.h"

namespace ditfuse {
namespace {

// Returns the sorted keys, and their original positions as int64. The sort must be stable, because
// it fixes the order of each sum.
std::pair<Tensor, Tensor> sort_last_axis(const Call& call, const Tensor& keys) {
  namespace boxing = torch::stable::detail;
  const std::optional<bool> stable = true;
  const int64_t axis = -1;
  const bool descending = false;
  StableIValue stack[] = {boxing::from(keys), boxing::from(stable), boxing::from(axis),
                          boxing::from(descending)};
  // The stable ABI drops the text of PyTorch's errors. With these arguments, only an allocation can
  // fail.
  if (torch_call_dispatcher("aten::sort", "stable", stack, TORCH_ABI_VERSION) !=
      AOTI_TORCH_SUCCESS) {
    call.fail("out of memory for sorting the index");
  }
  return {boxing::to<Tensor>(stack[0]), boxing::to<Tensor>(stack[1])};
}

}  // namespace

void Passes::add_vector(int slot, const View& operand) {
  if (!gradients_.wants(operand)) return;
  add(slot, operand, *broadcast_to(gradients_.of(operand).layout, {{rows_, 0}, {width_, 0}}), 0);
}

void Passes::add_modulation(int slot, const View& rows, const View& table, ModulationRules& rules) {
  // The planner reads a stride of 0 as "sum over this axis". It gets the gradient's layout and not
  // the operand's, because an expanded operand has such strides on axes that its gradient keeps.
  const auto gradient = [&](const View& operand) {
    return gradients_.wants(operand) ? View{gradients_.of(operand).layout, operand.name} : View{};
  };
  const ModulationLayouts broadcast = rules.check(gradient(rows), gradient(table));
  if (broadcast.rows && !rows.empty()) {
    add(slot, rows, *broadcast.rows, rules.is_indexed() ? broadcast.choices.size : 0);
  }
  if (broadcast.table) add(slot, table, *broadcast.table, 0);
}

void Passes::add(int slot, const View& operand, const Layout& broadcast, int64_t choices) {
  const Layout& gradient = gradients_.of(operand).layout;
  call_.require_rows(operand.name, planner_.add(operand.name, slot, gradient, broadcast, choices));
}

std::vector<PlannedPass> Passes::plan(bool writes_activations) {
  try {
    return planner_.plan(writes_activations, [&](Axes shape) {
      return call_.scratch(DType::kFloat32, std::move(shape));
    });
  } catch (const UnsupportedShape& error) {
    call_.fail(error.what());
  }
}

SortedRows Passes::sort_rows(const RowSchedule& schedule) {
  const uint32_t rows = schedule.segments * schedule.length,
                 key_count = schedule.segments * schedule.choices;
  // The keys are [1, rows], because for a 1-D tensor PyTorch's CPU sort puts 4 KB on the stack for
  // each of its threads, which can overflow a small stack.
  const Result keys = call_.result(DType::kInt32, {{1, 0}, {rows, 0}});
  call_.run(SortKeys{schedule, index_, reinterpret_cast<int32_t*>(keys.layout.data)});
  const auto [sorted_keys, order] = sort_last_axis(call_, keys.tensor);
  const Layout scratch = call_.scratch(DType::kInt32, {{int64_t{key_count} + 1, 0}});
  auto* const bounds = reinterpret_cast<uint32_t*>(scratch.data);
  call_.run(GroupBounds{static_cast<const int32_t*>(sorted_keys.const_data_ptr()), rows, key_count,
                        bounds});
  call_.keep(order);
  return {static_cast<const int64_t*>(order.const_data_ptr()), bounds};
}

}  // namespace ditfuse
