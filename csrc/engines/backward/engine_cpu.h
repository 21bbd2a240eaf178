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

// The split fixes the order of each sum, so it must not depend on how many threads there are. A
// group clears, writes and adds up a row of partial sums, which is worth it only for many rows.
inline int64_t count_summing_groups(int64_t rows) {
  constexpr int64_t kMinGroups = 16, kMaxGroups = 128, kRowsPerGroup = 32;
  return std::clamp(rows / kRowsPerGroup, kMinGroups, kMaxGroups);
}

template <int kColumns, class Program>
void run_pass(const Program& program, const PlannedPass& planned) {
  Pass pass = planned.pass;
  const int64_t rows = int64_t{pass.schedule.segments} * pass.schedule.length;
  // With nothing to sum, each row is an item of its own, so that a thread reads memory in order.
  pass.split_for(pass.sum_count > 0 ? count_summing_groups(rows) : rows);
  const int64_t groups = count_groups<ScratchAccumulators>(pass);
  parallel_for(groups, ceil_div(rows, groups) * pass.width, [&](int64_t number) {
    CpuBackwardGroup<kColumns> group;
    process_items<ScratchAccumulators>(program, pass, group, static_cast<uint32_t>(number),
                                       static_cast<uint32_t>(groups));
  });
  run_cpu(planned.reduce, pass.schedule.items());
}

// kColumns is the tile's size, kShortTile or kLongTile.
template <int kColumns, class Program>
void run_backward(const Program& program, const PlannedPass& planned) {
  cpu_variant<Program>.count_launch();
  run_pass<kColumns>(program, planned);
}

// A program whose rows are done by kernel(program, sink, row, choice, next) instead. `next` is the
// row that the thread will probably do after this one.
template <class Program, class Kernel>
struct ProgramWithKernel : Program {
  Kernel kernel;
  uint32_t last_row;

  template <class Group, class Sink, class WithNext>
  void backward_row(Group&, const Sink& sink, uint32_t row, int choice,
                    const WithNext& with_next) const {
    uint32_t next = std::min(row + 1, last_row);
    with_next([&](uint32_t own) { next = own; });
    kernel(*this, sink, row, choice, next);
  }
};

template <class Program, class Kernel>
void run_backward_rows(const Program& program, const PlannedPass& planned, Kernel kernel) {
  const RowSchedule& schedule = planned.pass.schedule;
  const uint32_t last_row = schedule.segments * schedule.length - 1;
  run_pass<kShortTile>(ProgramWithKernel<Program, Kernel>{program, kernel, last_row}, planned);
}

}  // namespace ditfuse
