// The steps before and after the sort that orders a pass's rows by their key (see RowSchedule). The
// sort itself is PyTorch's, which binding/passes.cpp calls.
#pragma once

#include "common/row_index.h"
#include "common/stream.h"
#include "engines/backward/pass.h"

namespace ditfuse {

// Writes each row's key.
struct SortKeys {
  RowSchedule schedule;
  RowIndex index;
  int32_t* keys;

  static std::string name() { return "sort_keys"; }
  DITFUSE_HOST_DEVICE uint32_t count() const { return schedule.segments * schedule.length; }

  DITFUSE_HOST_DEVICE void operator()(uint32_t number) const {
    const uint32_t segment = number / schedule.length;
    const int64_t row =
        schedule.starts.offset(segment) + schedule.steps.offset(number % schedule.length);
    const int choice = RowSchedule::clamp_choice(index.choice(static_cast<uint32_t>(row)));
    keys[row] = static_cast<int32_t>(segment * schedule.choices + choice);
  }
};

// Finds by binary search where each group of equal keys begins in the sorted array, and where the
// last one ends.
struct GroupBounds {
  const int32_t* keys;
  uint32_t rows;
  uint32_t key_count;
  uint32_t* bounds;

  static std::string name() { return "group_bounds"; }
  DITFUSE_HOST_DEVICE uint32_t count() const { return key_count + 1; }

  DITFUSE_HOST_DEVICE void operator()(uint32_t key) const {
    uint32_t low = 0, high = rows;
    while (low < high) {
      const uint32_t middle = (low + high) / 2;
      if (static_cast<uint32_t>(keys[middle]) < key) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    bounds[key] = low;
  }
};

void run_cpu(const SortKeys& step);
void run_cpu(const GroupBounds& step);
void run_cuda(const SortKeys& step, const Stream& stream);
void run_cuda(const GroupBounds& step, const Stream& stream);

}  // namespace ditfuse
