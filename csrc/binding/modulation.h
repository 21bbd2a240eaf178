// The broadcast rules of a gate, scale or shift, which forward and backward ops share.
#pragma once

#include "binding/call.h"
#include "ops/stages.h"

namespace ditfuse {

// What a 2-D operand means beside a [B, S, D] activation: [B, D], or an error because it could be
// either that or [S, D].
enum class Matrix { kPerSample, kAmbiguous };

// A modulation's tensors, broadcast over the activation. With an index, `rows` is choice 0.
struct ModulationLayouts {
  std::optional<Layout> rows;
  Axis choices{1, 0};  // the axis that the index picks along
  std::optional<Layout> table;

  Modulation operands(Call& call) const;
};

// Checks each modulation of one call against the activation and the index.
class ModulationRules {
 public:
  ModulationRules(const Call& call, const View& activation, const View& index, Matrix matrix);

  ModulationLayouts check(const View& rows, const View& table);
  // Call after every check(), before any launch.
  void require_index_used() const;
  bool is_indexed() const { return index_.has_value(); }
  RowIndex index(Call& call) const;

 private:
  Layout broadcast(const View& view) const;
  Layout first_choice(const View& view);

  const Call& call_;
  const View& activation_;
  Matrix matrix_;
  std::optional<Layout> index_;
  const char* first_indexed_ = nullptr;
  int64_t choices_ = 0;
};

}  // namespace ditfuse
