// One pass of a backward op over the rows: the order in which it visits them, and where the
// parameters' gradients go.
#pragma once

#include <algorithm>

#include "common/operand.h"

namespace ditfuse {

// A pass can sum this many parameters' gradients at once. The op numbers them, and each number is
// a slot. A parameter with one row for each row of the activation needs no sum; in the first
// kPerRowSlots slots its gradient is stored directly. Each such slot adds a store to every kernel.
inline constexpr int kSlots = 5;
inline constexpr int kPerRowSlots = 3;

// The row numbers, stably sorted by their key (see RowSchedule).
struct SortedRows {
  const int64_t* rows = nullptr;
  const uint32_t* bounds = nullptr;  // key k has rows[bounds[k]] to rows[bounds[k + 1] - 1]

  DITFUSE_HOST_DEVICE bool present() const { return rows != nullptr; }
};

// Divides the rows into work items. One row group sums one item, in order, so no atomics are needed
// and no result depends on timing.
//
// A segment is the set of rows that one row of the parameter was broadcast over: a [B, 1, D] scale
// beside a [B, S, D] activation gives B segments of length S. With an index, each row of a segment
// also chose one of `choices` parameter rows. Rows with the same key, segment * choices + choice,
// add to the same row of the gradient. For parallelism they are split into `chunks` items, of which
// the c-th takes positions c, c + chunks, and so on. An item's number is key * chunks + chunk.
struct RowSchedule {
  uint32_t segments = 1;
  uint32_t length = 1;  // rows in a segment
  uint32_t choices = 1;
  uint32_t chunks = 1;
  // How many items a row group takes: 1, or the same chunk of every choice. The choices' shares of
  // a chunk may differ widely, but all chunks have equally many rows.
  uint32_t turns = 1;
  bool indexed = false;
  Divisor by_choices = Divisor::of(1);
  Divisor by_chunks = Divisor::of(1);
  // These two hold strides in rows, not bytes: row = starts.offset(segment) +
  // steps.offset(position).
  Operand starts, steps;
  // If absent, an item scans its segment for the rows that made its choice.
  SortedRows sorted;

  // A row whose index is out of range still needs its activation gradients written, so it is
  // visited with choice 0. That may spoil choice 0's row of a parameter's gradient.
  static DITFUSE_HOST_DEVICE int clamp_choice(int choice) { return choice < 0 ? 0 : choice; }

  // Scanning reads each row's index once for every choice. That is cheaper than the launches of a
  // sort if there are few choices, or if the segments are short.
  bool needs_sorting() const {
    constexpr uint32_t kMaxScans = 32;
    return std::min(choices, length) > kMaxScans;
  }

  DITFUSE_HOST_DEVICE uint32_t items() const { return segments * choices * chunks; }
  DITFUSE_HOST_DEVICE uint32_t key_of(uint32_t item) const { return by_chunks.divide(item); }
  DITFUSE_HOST_DEVICE uint32_t segment_of(uint32_t item) const {
    return by_choices.divide(key_of(item));
  }
  DITFUSE_HOST_DEVICE int choice_of(uint32_t item) const {
    return static_cast<int>(key_of(item) - segment_of(item) * choices);
  }
  DITFUSE_HOST_DEVICE uint32_t chunk_of(uint32_t item) const {
    return item - key_of(item) * chunks;
  }

  DITFUSE_HOST_DEVICE uint32_t item_of(uint32_t group, uint32_t turn) const {
    return group + (by_chunks.divide(group) * (turns - 1) + turn) * chunks;
  }

  // With fewer than four rows in a chunk, writing its partial sums would cost more than its rows.
  int64_t max_chunks() const { return ceil_div(length, 4); }
};

// Where one slot's sum goes.
struct SlotSum {
  PitchedRows scratch;  // float32; holds the partial sums, and ScratchAccumulators' running ones
  PitchedRows
      target;        // receives finished items: the scratch, or the gradient if the pass is unsplit
  int position = 0;  // among the slots that the pass uses
  bool scalar = false;  // the parameter is one value a row, so the columns are summed too
};

struct Pass {
  RowSchedule schedule;
  int64_t width = 0;
  int64_t scratch_rows = 0;
  int sum_count = 0;
  // The scratch is too small for partial sums. Each key is then a single item, whose sum is written
  // straight to the gradient.
  bool unsplit = false;
  // Only an op's last pass writes the activations' gradients, because until then their memory may
  // hold a contiguous copy of an input.
  bool is_last = false;
  // The row groups of a block add up their sums in shared memory, and write one partial row for the
  // block instead of one each.
  bool reduces_in_block = false;
  PitchedRows per_row[kPerRowSlots];  // the gradients that need no sum
  SlotSum sums[kSlots];

  DITFUSE_HOST_DEVICE bool wants(int slot) const {
    return sums[slot].target.present() || (slot < kPerRowSlots && per_row[slot].present());
  }

  bool writes_per_row() const {
    return std::any_of(per_row, per_row + kPerRowSlots,
                       [](const PitchedRows& rows) { return rows.present(); });
  }

  // Whether all the parameters are frozen, so that only the activations get gradients.
  bool is_frozen() const { return sum_count == 0 && !writes_per_row(); }

  // Whether the packed kernels, which store their own dtype or float32, can write every target.
  bool writes_only(DType dtype) const {
    const auto fits = [&](const PitchedRows& target) {
      return target.dtype == dtype || target.dtype == DType::kFloat32;
    };
    return std::all_of(per_row, per_row + kPerRowSlots, fits) &&
           std::all_of(sums, sums + kSlots, [&](const SlotSum& sum) { return fits(sum.target); });
  }

  // Chooses the chunk count that gives about one item to each of the `groups` row groups that the
  // device runs at once.
  void split_for(int64_t groups, int groups_per_block = 1, bool takes_turns = false) {
    if (unsplit) return;
    const int64_t keys = int64_t{schedule.segments} * schedule.choices;
    const int64_t most = sum_count > 0 ? schedule.max_chunks() : schedule.length;
    const auto split = [&](int64_t items) {
      schedule.chunks = static_cast<uint32_t>(std::clamp<int64_t>(items / keys, 1, most));
      // A block can add up its groups' sums only if they all have the same key, so the chunk count
      // must be a multiple of the groups in a block. Round it down if that loses at most an eighth.
      const uint32_t left_over = schedule.chunks % groups_per_block;
      reduces_in_block = sum_count > 0 && groups_per_block > 1 && left_over * 8 <= schedule.chunks;
      if (reduces_in_block) schedule.chunks -= left_over;
    };
    // Each turn writes a partial row, so many choices would cost more than their imbalance does.
    constexpr uint32_t kMaxTurns = 4;
    schedule.turns = takes_turns && schedule.choices <= kMaxTurns ? schedule.choices : 1;
    split(groups * schedule.turns);
    if (sum_count > 0 && partial_rows(groups_per_block) > scratch_rows) {
      schedule.turns = 1;
      split(std::min(groups, scratch_rows));
    }
    schedule.by_chunks = Divisor::of(schedule.chunks);
  }

  int64_t partial_rows(int groups_per_block) const {
    return schedule.items() / (reduces_in_block ? groups_per_block : 1);
  }
};

}  // namespace ditfuse
