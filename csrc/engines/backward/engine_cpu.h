// The backward engine on the CPU, where a row group is a single thread.
#pragma once

#include "engines/backward/engine.h"
#include "engines/backward/reduce_partials.h"
#include "engines/row/engine_cpu.h"

namespace ditfuse {

template <int kColumns>
struct CpuBackwardGroup : CpuRowGroup<kColumns> {
  Pair<float> sum(Pair<float> totals) const { return totals; }
  bool is_leader() const { return true; }
  void synchronize() const {}
};

// kColumns is the tile's size, kShortTile or kLongTile.
template <int kColumns, class Program>
void run_backward(const Program& program, const PlannedPass& planned) {
  // A constant, because the split fixes the order of each sum, and a gradient's bits must not
  // depend on how many threads there are.
  constexpr int64_t kGroups = 128;
  cpu_variant<Program>.count_launch();
  Pass pass = planned.pass;
  const int64_t rows = int64_t{pass.schedule.segments} * pass.schedule.length;
  // With nothing to sum, each row is an item of its own, so that a thread reads memory in order.
  pass.split_for(pass.sum_count > 0 ? kGroups : rows);
  const int64_t groups = count_groups<ScratchAccumulators>(pass);
  parallel_for(groups, ceil_div(rows, groups) * pass.width, [&](int64_t number) {
    CpuBackwardGroup<kColumns> group;
    process_items<ScratchAccumulators>(program, pass, group, static_cast<uint32_t>(number),
                                       static_cast<uint32_t>(groups));
  });
  run_cpu(planned.reduce, pass.schedule.items());
}

}  // namespace ditfuse
