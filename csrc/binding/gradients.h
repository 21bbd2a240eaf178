// The results of a backward op, and the passes over the rows that compute them.
#pragma once

#include <tuple>

#include "backward/totals.h"
#include "binding/modulation.h"
#include "binding/sorted_rows.h"

namespace ditfuse {

// A gradient for each operand whose bit is set in `wanted`; an empty tensor stands for the others.
class Gradients {
 public:
  Gradients(Call& call, int64_t wanted, const View& lead,
            std::initializer_list<const View*> operands);

  bool wants(const View& operand) const { return find(operand) >= 0; }
  // Of a wanted operand.
  Result& of(const View& operand) { return results_[find(operand)]; }
  // Where a kernel writes an activation's gradient; absent when that is not wanted.
  Operand output(const View& operand);
  // `Call::stream` of an incoming gradient, whose copy may go where this operand's gradient will.
  Layout stream(const View& view, const View& operand);
  // For gradients that no row contributes to.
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

// Deals the parameters' gradients to as few passes as their shapes allow: one, for any model's.
class Passes {
 public:
  Passes(Call& call, Gradients& gradients, int64_t rows, int64_t width, const RowIndex& index = {})
      : call_(call), gradients_(gradients), rows_(rows), width_(width), index_(index) {}

  // These do nothing for an operand whose gradient is not wanted.
  void add_vector(Term term, const View& operand);
  void add_modulation(Term term, const View& rows, const View& table, ModulationRules& rules);

  template <class Parameters>
  void run(const Parameters& parameters, bool writes_activations) {
    for (Planned& planned : plan(writes_activations)) {
      Walk& walk = planned.pass.walk;
      if (walk.needs_sorting()) walk.sorted = sort_rows(call_, walk, index_);
      call_.run(Backward<Parameters>{parameters, planned.pass, planned.totals});
    }
  }

 private:
  // Neighbouring leading axes that the parameter either has, or is broadcast along.
  struct Run {
    int64_t size;
    bool kept;

    bool operator==(const Run& other) const { return size == other.size && kept == other.kept; }
  };

  struct Parameter {
    const char* name;
    Term term;
    Layout gradient;
    std::vector<Run> runs;
    int64_t choices;  // 0 unless the index picks its rows
    bool scalar;

    int64_t count(bool kept) const;
    int64_t groups() const { return count(true) * std::max<int64_t>(choices, 1); }
    // Whether each of its rows serves consecutive rows of the activation.
    bool is_consecutive() const { return runs.size() < 2 || (runs.size() == 2 && runs[0].kept); }
  };

  struct Planned {
    const Parameter* finest;
    Pass pass;
    Totals totals;
  };

  void add(Term term, const View& operand, const Layout& spread, int64_t choices);
  std::vector<Planned> plan(bool writes_activations);
  Planned start(const Parameter* finest) const;
  static bool can_join(const Planned& planned, const Parameter& parameter);
  void join(Planned& planned, const Parameter& parameter);

  Call& call_;
  Gradients& gradients_;
  int64_t rows_;
  int64_t width_;
  RowIndex index_;
  std::vector<Parameter> parameters_;
};

}  // namespace ditfuse
