#include "binding/gradients.h"

#include <algorithm>

namespace ditfuse {
namespace {

// The floats that one sum may use: a partial row for every team that a large GPU runs at once.
constexpr int64_t kScratchElements = int64_t{1} << 21;

EvenRows target_of(const Layout& layout, int64_t columns) {
  return {layout.data, columns * info(layout.dtype).size, layout.dtype};
}

}  // namespace

Gradients::Gradients(Call& call, int64_t wanted, const View& lead,
                     std::initializer_list<const View*> operands)
    : call_(call) {
  const int64_t all = (int64_t{1} << operands.size()) - 1;
  if (wanted < 0 || wanted > all) {
    call.fail("wanted must have one bit for each result, from 0 to ", all, ", got ", wanted);
  }
  for (const View* operand : operands) {
    const bool needed = operand->present() && (wanted >> operands_.size() & 1);
    operands_.push_back(needed ? operand : nullptr);
    results_.push_back(needed ? call.result(operand->dtype, operand->axes)
                              : call.result(lead.dtype, {{0, 0}}));
  }
}

int Gradients::find(const View& operand) const {
  const auto found = std::find(operands_.begin(), operands_.end(), &operand);
  return found == operands_.end() ? -1 : static_cast<int>(found - operands_.begin());
}

Operand Gradients::output(const View& operand) {
  return wants(operand) ? call_.operand(of(operand).layout) : Operand{};
}

Layout Gradients::stream(const View& view, const View& operand) {
  return wants(operand) ? call_.stream(view, of(operand)) : call_.stream(view);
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

int64_t Passes::Parameter::count(bool kept) const {
  int64_t product = 1;
  for (const Run& run : runs) product *= run.kept == kept ? run.size : 1;
  return product;
}

void Passes::add_vector(Term term, const View& operand) {
  if (!gradients_.wants(operand)) return;
  add(term, operand, *broadcast_to(gradients_.of(operand).layout, {{rows_, 0}, {width_, 0}}), 0);
}

void Passes::add_modulation(Term term, const View& rows, const View& table,
                            ModulationRules& rules) {
  // The gradient, unlike the operand, repeats a value only where broadcasting does.
  const auto gradient = [&](const View& operand) {
    return gradients_.wants(operand) ? View{gradients_.of(operand).layout, operand.name} : View{};
  };
  const ModulationLayouts spread = rules.check(gradient(rows), gradient(table));
  if (spread.rows && !rows.empty()) {
    add(term, rows, *spread.rows, rules.is_indexed() ? spread.choices.size : 0);
  }
  if (spread.table) add(term, table, *spread.table, 0);
}

void Passes::add(Term term, const View& operand, const Layout& spread, int64_t choices) {
  Parameter parameter{operand.name, term,    gradients_.of(operand).layout,
                      {},           choices, operand.width() != width_};
  for (int64_t i = 0; i + 1 < spread.rank(); ++i) {
    const Run run{spread.size(i), spread.axis(i).step != 0};
    if (run.size == 1) continue;
    if (!parameter.runs.empty() && parameter.runs.back().kept == run.kept) {
      parameter.runs.back().size *= run.size;
    } else {
      parameter.runs.push_back(run);
    }
  }
  call_.require_rows(operand.name, parameter.groups());
  parameters_.push_back(std::move(parameter));
}

std::vector<Passes::Planned> Passes::plan(bool writes_activations) {
  // A coarser parameter's sums can be made from a finer one's, so the finest choose the walks.
  std::stable_sort(parameters_.begin(), parameters_.end(), [](const auto& a, const auto& b) {
    return std::pair(a.count(true), a.choices) > std::pair(b.count(true), b.choices);
  });
  std::vector<Planned> passes;
  EvenRows each_row[kShiftTerm + 1];
  for (const Parameter& parameter : parameters_) {
    const Term term = parameter.term;
    const bool per_token = parameter.count(false) == 1 && !parameter.choices && !parameter.scalar;
    if (per_token && term <= kShiftTerm && !each_row[term].present()) {
      each_row[term] = target_of(parameter.gradient, width_);
      writes_activations = true;
      continue;
    }
    const auto fits = [&](const Planned& planned) { return can_join(planned, parameter); };
    const auto found = std::find_if(passes.begin(), passes.end(), fits);
    join(found != passes.end() ? *found : passes.emplace_back(start(&parameter)), parameter);
  }
  if (!writes_activations) return passes;
  if (passes.empty()) passes.push_back(start(nullptr));
  passes.back().pass.last = true;
  std::copy(each_row, each_row + kShiftTerm + 1, passes.back().pass.each_row);
  return passes;
}

// `finest` is null for a pass that sums nothing.
Passes::Planned Passes::start(const Parameter* finest) const {
  Planned planned{finest, {}, {}};
  Pass& pass = planned.pass;
  Walk& walk = pass.walk;
  pass.width = width_;
  walk.length = static_cast<uint32_t>(rows_);
  walk.steps.row_step = 1;
  if (!finest) return planned;

  const auto row_numbers = [&](bool kept) {
    Layout numbers;
    int64_t step = rows_;
    for (const Run& run : finest->runs) {
      step /= run.size;
      if (run.kept == kept) numbers.axes.push_back({run.size, step});
    }
    const std::optional<Operand> operand = as_operand(numbers.as_column());
    if (!operand) {
      call_.fail(finest->name, " is limited to 8 runs of axes that are broadcast and not, in turn,",
                 " for its gradient, got ", finest->runs.size());
    }
    return *operand;
  };
  walk.starts = row_numbers(true);
  walk.steps = row_numbers(false);
  walk.segments = static_cast<uint32_t>(finest->count(true));
  walk.length = static_cast<uint32_t>(finest->count(false));
  walk.by_choice = finest->choices > 0;
  walk.choices = static_cast<uint32_t>(std::max<int64_t>(finest->choices, 1));
  walk.by_choices = Divisor::of(walk.choices);
  const int64_t room = std::max<int64_t>(kScratchElements / width_, 1);
  // Lone partial sums need no adding up, which also keeps that launch's columns within 31 bits.
  pass.direct = finest->groups() > room || room == 1;
  pass.scratch_rows = std::min(room, finest->groups() * walk.most_chunks());
  return planned;
}

bool Passes::can_join(const Planned& planned, const Parameter& parameter) {
  const Parameter& finest = *planned.finest;
  const Sum& sum = planned.pass.sums[parameter.term];
  const bool same_walk = parameter.runs == finest.runs && parameter.choices == finest.choices;
  if (planned.pass.direct) return same_walk && !sum.target.present();
  if (sum.target.present() && sum.scalar != parameter.scalar) return false;
  const bool nests = parameter.is_consecutive() && finest.is_consecutive() &&
                     parameter.count(false) % finest.count(false) == 0;
  const bool merges = parameter.runs == finest.runs || parameter.count(true) == 1 || nests;
  return same_walk || (merges && !parameter.choices);
}

void Passes::join(Planned& planned, const Parameter& parameter) {
  Pass& pass = planned.pass;
  Sum& sum = pass.sums[parameter.term];
  const int64_t columns = parameter.scalar ? 1 : width_;
  const EvenRows gradient = target_of(parameter.gradient, columns);
  if (!sum.target.present()) {
    const Layout scratch = call_.scratch(DType::kFloat32, {{pass.scratch_rows, 0}, {width_, 0}});
    sum.scratch = target_of(scratch, width_);
    sum.target = pass.direct ? gradient : sum.scratch;
    sum.slot = pass.sum_count++;
    sum.scalar = parameter.scalar;
  }
  if (pass.direct) return;
  Totals& totals = planned.totals;
  totals.totals[totals.count++] = {sum.scratch, gradient, parameter.groups(), columns};
}

}  // namespace ditfuse
