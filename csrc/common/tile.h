// A tile is the part of a row that one thread works on at a time. Ops are written once against
// this interface, which PackedTile and ElementTile (CUDA) and CpuTile implement:
//
//   Values              float32 storage for one value a column
//   fetch(span)         starts reading an activation; the result is indexed like Values
//   visit(span, f)      reads a parameter of any dtype, and calls f with its values
//   prefetch(span, n)   the row's n-th hint that a span is visited later; for the row engine alone
//   request(span)       a hint that the span is fetched soon; for packed tiles alone
//   store(span, values) rounds and writes an activation
//   write(span, values) the same for new rows that may be float32 instead
//   update(span, f)     replaces dense float32 values by f(i, value); not for packed tiles
//   each(f)             calls f(i) for every index; columns past the row's end hold harmless values
//   sum(f)              folds total = f(i, total) over the row's own columns, in a fixed order
//   column(i)           the column of index i
#pragma once

#include "common/operand.h"

namespace ditfuse {

inline constexpr int kMostPrefetches = 2;

template <int kSize>
struct Floats {
  float values[kSize];

  DITFUSE_SHARED float& operator[](int i) { return values[i]; }
  DITFUSE_SHARED float operator[](int i) const { return values[i]; }
  DITFUSE_SHARED void forget_widened() {}  // as Packs does
};

// One value, indexed like Values.
struct Repeated {
  float value;

  DITFUSE_SHARED float operator[](int) const { return value; }
};

// Indexed like Values, and computed as it is read.
template <class F>
struct Lazy {
  F f;

  DITFUSE_SHARED float operator[](int i) const { return f(i); }
};

}  // namespace ditfuse
