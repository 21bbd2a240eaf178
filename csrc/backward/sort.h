// The steps before and after the sort that orders a pass's rows by their group, which is the row of
// the parameter that they served: segment * choices + choice.
#pragma once

#include "backward/pass.h"
#include "common/modulation.h"
#include "common/stream.h"

namespace ditfuse {

// Writes each row's group.
struct SortKeys {
  Walk walk;
  RowIndex index;
  int32_t* keys;

  static std::string name() { return "sort_keys"; }
  DITFUSE_SHARED uint32_t count() const { return walk.segments * walk.length; }

  DITFUSE_SHARED void operator()(uint32_t number) const {
    const uint32_t segment = number / walk.length;
    const int64_t row = walk.starts.offset(segment) + walk.steps.offset(number % walk.length);
    const int choice = Walk::choice_for(index.pick(static_cast<uint32_t>(row)));
    keys[row] = static_cast<int32_t>(segment * walk.choices + choice);
  }
};

// Finds where each group begins among the sorted keys, and where the last one ends.
struct GroupBounds {
  const int32_t* keys;
  uint32_t rows;
  uint32_t groups;
  uint32_t* bounds;

  static std::string name() { return "group_bounds"; }
  DITFUSE_SHARED uint32_t count() const { return groups + 1; }

  DITFUSE_SHARED void operator()(uint32_t group) const {
    uint32_t low = 0, high = rows;
    while (low < high) {
      const uint32_t middle = (low + high) / 2;
      if (static_cast<uint32_t>(keys[middle]) < group) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    bounds[group] = low;
  }
};

void run_cpu(const SortKeys& step);
void run_cpu(const GroupBounds& step);
void run_cuda(const SortKeys& step, const Stream& stream);
void run_cuda(const GroupBounds& step, const Stream& stream);

}  // namespace ditfuse
