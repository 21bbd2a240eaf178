// The backward engine: teams walk over rows, and sum the parameters' gradients as they go.
//
// A Program supplies
//   team<Team>()                            its team, on CUDA
//   pick(row)                               the index's choice for a row
//   look_ahead(team, row)                   a hint that the row comes next
//   differentiate(team, sink, row, pick)    one row's work, which hands its terms to the sink
// A Team supplies what the row engine's does, with sums of a Pair, and leads() and synchronize().
// A Store keeps an item's running sums: begin(row), clear(tile, sum) and update(tile, sum, f).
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
  template <class Team>
  DITFUSE_SHARED Team team() const {
    return {};
  }
};

// A walking team has few neighbours to hide the wait for its next row behind.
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

  DITFUSE_SHARED void begin(uint32_t row) { row_ = row; }
  DITFUSE_SHARED Span span(const Sum& sum) const { return sum.scratch.row(row_); }

  template <class Tile>
  DITFUSE_SHARED void clear(const Tile& tile, const Sum& sum) const {
    tile.store(span(sum), typename Tile::Values{});
  }

  // Replaces each running sum by f(i, sum).
  template <class Tile, class F>
  DITFUSE_SHARED void update(const Tile& tile, const Sum& sum, F&& f) const {
    auto values = tile.fetch(span(sum));
    tile.each([&](int i) { values[i] = f(i, values[i]); });
    tile.store(span(sum), values);
  }

 private:
  uint32_t row_ = 0;
};

template <class Store>
struct Sink {
  const Pass& pass;
  Store store;

  DITFUSE_SHARED bool wants(Term term) const { return pass.wants(term); }

  template <Term kTerm, class Tile, class Values>
  DITFUSE_SHARED void emit(const Tile& tile, uint32_t row, const Values& values) const {
    if constexpr (kTerm <= kShiftTerm) {
      if (pass.each_row[kTerm].present()) {
        typename Tile::Values copy;
        tile.each([&](int i) { copy[i] = values[i]; });
        tile.write(pass.each_row[kTerm].row(row), copy);
      }
    }
    if (pass.sums[kTerm].target.present()) {
      store.update(tile, pass.sums[kTerm], [&](int i, float sum) { return sum + values[i]; });
    }
  }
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
DITFUSE_SHARED void walk_rows(const Program& program, const Pass& pass, Team& team, Store store,
                              uint32_t number, uint32_t teams) {
  const Walk& walk = pass.walk;
  Sink<Store> sink{pass, store};
  const auto each_sum = [&](auto&& f) {
    DITFUSE_DO_NOT_UNROLL
    for (int term = 0; term < kTermCount && pass.sum_count > 0; ++term) {
      if (pass.sums[term].target.present()) f(pass.sums[term]);
    }
  };
  for (uint32_t item = number; item < walk.items(); item += teams) {
    const uint32_t group = walk.by_chunks.divide(item);
    const uint32_t segment = walk.by_choices.divide(group);
    const int choice = static_cast<int>(group - segment * walk.choices);
    const auto start = static_cast<uint32_t>(walk.starts.offset(segment));
    const auto row_at = [&](uint32_t at) {
      return start + static_cast<uint32_t>(walk.steps.offset(at));
    };

    sink.store.begin(pass.direct ? number : item);
    each_sum([&](const Sum& sum) {
      team.each_tile(pass.width, [&](const auto& tile) { sink.store.clear(tile, sum); });
      team.synchronize();  // a program may share the columns out differently
    });
    for (uint32_t at = item - group * walk.chunks; at < walk.length; at += walk.chunks) {
      const uint32_t row = row_at(at);
      const int pick = program.pick(row);
      // An index out of range is negative, and its row goes with the first choice.
      if (walk.by_choice && (pick < 0 ? 0 : pick) != choice) continue;
      if (at + walk.chunks < walk.length && !walk.by_choice) {
        program.look_ahead(team, row_at(at + walk.chunks));
      }
      program.differentiate(team, sink, row, pick);
    }
    each_sum([&](const Sum& sum) {
      team.synchronize();
      write_sum(team, sink.store, sum, pass.width, item);
    });
  }
}

}  // namespace ditfuse
