// The result tensors of a backward op.
#pragma once

#include <tuple>

#include "binding/call.h"

namespace ditfuse {

// Allocates a gradient for operands[i] if bit i of `wanted` is set. A schema's results cannot be
// None, so the others are empty tensors of the anchor's dtype. The gradients are contiguous, unless
// `anchor_layout` gives other strides for the anchor's.
class Gradients {
 public:
  Gradients(Call& call, int64_t wanted, const View& anchor,
            std::initializer_list<const View*> operands,
            const std::optional<Layout>& anchor_layout = {});

  bool wants(const View& operand) const { return find(operand) >= 0; }
  // The operand must be wanted.
  Result& of(const View& operand) { return results_[find(operand)]; }
  // Where a kernel writes an activation's gradient; absent when that is not wanted.
  Operand output(const View& operand);
  // Call::make_dense for an incoming gradient. A copy may use the memory of `operand`'s gradient.
  Layout make_dense(const View& view, const View& operand);
  // Zero-fills gradients that no kernel is going to write.
  void zero(std::initializer_list<const View*> operands);
  void zero_all();

  template <size_t kCount>
  auto take() {
    return take(std::make_index_sequence<kCount>{});
  }

 private:
  int find(const View& operand) const;

  template <size_t... kIndex>
  auto take(std::index_sequence<kIndex...>) {
    return std::make_tuple(std::move(results_[kIndex].tensor)...);
  }

  Call& call_;
  std::vector<const View*> operands_;  // null where not wanted
  std::vector<Result> results_;
};

}  // namespace ditfuse
