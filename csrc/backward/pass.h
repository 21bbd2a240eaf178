// One pass of a backward op over the rows, and where its parameters' gradients go.
#pragma once

#include <algorithm>

#include "common/operand.h"

namespace ditfuse {

// What a row contributes to the gradient of each kind of parameter.
enum Term : int { kGateTerm, kScaleTerm, kShiftTerm, kWeightTerm, kBiasTerm, kTermCount };

// Row numbers in the order of their segments and choices, and otherwise in their own.
struct SortedRows {
  const int64_t* rows = nullptr;
  const uint32_t* bounds = nullptr;  // group g has the rows from bounds[g] to bounds[g + 1]

  DITFUSE_SHARED bool present() const { return rows != nullptr; }
};

// The order in which rows are visited. A segment is the rows that one row of a parameter served.
// It is cut into items, by the index's choice and then into chunks that take its rows in turn. One
// team sums one item, so no sum depends on timing.
struct Walk {
  uint32_t segments = 1;
  uint32_t length = 1;  // rows a segment
  uint32_t choices = 1;
  uint32_t chunks = 1;
  bool by_choice = false;
  Divisor by_choices = Divisor::of(1);
  Divisor by_chunks = Divisor::of(1);
  // Of row numbers: row = starts.offset(segment) + steps.offset(position).
  Operand starts, steps;
  // Without these, an item scans its segment for the rows of its choice.
  SortedRows sorted;

  // An index out of range is negative, and its row goes with the first choice.
  static DITFUSE_SHARED int choice_for(int pick) { return pick < 0 ? 0 : pick; }

  // A scan reads the index once for each choice, and a segment's length of it for each row of the
  // gradient. While either number is small, that costs less than a sort's launches.
  bool needs_sorting() const {
    constexpr uint32_t kMostScans = 32;
    return std::min(choices, length) > kMostScans;
  }

  DITFUSE_SHARED uint32_t items() const { return segments * choices * chunks; }
  DITFUSE_SHARED uint32_t group_of(uint32_t item) const { return by_chunks.divide(item); }
  DITFUSE_SHARED uint32_t segment_of(uint32_t item) const {
    return by_choices.divide(group_of(item));
  }
  DITFUSE_SHARED int choice_of(uint32_t item) const {
    return static_cast<int>(group_of(item) - segment_of(item) * choices);
  }
  DITFUSE_SHARED uint32_t chunk_of(uint32_t item) const { return item - group_of(item) * chunks; }

  // Shorter chunks would spend more on their partial sums than on their rows.
  int64_t most_chunks() const { return ceil_div(length, 4); }
};

struct Sum {
  EvenRows scratch;     // float32, for the item in progress
  EvenRows target;      // a row for each item or merging block: the scratch, or the gradient
  int slot = 0;         // counts the pass's sums
  bool scalar = false;  // summed over the columns too
};

struct Pass {
  Walk walk;
  int64_t width = 0;
  int64_t scratch_rows = 0;
  int sum_count = 0;
  // With too few scratch rows to cut segments, each is one item and its sum is the gradient.
  bool direct = false;
  // The last pass alone writes the activations' gradients, whose memory may hold a copy of an
  // input.
  bool last = false;
  // The teams of a block add their sums up, and write one row of partial sums between them.
  bool merges = false;
  EvenRows each_row[kShiftTerm + 1];  // for a parameter with a row for every token
  Sum sums[kTermCount];

  DITFUSE_SHARED bool wants(Term term) const {
    return sums[term].target.present() || (term <= kShiftTerm && each_row[term].present());
  }

  bool writes_each_row() const {
    return std::any_of(each_row, each_row + kShiftTerm + 1,
                       [](const EvenRows& rows) { return rows.present(); });
  }

  bool is_frozen() const { return sum_count == 0 && !writes_each_row(); }

  // Whether the packed kernels, which write their own dtype or float32, can write every target.
  bool writes_only(DType dtype) const {
    const auto fits = [&](const EvenRows& target) {
      return target.dtype == dtype || target.dtype == DType::kFloat32;
    };
    return std::all_of(each_row, each_row + kShiftTerm + 1, fits) &&
           std::all_of(sums, sums + kTermCount, [&](const Sum& sum) { return fits(sum.target); });
  }

  // Cuts the segments into about as many items as there are teams to run at once.
  void cut_for(int64_t teams, int per_block = 1) {
    if (direct) return;
    if (sum_count > 0) teams = std::min(teams, scratch_rows);
    const int64_t even = teams / (int64_t{walk.segments} * walk.choices);
    const int64_t most = sum_count > 0 ? walk.most_chunks() : walk.length;
    walk.chunks = static_cast<uint32_t>(std::clamp<int64_t>(even, 1, most));
    // A block's teams must all be in one segment, for which an eighth of the teams may go.
    const uint32_t left_over = walk.chunks % per_block;
    merges = sum_count > 0 && per_block > 1 && left_over * 8 <= walk.chunks;
    if (merges) walk.chunks -= left_over;
    walk.by_chunks = Divisor::of(walk.chunks);
  }
};

}  // namespace ditfuse
