// The tile of the AVX2 kernels: 32 columns of a dense row, which stay in registers from the loads
// to the store. A dtype is a branch that always goes the same way, so any mix of dtypes runs.
#pragma once

#include <algorithm>

#include "common/cpu.h"
#include "common/lane_dtypes_cpu.h"
#include "common/tile_cpu.h"

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {

// Whether the columns of all these operands are contiguous. Absent ones are ignored.
template <class... Operands>
bool are_dense(const Operands&... operands) {
  return ((!operands.present() || operands.is_dense(operands.dtype)) && ...);
}

// `count`, rounded up to whole tiles.
inline int64_t padded(int64_t count) { return ceil_div(count, kLanes) * kLanes; }

// A row with contiguous columns, which may be absent.
struct DenseRow {
  char* data = nullptr;
  DType dtype = DType::kFloat32;

  bool present() const { return data != nullptr; }
  int size() const { return dtype == DType::kFloat32 ? 4 : 2; }
  Span span() const { return {data, size(), dtype}; }
  DenseRow from(int64_t column) const { return {data + column * size(), dtype}; }
};

inline DenseRow dense_row(const Span& span) { return {span.data, span.dtype}; }
inline DenseRow dense_row(float* values) { return {reinterpret_cast<char*>(values)}; }

template <class Rows>
inline DenseRow dense_row(const Rows& rows, uint32_t row) {
  return rows.present() ? dense_row(rows.row(row)) : DenseRow{};
}

struct WholeTile {
  int64_t begin;

  Lanes load(const DenseRow& row) const {
    if (row.dtype == DType::kBFloat16) return load_lanes(at<BFloat16>(row));
    if (row.dtype == DType::kFloat32) return load_lanes(at<float>(row));
    return load_lanes(at<Half>(row));
  }

  void store(const DenseRow& row, const Lanes& values) const {
    if (row.dtype == DType::kBFloat16) return store_lanes(at<BFloat16>(row), values);
    if (row.dtype == DType::kFloat32) return store_lanes(at<float>(row), values);
    store_lanes(at<Half>(row), values);
  }

  // Asks for these columns of a row that is used later, so that memory is busy during arithmetic.
  void prefetch(const DenseRow& row) const {
    if (!row.present()) return;
    // GCC deletes the calls of a function that only prefetches, unless it has another effect.
    asm volatile("");
    if (row.dtype != DType::kFloat32) return __builtin_prefetch(at<Half>(row), 0, 2);
    __builtin_prefetch(at<float>(row), 0, 2);
    __builtin_prefetch(at<float>(row) + kLanes / 2, 0, 2);
  }

  // The two tiles that hold columns 2 * i and 2 * i + 1, for each column i of this one.
  Pair<WholeTile> doubled() const { return {{2 * begin}, {2 * begin + kLanes}}; }

  // `updated` in the tile's columns, and `old` in any lanes past the row's end.
  Lanes select(const Lanes& updated, const Lanes&) const { return updated; }

 private:
  template <class T>
  T* at(const DenseRow& row) const {
    return reinterpret_cast<T*>(row.data) + begin;
  }
};

// The last columns of a row. The other lanes load as 0.
struct PartialTile {
  int64_t begin;
  int count;

  // These two stay out of line, because a kernel has many calls of each.
  [[gnu::noinline]] Lanes load(const DenseRow& row) const {
    const char* const from = row.from(begin).data;
    if (row.dtype == DType::kBFloat16)
      return load_first_lanes(reinterpret_cast<const BFloat16*>(from), count);
    if (row.dtype == DType::kFloat32)
      return load_first_lanes(reinterpret_cast<const float*>(from), count);
    return load_first_lanes(reinterpret_cast<const Half*>(from), count);
  }

  [[gnu::noinline]] void store(const DenseRow& row, const Lanes& values) const {
    char* const to = row.from(begin).data;
    if (row.dtype == DType::kBFloat16)
      return store_first_lanes(reinterpret_cast<BFloat16*>(to), values, count);
    if (row.dtype == DType::kFloat32)
      return store_first_lanes(reinterpret_cast<float*>(to), values, count);
    store_first_lanes(reinterpret_cast<Half*>(to), values, count);
  }

  void prefetch(const DenseRow&) const {}

  Pair<PartialTile> doubled() const {
    const int first = std::min(2 * count, kLanes);
    return {{2 * begin, first}, {2 * begin + first, 2 * count - first}};
  }

  Lanes select(const Lanes& updated, const Lanes& old) const {
    return where(lane_numbers() < broadcast(static_cast<float>(count)), updated, old);
  }
};

// Calls f(tile) for the columns from `begin` to `end`.
template <class F>
inline void each_tile(int64_t begin, int64_t end, F&& f) {
  for (; begin + kLanes <= end; begin += kLanes) f(WholeTile{begin});
  if (begin < end) f(PartialTile{begin, static_cast<int>(end - begin)});
}

// A row of float32 that is kept between sweeps. It has room for whole tiles.
class KeptRow {
 public:
  static constexpr int kMaxWidth = LongFloats::kSize;
  static_assert(kMaxWidth % kLanes == 0);

  explicit KeptRow(LongFloats& buffer) : values_(buffer.data()) {}

  KeptRow from(int64_t column) const {
    KeptRow later = *this;
    later.values_ += column;
    return later;
  }

  template <class Tile>
  Lanes operator[](const Tile& tile) const {
    return load_lanes(values_ + tile.begin);
  }

  template <class Tile>
  void keep(const Tile& tile, const Lanes& values) const {
    store_lanes(values_ + tile.begin, values);
  }

 private:
  float* values_;
};

// Folds partial = f(tile, partial) over a row. The order is that of CpuTile::reduce, so the sum has
// the same bits.
template <class F>
inline double sum_row(int64_t width, F&& f) {
  double total = 0.0;
  for (int64_t begin = 0; begin < width; begin += kShortTile) {
    Lanes partial = broadcast(0.0f);
    each_tile(begin, std::min<int64_t>(begin + kShortTile, width),
              [&](const auto& tile) { partial = tile.select(f(tile, partial), partial); });
    total += sum_lanes(partial);
  }
  return total;
}

// The same for two sums in one sweep, over the columns from `first` to `last`.
template <class F>
inline Pair<double> sum_row_twice(int64_t first, int64_t last, F&& f) {
  Pair<double> totals{0.0, 0.0};
  for (int64_t begin = first; begin < last; begin += kShortTile) {
    Pair<Lanes> partial{broadcast(0.0f), broadcast(0.0f)};
    each_tile(begin, std::min<int64_t>(begin + kShortTile, last), [&](const auto& tile) {
      const Pair<Lanes> updated = f(tile, partial);
      partial.first = tile.select(updated.first, partial.first);
      partial.second = tile.select(updated.second, partial.second);
    });
    totals = {totals.first + sum_lanes(partial.first), totals.second + sum_lanes(partial.second)};
  }
  return totals;
}

// Calls f(row, begin, end) in parallel, for runs of columns that cover a matrix. A few long rows
// still give every thread some work.
template <class F>
inline void each_run(int64_t rows, int64_t width, const F& f) {
  constexpr int64_t kRun = 16384;
  const int64_t runs = ceil_div(width, kRun);
  parallel_ranges(rows * runs, std::min(width, kRun), [&](int64_t first, int64_t last) {
    auto row = static_cast<uint32_t>(first / runs);
    int64_t begin = first % runs * kRun;
    for (int64_t item = first; item < last; ++item) {
      const int64_t end = std::min(begin + kRun, width);
      f(row, begin, end);
      row += end == width;
      begin = end == width ? 0 : end;
    }
  });
}

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
