// The CPU tile: a run of neighbouring columns, widened into an array that stays in the cache.
// The interface is described in tile.h.
#pragma once

#include <algorithm>
#include <type_traits>

#include "common/long_floats.h"
#include "common/tile.h"

namespace ditfuse {

void widen_run(const Span& from, float* to, int count);
void narrow_run(const float* from, const Span& to, int count);

// Several short tiles fit in L1. A long one holds a model's whole row, which a norm then widens
// once and not for every sweep.
inline constexpr int kShortTile = 512;
inline constexpr int kLongTile = LongFloats::kSize;

// Aligned, so that no vector straddles two cache lines. A copy ends where the row does.
struct alignas(64) ShortFloats : Floats<kShortTile> {
  int count = kShortTile;

  ShortFloats() = default;
  ShortFloats(const ShortFloats& other) { *this = other; }
  ShortFloats& operator=(const ShortFloats& other) {
    count = other.count;
    std::copy_n(other.values, count, values);
    return *this;
  }

  float* data() { return values; }
  const float* data() const { return values; }
};

template <int kColumns>
class CpuTile {
 public:
  static_assert(kColumns == kShortTile || kColumns == kLongTile);
  static constexpr int kSize = kColumns;
  using Values = std::conditional_t<kSize == kShortTile, ShortFloats, LongFloats>;

  CpuTile(int64_t begin, int64_t width)
      : begin_(begin), count_(static_cast<int>(std::min<int64_t>(width - begin, kSize))) {}

  int64_t column(int i) const { return begin_ + i; }

  Values fetch(const Span& span) const {
    Values values;
    if constexpr (kSize == kShortTile) values.count = count_;
    widen_run(span.from(begin_), values.data(), count_);
    return values;
  }

  void store(const Span& span, const Values& values) const {
    narrow_run(values.data(), span.from(begin_), count_);
  }

  void write(const Span& span, const Values& values) const { store(span, values); }
  void prefetch(const Span&, int) const {}

  template <class F>
  void update(const Span& span, F&& f) const {
    float* __restrict const values = reinterpret_cast<float*>(span.data) + begin_;
    each([&](int i) { values[i] = f(i, values[i]); });
  }

  template <class F>
  void visit(const Span& span, F&& f) const {
    f(fetch(span));
  }

  template <class F>
  void each(F&& f) const {
    const int count = count_;
    for (int i = 0; i < count; ++i) f(i);
  }

  // In short runs, which keeps the error independent of the tile's size.
  template <class F>
  double sum(F&& f) const {
    double total = 0.0;
    for (int i = 0; i < count_; i += kShortTile) {
      total += sum_run(i, std::min(i + kShortTile, count_), f);
    }
    return total;
  }

 private:
  // Separate partial sums let the compiler vectorise without reordering anything itself.
  template <class F>
  static float sum_run(int i, int end, F& f) {
    constexpr int kParts = 32;
    float parts[kParts] = {};
    for (; i + kParts <= end; i += kParts) {
      for (int part = 0; part < kParts; ++part) parts[part] = f(i + part, parts[part]);
    }
    for (int part = 0; i + part < end; ++part) parts[part] = f(i + part, parts[part]);
    for (int part = 0; part < 8; ++part) {
      parts[part] = (parts[part] + parts[part + 8]) + (parts[part + 16] + parts[part + 24]);
    }
    return ((parts[0] + parts[4]) + (parts[1] + parts[5])) +
           ((parts[2] + parts[6]) + (parts[3] + parts[7]));
  }

  int64_t begin_;
  int count_;
};

}  // namespace ditfuse
