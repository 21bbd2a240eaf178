#include "engines/backward/planner.h"

namespace ditfuse {
namespace {

// The most floats in one slot's scratch: enough for a partial row from every row group that a large
// GPU runs at once.
constexpr int64_t kScratchElements = int64_t{1} << 21;

PitchedRows as_rows(const Layout& contiguous) {
  return {contiguous.data, contiguous.width() * info(contiguous.dtype).size, contiguous.dtype};
}

}  // namespace

int64_t PassPlanner::Parameter::product(bool kept) const {
  int64_t result = 1;
  for (const AxisRun& run : runs) result *= run.kept == kept ? run.size : 1;
  return result;
}

int64_t PassPlanner::add(const char* name, int slot, const Layout& gradient,
                         const Layout& broadcast, int64_t choices) {
  Parameter parameter{name, slot, as_rows(gradient), choices, gradient.width() != width_};
  for (int64_t i = 0; i + 1 < broadcast.rank(); ++i) {
    const AxisRun run{broadcast.size(i), broadcast.axis(i).stride != 0};
    if (run.size == 1) continue;
    if (!parameter.runs.empty() && parameter.runs.back().kept == run.kept) {
      parameter.runs.back().size *= run.size;
    } else {
      parameter.runs.push_back(run);
    }
  }
  return parameters_.emplace_back(std::move(parameter)).rows();
}

std::vector<PlannedPass> PassPlanner::plan(bool writes_activations, const Allocate& allocate) {
  // Partial sums over small segments can be added up into sums over larger ones, but not the other
  // way round. So the parameters with the most segments go first, and set their pass's schedule.
  std::stable_sort(parameters_.begin(), parameters_.end(), [](const auto& a, const auto& b) {
    return std::pair(a.segments(), a.choices) > std::pair(b.segments(), b.choices);
  });
  std::vector<PlannedPass> passes;
  std::vector<const Parameter*> finest;  // the parameter that started each pass
  PitchedRows per_row[kPerRowSlots];
  for (const Parameter& parameter : parameters_) {
    const bool needs_no_sum =
        parameter.segment_length() == 1 && !parameter.choices && !parameter.scalar;
    if (needs_no_sum && parameter.slot < kPerRowSlots && !per_row[parameter.slot].present()) {
      per_row[parameter.slot] = parameter.gradient;
      writes_activations = true;
      continue;
    }
    size_t i = 0;
    while (i < passes.size() && !can_join(passes[i], *finest[i], parameter)) ++i;
    if (i == passes.size()) {
      passes.push_back(start(&parameter));
      finest.push_back(&parameter);
    }
    join(passes[i], parameter, allocate);
  }
  if (!writes_activations) return passes;
  if (passes.empty()) passes.push_back(start(nullptr));
  passes.back().pass.is_last = true;
  std::copy_n(per_row, kPerRowSlots, passes.back().pass.per_row);
  return passes;
}

// Makes a pass whose segments are those of `finest`, which is null for a pass that sums nothing.
PlannedPass PassPlanner::start(const Parameter* finest) const {
  PlannedPass planned{};
  Pass& pass = planned.pass;
  RowSchedule& schedule = pass.schedule;
  pass.width = width_;
  schedule.length = static_cast<uint32_t>(rows_);
  schedule.steps.row_stride = 1;
  if (!finest) return planned;

  const auto row_numbers = [&](bool kept) {
    Layout numbers;
    int64_t stride = rows_;
    for (const AxisRun& run : finest->runs) {
      stride /= run.size;
      if (run.kept == kept) numbers.axes.push_back({run.size, stride});
    }
    const std::optional<Operand> operand = as_operand(numbers.as_column());
    if (!operand) {
      throw UnsupportedShape(std::string(finest->name) +
                             " is limited to 8 runs of axes that are broadcast and not, in turn," +
                             " for its gradient, got " + std::to_string(finest->runs.size()));
    }
    return *operand;
  };
  schedule.starts = row_numbers(true);
  schedule.steps = row_numbers(false);
  schedule.segments = static_cast<uint32_t>(finest->segments());
  schedule.length = static_cast<uint32_t>(finest->segment_length());
  schedule.indexed = finest->choices > 0;
  schedule.choices = static_cast<uint32_t>(std::max<int64_t>(finest->choices, 1));
  schedule.by_choices = Divisor::of(schedule.choices);
  const int64_t max_scratch_rows = std::max<int64_t>(kScratchElements / width_, 1);
  // With room for only one partial row there is nothing to add up. Leaving such wide rows unsplit
  // also keeps ReducePartials' element numbers within 31 bits.
  pass.unsplit = finest->rows() > max_scratch_rows || max_scratch_rows == 1;
  pass.scratch_rows = std::min(max_scratch_rows, finest->rows() * schedule.max_chunks());
  return planned;
}

// A parameter can join a pass if it has the same segments, or if each of its segments is a run of
// consecutive ones of the pass, which ReducePartials can then add up.
bool PassPlanner::can_join(const PlannedPass& planned, const Parameter& finest,
                           const Parameter& parameter) {
  const SlotSum& sum = planned.pass.sums[parameter.slot];
  const bool same_schedule = parameter.runs == finest.runs && parameter.choices == finest.choices;
  if (planned.pass.unsplit) return same_schedule && !sum.target.present();
  if (planned.reduce.count == ReducePartials::kMaxOutputs) return false;
  if (sum.target.present() && sum.scalar != parameter.scalar) return false;
  const bool nests = parameter.is_consecutive() && finest.is_consecutive() &&
                     parameter.segment_length() % finest.segment_length() == 0;
  const bool coarser = parameter.runs == finest.runs || parameter.segments() == 1 || nests;
  return same_schedule || (coarser && !parameter.choices);
}

void PassPlanner::join(PlannedPass& planned, const Parameter& parameter,
                       const Allocate& allocate) const {
  Pass& pass = planned.pass;
  SlotSum& sum = pass.sums[parameter.slot];
  if (!sum.target.present()) {
    sum.scratch = as_rows(allocate({{pass.scratch_rows, 0}, {width_, 0}}));
    sum.target = pass.unsplit ? parameter.gradient : sum.scratch;
    sum.position = pass.sum_count++;
    sum.scalar = parameter.scalar;
  }
  if (pass.unsplit) return;
  planned.reduce.outputs[planned.reduce.count++] = {
      sum.scratch, parameter.gradient, parameter.rows(), parameter.scalar ? 1 : width_};
}

}  // namespace ditfuse
