#include "binding/modulation.h"

namespace ditfuse {

Modulation ModulationLayouts::operands(Call& call) const {
  Modulation modulation;
  if (table) modulation.table = call.operand(*table);
  if (!rows || choices.size == 0) return modulation;
  modulation.choice_stride = choices.stride;
  if (choices.size == 1 || as_operand(*rows)) {
    modulation.rows = call.operand(*rows);
    return modulation;
  }
  // The layout needs a copy, and the one that Call::operand makes would hold only choice 0. So copy
  // it with the choices in place of the broadcast token axis, and then put that axis back.
  const int64_t token_axis = rows->rank() - 2;
  Layout all = *rows;
  all.axes[token_axis] = choices;
  all = call.copy(all);
  modulation.choice_stride = all.axes[token_axis].stride;
  all.axes[token_axis] = rows->axes[token_axis];
  modulation.rows = call.operand(all);
  return modulation;
}

ModulationRules::ModulationRules(const Call& call, const View& activation, const View& index,
                                 Matrix matrix)
    : call_(call), activation_(activation), matrix_(matrix) {
  if (!index.present()) return;
  if (activation.rank() < 2) {
    call.fail("index needs ", activation.name, " of shape [..., S, D], got ",
              shape_text(activation.axes));
  }
  const Axes tokens = activation.without_axis(-1).axes;
  index_ = broadcast_to(index, tokens);
  if (!index_) {
    call.fail("index must broadcast to the tokens ", shape_text(tokens), ", got ",
              shape_text(index.axes));
  }
}

Layout ModulationRules::broadcast(const View& view) const {
  const Axes& shape = activation_.axes;
  std::optional<Layout> result;
  if (shape.size() == 3 && view.rank() == 4) {
    const int64_t frames = view.size(1);
    const int64_t tokens = shape[1].size;
    const int64_t per_frame = frames == 0 ? 0 : tokens / frames;
    if (view.size(2) == 1 && frames * per_frame == tokens) {
      result = broadcast_to(view, {shape[0], {frames, 0}, {per_frame, 0}, shape[2]});
    }
    if (!result) {
      call_.fail(view.name, " of four axes must be [B, F, 1, D] with F dividing S, for ",
                 activation_.name, " of shape ", shape_text(shape), ", got ",
                 shape_text(view.axes));
    }
  } else if (shape.size() == 3 && view.rank() == 2 && view.size(0) != 1) {
    if (matrix_ == Matrix::kAmbiguous) {
      call_.fail(view.name, " of shape ", shape_text(view.axes), " is ambiguous beside ",
                 activation_.name, " of shape ", shape_text(shape),
                 ": pass [B,1,D] for one row a sample or [1,S,D] for one a token");
    }
    result = broadcast_to(view.with_unit_axis(1), shape);
    if (!result) {
      call_.fail(view.name, " of two axes must be [B, D], one row a sample of ", activation_.name,
                 " of shape ", shape_text(shape), ", got ", shape_text(view.axes));
    }
  } else {
    result = broadcast_to(view, shape);
  }
  if (!result) {
    call_.fail(view.name, " must broadcast to ", activation_.name, "'s shape ", shape_text(shape),
               ", got ", shape_text(view.axes));
  }
  return *std::move(result);
}

// The first of the rows to choose from, broadcast over the tokens.
Layout ModulationRules::first_choice(const View& view) {
  std::optional<Layout> result;
  if (view.rank() >= 2) {
    Layout first = view;
    first.axes[view.rank() - 2].size = 1;
    result = broadcast_to(first, activation_.axes);
  }
  if (!result) {
    call_.fail(view.name, " must be [..., R, D], the rows that index picks from, for ",
               activation_.name, " of shape ", shape_text(activation_.axes), ", got ",
               shape_text(view.axes));
  }
  call_.require_rows(view.name, view.size(-2));
  if (!first_indexed_) {
    first_indexed_ = view.name;
    choices_ = view.size(-2);
  }
  if (view.size(-2) != choices_) {
    call_.fail(view.name, " must offer index as many rows as ", first_indexed_, ", ", choices_,
               ", got ", view.size(-2));
  }
  return *std::move(result);
}

ModulationLayouts ModulationRules::check(const View& rows, const View& table) {
  ModulationLayouts layouts;
  if (rows.present() && index_) {
    layouts.rows = first_choice(rows);
    layouts.choices = rows.axis(-2);
  } else if (rows.present()) {
    layouts.rows = broadcast(rows);
  }
  if (table.present()) layouts.table = broadcast(table);
  return layouts;
}

void ModulationRules::require_index_used() const {
  if (index_ && !first_indexed_) call_.fail("index needs rows to pick from, got only None");
}

RowIndex ModulationRules::index(Call& call) const {
  if (!index_) return {};
  return {call.operand(index_->as_column()), choices_};
}

}  // namespace ditfuse
