// Adds a pass's partial sums up into gradients, in a fixed order.
#pragma once

#include "backward/pass.h"
#include "common/stream.h"

namespace ditfuse {

// Each row of the gradient is the sum of an equal run of the partial rows.
struct Total {
  EvenRows partials, gradient;
  int64_t rows, columns;  // of the gradient
};

struct Totals {
  static constexpr int kMost = 8;  // a weight, a bias, and three modulations with their tables

  Total totals[kMost];
  int count = 0;

  static std::string name() { return "totals"; }
};

void add_up_cpu(const Totals& totals, int64_t items);
void add_up_cuda(const Totals& totals, int64_t items, const Stream& stream);

// What a binding hands to the launcher of a backward op.
template <class Parameters>
struct Backward {
  Parameters parameters;
  Pass pass;
  Totals totals;
};

}  // namespace ditfuse
