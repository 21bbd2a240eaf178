// The test that decides between the vectorised ("packed") kernels and the scalar ones.
#pragma once

#include <initializer_list>

#include "common/operand.h"

namespace ditfuse {

inline constexpr int kVectorBytes = 16;

// Whether a kernel that moves `count` columns at a time can take these operands. Absent operands
// are ignored. Activations (inputs and results) must share the first one's dtype. A parameter may
// have that dtype or float32, or be one value a row. With a count of 1, any mix of dtypes passes
// and only contiguous columns are required. Throws for a dtype that tiles cannot convert.
inline bool packable(int count, int64_t width, std::initializer_list<const Operand*> activations,
                     std::initializer_list<const Operand*> parameters = {}) {
  const DType dtype = (*activations.begin())->dtype;
  const auto fits = [&](const Operand& operand, DType other) {
    if (!operand.present()) return true;
    require_kernel_float(operand.dtype);
    return (count == 1 || operand.dtype == dtype || operand.dtype == other) &&
           operand.is_vectorizable(count);
  };
  bool all = width % count == 0;
  for (const Operand* activation : activations) all &= fits(*activation, dtype);
  for (const Operand* parameter : parameters) {
    all &= fits(*parameter, DType::kFloat32) || parameter->column_stride == 0;
  }
  return all;
}

}  // namespace ditfuse
