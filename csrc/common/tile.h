// A tile is the set of columns of one row that one thread works on at a time. An op is written once
// against this interface, which PackedTile and ElementTile (CUDA) and CpuTile implement:
//
//   Values                   an array of one float32 for each of the tile's columns
//   column(i)                the column that index i stands for
//   starts_row()             whether the tile holds column 0, as one tile of each row does
//   each(f)                  calls f(i) for every index. On CUDA that includes columns past the
//                            row's end, which load as 0 and are never stored or reduced.
//   reduce(op, f)            folds partial = f(i, partial) over the columns, in a fixed order, and
//                            combines the partial results with op (see reduce.h)
//   load(span)               starts loading an activation; the result is indexed like Values
//   load_parameter(span, f)  loads a parameter, which may have another dtype or be one value a row,
//                            and calls f with its values
//   store(span, values)      rounds and stores an activation
//   store_gradient(span, values)  the same for a contiguous row that may be float32 instead
//   round(dtype, values)     gives the values that storing them as an activation would leave
//   largest_rounded(dtype, values)  the largest magnitude among those
//   store_fp8(row, values)   rounds to FP8, and stores into a contiguous row
//   update(span, f)          replaces contiguous float32 values by f(i, value); not in PackedTile
//   prefetch_l1(span, n)     hints that load_parameter(span) comes later. A row may give
//                            kMaxL1Prefetches such hints, numbered by n. For the row engine only.
//   prefetch_l2(span)        hints that load(span) comes soon; only in PackedTile
#pragma once

#include "common/packable.h"
#include "common/reduce.h"

namespace ditfuse {

inline constexpr int kMaxL1Prefetches = 2;

template <int kSize>
struct Floats {
  float values[kSize];

  DITFUSE_HOST_DEVICE float& operator[](int i) { return values[i]; }
  DITFUSE_HOST_DEVICE float operator[](int i) const { return values[i]; }
  DITFUSE_HOST_DEVICE void keep_packed() {}  // see Pack::keep_packed
};

// The same value at every index.
struct Broadcast {
  float value;

  DITFUSE_HOST_DEVICE float operator[](int) const { return value; }
};

// Computes each value when it is read, so that no registers hold the whole array.
template <class F>
struct Lazy {
  F f;

  DITFUSE_HOST_DEVICE float operator[](int i) const { return f(i); }
};

// `round`, for a tile that learns its dtype only at run time.
template <class Tile>
DITFUSE_HOST_DEVICE void round_values(const Tile& tile, DType dtype,
                                      typename Tile::Values& values) {
  with_float_type(dtype, [&](auto type) {
    tile.each([&](int i) { values[i] = to_float(from_float<decltype(type)>(values[i])); });
  });
}

// `largest_rounded`, for such a tile. Rounding keeps the order, so only the maximum is rounded.
template <class Tile>
DITFUSE_HOST_DEVICE float round_largest(const Tile& tile, DType dtype,
                                        const typename Tile::Values& values) {
  const auto fold = [&](int i, float partial) { return Max{}(partial, fabsf(values[i])); };
  return round_to(dtype, static_cast<float>(tile.reduce(Max{}, fold)));
}

}  // namespace ditfuse
