// The backward engine: teams walk over rows, and sum the parameters' gradients as they go.
//
// A Program supplies
//   team<Team>(width)                       its team, on CUDA
//   pick(row)                               the index's choice for a row
//   kTakesIndex                             false where that is always 0
//   differentiate(team, sink, row, pick, with_next)
//                                           one row's work, which hands its terms to the sink;
//                                           with_next(f) calls f for the next row, if there is one
//   each_input(f), frozen_registers(packs)  as for the row engine, when no parameter is trained
// A Team supplies what the row engine's does, with sums of a Pair, and leads() and synchronize().
// A Store keeps an item's running sums: clear(tile, sum), update(tile, sum, f), and at its end
// await_others(pass) and finish(pass, sum, item, write), which calls write(row of the target).
#pragma once

#include "backward/pass.h"
#include "common/tile.h"

namespace ditfuse {

template <class Number>
struct Pair {
  Number first, second;
};

// For a program whose team needs no setting up.
struct AnyTeam {
  DITFUSE_ANY_CALLER
  template <class Team>
  DITFUSE_SHARED Team team(int64_t width) const {
    return Team(width);
  }
};

// A walking team has few neighbours to hide the wait for its next row behind. Asked for a whole
// row's time in advance, the rows of all teams would crowd each other out of L2.
template <class Team, class... Operands>
DITFUSE_SHARED void request_rows([[maybe_unused]] const Team& team, [[maybe_unused]] int64_t width,
                                 [[maybe_unused]] uint32_t row, const Operands&... operands) {
  if constexpr (Team::kHoldsRow) {
    team.each_tile(width, [&](const auto& tile) {
      ((operands.present() ? tile.request(operands.row(row)) : void()), ...);
    });
  }
}

// Running sums in the pass's scratch, for rows of any width.
class ScratchStore {
 public:
  static constexpr int kSharedBytesPerThread = 0;

  DITFUSE_SHARED explicit ScratchStore(uint32_t row) : row_(row) {}

  DITFUSE_SHARED Span span(const Sum& sum) const { return sum.scratch.row(row_); }

  template <class Tile>
  DITFUSE_SHARED void clear(const Tile& tile, const Sum& sum) const {
    typename Tile::Values zeros;
    tile.each([&](int i) { zeros[i] = 0.0f; });
    tile.store(span(sum), zeros);
  }

  // Replaces each running sum by f(i, sum).
  template <class Tile, class F>
  DITFUSE_SHARED void update(const Tile& tile, const Sum& sum, F&& f) const {
    tile.update(span(sum), f);
  }

  DITFUSE_SHARED void await_others(const Pass&) const {}

  template <class Write>
  DITFUSE_SHARED void finish(const Pass&, const Sum&, uint32_t item, Write&& write) const {
    write(item);
  }

 private:
  uint32_t row_;
};

template <class Store>
struct Sink {
  const Pass& pass;
  Store store;

  DITFUSE_SHARED bool is_last() const { return pass.last; }
  DITFUSE_SHARED bool wants(Term term) const { return pass.wants(term); }

  // A row's term is the product of the two.
  template <Term kTerm, class Tile, class Values, class Factors = Repeated>
  DITFUSE_SHARED void emit(const Tile& tile, uint32_t row, const Values& values,
                           const Factors& factors = {1.0f}) const {
    if constexpr (kTerm <= kShiftTerm) {
      if (pass.each_row[kTerm].present()) {
        typename Tile::Values term;
        tile.each([&](int i) { term[i] = values[i] * factors[i]; });
        tile.write(pass.each_row[kTerm].row(row), term);
      }
    }
    add(kTerm, tile, values, factors);
  }

  // The same, in a pass where no parameter has a row for every token.
  template <class Tile, class Values, class Factors = Repeated>
  DITFUSE_SHARED void add(Term term, const Tile& tile, const Values& values,
                          const Factors& factors = {1.0f}) const {
    if (!pass.sums[term].target.present()) return;
    store.update(tile, pass.sums[term],
                 [&](int i, float sum) { return fmaf(values[i], factors[i], sum); });
  }
};

// For a pass that writes the activations' gradients alone.
struct NoSink {
  DITFUSE_SHARED bool is_last() const { return true; }
  DITFUSE_SHARED bool wants(Term) const { return false; }

  template <Term, class... Arguments>
  DITFUSE_SHARED void emit(const Arguments&...) const {}
};

template <class Team, class Store>
DITFUSE_SHARED void write_sum(Team& team, const Store& store, const Sum& sum, int64_t width,
                              uint32_t item) {
  typename Team::Total total = 0;
  team.each_tile(width, [&](const auto& tile) {
    typename Team::Tile::Values values;
    store.update(tile, sum, [&](int i, float value) { return values[i] = value; });
    if (!sum.scalar) return tile.write(sum.target.row(item), values);
    total += tile.sum([&](int i, float part) { return part + values[i]; });
  });
  if (!sum.scalar) return;
  const float value = team.sum({static_cast<float>(total), 0.0f}).first;
  if (team.leads()) store_float(sum.target.row(item).data, sum.target.dtype, value);
}

template <class Program, class Team, class Store>
DITFUSE_SHARED void walk_item(const Program& program, const Pass& pass, Team& team,
                              const Store& store, uint32_t item) {
  const Walk& walk = pass.walk;
  const Sink<Store> sink{pass, store};
  const auto each_sum = [&](auto&& f) {
    DITFUSE_DO_NOT_UNROLL
    for (int term = 0; term < kTermCount && pass.sum_count > 0; ++term) {
      if (pass.sums[term].target.present()) f(pass.sums[term]);
    }
  };
  // Positions count from `start`: through the segment, or through the group's sorted rows.
  const bool sorted = Program::kTakesIndex && walk.sorted.present();
  const auto start = sorted ? walk.sorted.bounds[walk.group_of(item)]
                            : static_cast<uint32_t>(walk.starts.offset(walk.segment_of(item)));
  const auto in_segment = [&](uint32_t at) {
    return start + static_cast<uint32_t>(walk.steps.offset(at));
  };
  const auto row_at = [&](uint32_t at) {
    return sorted ? static_cast<uint32_t>(walk.sorted.rows[start + at]) : in_segment(at);
  };
  // The item's first position from here on, and at least the walk's length if it has none.
  const auto seek = [&](uint32_t at) {
    // The group's end is read again each time, which spares a register.
    if (sorted) return at < walk.sorted.bounds[walk.group_of(item) + 1] - start ? at : walk.length;
    for (; walk.by_choice && at < walk.length; at += walk.chunks) {
      if (Walk::choice_for(program.pick(in_segment(at))) == walk.choice_of(item)) break;
    }
    return at;
  };

  each_sum([&](const Sum& sum) {
    team.each_tile(pass.width, [&](const auto& tile) { store.clear(tile, sum); });
    team.synchronize();  // a program may share the columns out differently
  });
  for (uint32_t at = seek(walk.chunk_of(item)); at < walk.length;) {
    const uint32_t row = row_at(at);
    at = seek(at + walk.chunks);
    program.differentiate(team, sink, row, program.pick(row), [&](auto&& f) {
      if (at < walk.length) f(row_at(at));
    });
  }
  store.await_others(pass);
  each_sum([&](const Sum& sum) {
    team.synchronize();
    store.finish(pass, sum, item,
                 [&](uint32_t row) { write_sum(team, store, sum, pass.width, row); });
  });
}

// A team for each item, unless each needs a row of the scratch and that has too few.
template <class Store>
int64_t teams_for(const Pass& pass) {
  const int64_t items = pass.walk.items();
  return std::is_same_v<Store, ScratchStore> && pass.direct ? std::min(items, pass.scratch_rows)
                                                            : items;
}

template <class Store, class Program, class Team>
DITFUSE_SHARED void walk_items(const Program& program, const Pass& pass, Team& team,
                               uint32_t number, [[maybe_unused]] uint32_t teams) {
  if constexpr (std::is_same_v<Store, ScratchStore>) {
    for (uint32_t item = number; item < pass.walk.items(); item += teams) {
      walk_item(program, pass, team, ScratchStore(number), item);
    }
  } else {
    walk_item(program, pass, team, Store{}, number);
  }
}

}  // namespace ditfuse
