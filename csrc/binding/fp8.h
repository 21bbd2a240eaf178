// The results of an op's FP8 form.
#pragma once

#include <tuple>

#include "binding/call.h"
#include "ops/store_row.h"

namespace ditfuse {

class Fp8Result {
 public:
  // Checks and allocates, in place of a plain result of x's dtype. A row has `prefix_width` more
  // columns than x has.
  Fp8Result(Call& call, const View& x, double min_scale, int64_t prefix_width = 0);

  // Whether there is nothing left for a kernel to write.
  bool empty() const { return data_.layout.empty(); }
  const Fp8Rows& rows() const { return rows_; }
  std::tuple<Tensor, Tensor> take() { return {std::move(data_.tensor), std::move(scales_.tensor)}; }

 private:
  Result data_, scales_;
  Fp8Rows rows_;
};

}  // namespace ditfuse
