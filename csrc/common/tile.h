// A tile is the part of a row that one thread works on at a time. Ops are written once against
// this interface, which PackedTile and StridedTile (CUDA) and CpuTile implement:
//
//   Values              float32 storage for one value a column
//   fetch(span)         starts reading an activation; the result is indexed like Values
//   fetch_to_keep(span) the same for an activation that is fetched again soon
//   visit(span, f)      reads a parameter of any dtype, and calls f with its values
//   prefetch(span)      a hint that the span is visited later
//   request(span)       a hint that the span is fetched soon; for packed tiles alone
//   store(span, values) rounds and writes an activation
//   write(span, values) the same for new rows that may be float32 instead
//   each(f)             calls f(i) for every index; columns past the row's end hold harmless values
//   sum(f)              folds total = f(i, total) over the row's own columns, in a fixed order
//   column(i)           the column of index i
#pragma once

#include "common/operand.h"

namespace ditfuse {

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

// Rounds in place, for ops that must round where eager PyTorch does.
template <class Tile>
DITFUSE_SHARED void round_to(DType dtype, const Tile& tile, typename Tile::Values& values) {
  with_float_type(dtype, [&](auto type) {
    tile.each([&](int i) { values[i] = widen(narrow<decltype(type)>(values[i])); });
  });
}

}  // namespace ditfuse
