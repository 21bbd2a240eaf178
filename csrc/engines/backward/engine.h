// The backward engine. A row group loops over the rows of a work item (see RowSchedule), writes the
// activations' gradients, and accumulates the parameters' gradients as it goes.
//
// A Program supplies
//   name(), dtype(), packable(count)  as for the row engine
//   choice(row), kTakesIndex          the index's value for a row; always 0 unless kTakesIndex
//   kTakesTurns                       whether a group may take several items; see RowSchedule
//   backward_row(group, sink, row, choice, with_next)
//                                     does one row, and hands its contributions to the sink.
//                                     with_next(f) calls f(row) for the group's next row, if it has
//                                     one, so that the program can prefetch it.
//   each_prefetched_input(f), max_frozen_registers(vectors)
//                                     as for the row engine; only a frozen pass uses them
// A Group is a row group as in the row engine, with sum(Pair), is_leader() and synchronize() in
// place of reduce().
#pragma once

#include <type_traits>

#include "common/tile.h"
#include "engines/backward/pass.h"

namespace ditfuse {

// A backward kernel has few row groups on an SM, so a group cannot count on the others to hide the
// latency of its loads, and prefetches its next row instead. Programs call this late in a row. Any
// earlier, the rows that all groups had prefetched would not fit in L2. `width` is ignored by a
// group whose tile already knows it.
template <class Group, class... Operands>
DITFUSE_HOST_DEVICE void prefetch_rows_l2([[maybe_unused]] const Group& group,
                                          [[maybe_unused]] int64_t width,
                                          [[maybe_unused]] uint32_t row,
                                          const Operands&... operands) {
  if constexpr (Group::kRowInRegisters) {
    group.each_tile(width, [&](const auto& tile) {
      ((operands.present() ? tile.prefetch_l2(operands.row(row)) : void()), ...);
    });
  }
}

// Keeps an item's running sums in one row of the pass's scratch. It works for rows of any width.
// SharedAccumulators (row_group.cuh) has the same interface.
class ScratchAccumulators {
 public:
  static constexpr int kSharedBytesPerThread = 0;

  DITFUSE_HOST_DEVICE explicit ScratchAccumulators(uint32_t row) : row_(row) {}

  DITFUSE_HOST_DEVICE Span span(const SlotSum& sum) const { return sum.scratch.row(row_); }

  template <class Tile>
  DITFUSE_HOST_DEVICE void clear(const Tile& tile, const SlotSum& sum) const {
    typename Tile::Values zeros;
    tile.each([&](int i) { zeros[i] = 0.0f; });
    tile.store(span(sum), zeros);
  }

  // Replaces each running sum by f(i, sum).
  template <class Tile, class F>
  DITFUSE_HOST_DEVICE void update(const Tile& tile, const SlotSum& sum, F&& f) const {
    tile.update(span(sum), f);
  }

  // Called after the item's last row, before any finish().
  DITFUSE_HOST_DEVICE void wait_for_block(const Pass&) const {}

  // Calls write(row of the target) if this group is the one to write the sum out.
  template <bool kTakesTurns, class Write>
  DITFUSE_HOST_DEVICE void finish(const Pass&, const SlotSum&, uint32_t item, Write&& write) const {
    write(item);
  }

 private:
  uint32_t row_;
};

// Receives each row's contributions to the parameters' gradients.
template <class Accumulators>
struct GradientSink {
  const Pass& pass;
  Accumulators accumulators;

  DITFUSE_HOST_DEVICE bool is_last() const { return pass.is_last; }
  DITFUSE_HOST_DEVICE bool wants(int slot) const { return pass.wants(slot); }

  // Contributes values * factors to a slot: stores it if the parameter has a row for each row of
  // the activation, and otherwise adds it to the running sum. Does nothing for an unused slot.
  template <int kSlot, class Tile, class Values, class Factors = Broadcast>
  DITFUSE_HOST_DEVICE void emit(const Tile& tile, uint32_t row, const Values& values,
                                const Factors& factors = {1.0f}) const {
    static_assert(kSlot < kSlots);
    if constexpr (kSlot < kPerRowSlots) {
      if (pass.per_row[kSlot].present()) {
        typename Tile::Values product;
        tile.each([&](int i) { product[i] = values[i] * factors[i]; });
        tile.store_gradient(pass.per_row[kSlot].row(row), product);
      }
    }
    add(kSlot, tile, values, factors);
  }

  // The same, for a program that has ruled out pass.writes_per_row().
  template <class Tile, class Values, class Factors = Broadcast>
  DITFUSE_HOST_DEVICE void add(int slot, const Tile& tile, const Values& values,
                               const Factors& factors = {1.0f}) const {
    if (!pass.sums[slot].target.present()) return;
    accumulators.update(tile, pass.sums[slot],
                        [&](int i, float sum) { return fmaf(values[i], factors[i], sum); });
  }
};

// The sink of a frozen pass. With it, the code for the parameters' gradients compiles away.
struct NoSink {
  DITFUSE_HOST_DEVICE bool is_last() const { return true; }
  DITFUSE_HOST_DEVICE bool wants(int) const { return false; }

  template <int, class... Arguments>
  DITFUSE_HOST_DEVICE void emit(const Arguments&...) const {}
};

// Copies a finished sum from the accumulators to one row of its target.
template <class Group, class Accumulators>
DITFUSE_HOST_DEVICE void write_sum(Group& group, const Accumulators& accumulators,
                                   const SlotSum& sum, int64_t width, uint32_t row) {
  typename Group::Total total = 0;
  group.each_tile(width, [&](const auto& tile) {
    typename Group::Tile::Values values;
    accumulators.update(tile, sum, [&](int i, float value) { return values[i] = value; });
    if (!sum.scalar) return tile.store_gradient(sum.target.row(row), values);
    total += tile.reduce(Sum{}, [&](int i, float partial) { return partial + values[i]; });
  });
  if (!sum.scalar) return;
  const float value = group.sum({static_cast<float>(total), 0.0f}).first;
  if (group.is_leader()) store_float(sum.target.row(row).data, sum.target.dtype, value);
}

template <class Program, class Group, class Accumulators>
DITFUSE_HOST_DEVICE void process_item(const Program& program, const Pass& pass, Group& group,
                                      const Accumulators& accumulators, uint32_t item) {
  const RowSchedule& schedule = pass.schedule;
  const GradientSink<Accumulators> sink{pass, accumulators};
  const auto each_sum = [&](auto&& f) {
    DITFUSE_DO_NOT_UNROLL
    for (int slot = 0; slot < kSlots && pass.sum_count > 0; ++slot) {
      if (pass.sums[slot].target.present()) f(pass.sums[slot]);
    }
  };
  // A position `at` counts from `start`, either through the segment or through the key's sorted
  // rows.
  const bool sorted = Program::kTakesIndex && schedule.sorted.present();
  const auto start = sorted
                         ? schedule.sorted.bounds[schedule.key_of(item)]
                         : static_cast<uint32_t>(schedule.starts.offset(schedule.segment_of(item)));
  const auto in_segment = [&](uint32_t at) {
    return start + static_cast<uint32_t>(schedule.steps.offset(at));
  };
  const auto row_at = [&](uint32_t at) {
    return sorted ? static_cast<uint32_t>(schedule.sorted.rows[start + at]) : in_segment(at);
  };
  // The item's first position at or after `at`, or at least schedule.length if it has no more.
  const auto seek = [&](uint32_t at) {
    if (!Program::kTakesIndex) return at;
    // The end of the key's rows is loaded again each time, which saves a register.
    if (sorted)
      return at < schedule.sorted.bounds[schedule.key_of(item) + 1] - start ? at : schedule.length;
    for (; schedule.indexed && at < schedule.length; at += schedule.chunks) {
      if (RowSchedule::clamp_choice(program.choice(in_segment(at))) == schedule.choice_of(item))
        break;
    }
    return at;
  };

  each_sum([&](const SlotSum& sum) {
    group.each_tile(pass.width, [&](const auto& tile) { accumulators.clear(tile, sum); });
    group.synchronize();  // the program may assign the columns to other threads than clear() did
  });
  for (uint32_t at = seek(schedule.chunk_of(item)); at < schedule.length;) {
    const uint32_t row = row_at(at);
    at = seek(at + schedule.chunks);
    program.backward_row(group, sink, row, program.choice(row), [&](auto&& f) {
      if (at < schedule.length) f(row_at(at));
    });
  }
  accumulators.wait_for_block(pass);
  each_sum([&](const SlotSum& sum) {
    group.synchronize();
    accumulators.template finish<Program::kTakesTurns>(pass, sum, item, [&](uint32_t row) {
      write_sum(group, accumulators, sum, pass.width, row);
    });
  });
}

// There is one row group for each item, except that ScratchAccumulators needs a scratch row for
// each group, and an unsplit pass can have more items than that. Groups then take several items.
template <class Accumulators>
int64_t count_groups(const Pass& pass) {
  const int64_t items = pass.schedule.items();
  return std::is_same_v<Accumulators, ScratchAccumulators> && pass.unsplit
             ? std::min(items, pass.scratch_rows)
             : items / pass.schedule.turns;
}

// All the work of row group `number` out of `groups`.
template <class Accumulators, class Program, class Group>
DITFUSE_HOST_DEVICE void process_items(const Program& program, const Pass& pass, Group& group,
                                       uint32_t number, [[maybe_unused]] uint32_t groups) {
  if constexpr (std::is_same_v<Accumulators, ScratchAccumulators>) {
    for (uint32_t item = number; item < pass.schedule.items(); item += groups) {
      process_item(program, pass, group, ScratchAccumulators(number), item);
    }
  } else if constexpr (Program::kTakesTurns) {
    const RowSchedule& schedule = pass.schedule;
    DITFUSE_DO_NOT_UNROLL
    for (uint32_t turn = 0; turn < schedule.turns; ++turn) {
      // Another group may still be reading this one's sums of the previous turn.
      if (turn > 0) Accumulators{}.wait_for_block(pass);
      process_item(program, pass, group, Accumulators{}, schedule.item_of(number, turn));
    }
  } else {
    process_item(program, pass, group, Accumulators{}, number);
  }
}

}  // namespace ditfuse
