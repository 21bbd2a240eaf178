// The second step of a pass, which adds its partial sums up into gradients in a fixed order.
#pragma once

#include "common/stream.h"
#include "engines/backward/pass.h"

namespace ditfuse {

struct ReducePartials {
  // Each row of the gradient is the sum of the same number of consecutive partial rows.
  struct Output {
    PitchedRows partials, gradient;
    int64_t rows, columns;  // of the gradient
  };

  // Several gradients can come from one slot's partial sums. Beyond this many in all, the planner
  // starts another pass.
  static constexpr int kMaxOutputs = 8;

  Output outputs[kMaxOutputs];
  int count = 0;

  static std::string name() { return "reduce_partials"; }
};

void run_cpu(const ReducePartials& reduce, int64_t partial_rows);
void run_cuda(const ReducePartials& reduce, int64_t partial_rows, const Stream& stream);

struct PlannedPass {
  Pass pass;
  ReducePartials reduce;
};

// What the launcher of a backward op receives, once for each pass.
template <class Op>
struct Backward : PlannedPass {
  Op op;
};

}  // namespace ditfuse
