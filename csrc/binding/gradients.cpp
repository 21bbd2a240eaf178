#include "binding/gradients.h"

#include <algorithm>

namespace ditfuse {

Gradients::Gradients(Call& call, int64_t wanted, const View& anchor,
                     std::initializer_list<const View*> operands,
                     const std::optional<Layout>& anchor_layout)
    : call_(call) {
  const int64_t all = (int64_t{1} << operands.size()) - 1;
  if (wanted < 0 || wanted > all) {
    call.fail("wanted must have one bit for each result, from 0 to ", all, ", got ", wanted);
  }
  for (const View* operand : operands) {
    const bool needed = operand->present() && (wanted >> operands_.size() & 1);
    operands_.push_back(needed ? operand : nullptr);
    if (!needed) {
      results_.push_back(call.result(anchor.dtype, {{0, 0}}));
    } else if (operand == &anchor && anchor_layout) {
      results_.push_back(call.result(*anchor_layout));
    } else {
      results_.push_back(call.result(operand->dtype, operand->axes));
    }
  }
}

int Gradients::find(const View& operand) const {
  const auto found = std::find(operands_.begin(), operands_.end(), &operand);
  return found == operands_.end() ? -1 : static_cast<int>(found - operands_.begin());
}

Operand Gradients::output(const View& operand) {
  return wants(operand) ? call_.operand(of(operand).layout) : Operand{};
}

Layout Gradients::make_dense(const View& view, const View& operand) {
  return wants(operand) ? call_.make_dense(view, of(operand)) : call_.make_dense(view);
}

void Gradients::zero(std::initializer_list<const View*> operands) {
  for (const View* operand : operands) {
    if (wants(*operand)) TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(of(*operand).tensor.get()));
  }
}

void Gradients::zero_all() {
  for (const View* operand : operands_) {
    if (operand) zero({operand});
  }
}

}  // namespace ditfuse
