// Runs the passes of a backward op. PassPlanner decides what they are; this supplies the tensors.
#pragma once

#include "binding/gradients.h"
#include "binding/modulation.h"
#include "engines/backward/planner.h"

namespace ditfuse {

class Passes {
 public:
  Passes(Call& call, Gradients& gradients, int64_t rows, int64_t width, const RowIndex& index = {})
      : call_(call),
        gradients_(gradients),
        rows_(rows),
        width_(width),
        index_(index),
        planner_(rows, width) {}

  // These do nothing for an operand whose gradient is not wanted.
  void add_vector(int slot, const View& operand);
  void add_modulation(int slot, const View& rows, const View& table, ModulationRules& rules);

  template <class Op>
  void run(const Op& op, bool writes_activations) {
    for (PlannedPass& planned : plan(writes_activations)) {
      RowSchedule& schedule = planned.pass.schedule;
      if (schedule.needs_sorting()) schedule.sorted = sort_rows(schedule);
      call_.run(Backward<Op>{planned, op});
    }
  }

 private:
  void add(int slot, const View& operand, const Layout& broadcast, int64_t choices);
  std::vector<PlannedPass> plan(bool writes_activations);
  // Does not synchronise the device. The result lasts as long as the Call.
  SortedRows sort_rows(const RowSchedule& schedule);

  Call& call_;
  Gradients& gradients_;
  int64_t rows_;
  int64_t width_;
  RowIndex index_;
  PassPlanner planner_;
};

}  // namespace ditfuse
