// The CPU tile: a run of neighbouring columns, widened into an array that stays in L1.
// The interface is described in tile.h.
#pragma once

#include <algorithm>

#include "common/tile.h"

namespace ditfuse {

class CpuTile {
 public:
  static constexpr int kSize = 512;
  using Values = Floats<kSize>;

  CpuTile(int64_t begin, int64_t width)
      : begin_(begin), count_(static_cast<int>(std::min<int64_t>(width - begin, kSize))) {}

  int64_t column(int i) const { return begin_ + i; }

  Values fetch(const Span& span) const;
  Values fetch_once(const Span& span) const { return fetch(span); }
  void store(const Span& span, const Values& values) const;
  void write(const Span& span, const Values& values) const { store(span, values); }
  void prefetch(const Span&, int) const {}

  template <class F>
  void visit(const Span& span, F&& f) const {
    f(fetch(span));
  }

  template <class F>
  void each(F&& f) const {
    const int count = count_;
    for (int i = 0; i < count; ++i) f(i);
  }

  // Separate partial sums let the compiler vectorise without reordering anything itself.
  template <class F>
  float sum(F&& f) const {
    constexpr int kParts = 32;
    float parts[kParts] = {};
    int i = 0;
    for (; i + kParts <= count_; i += kParts) {
      for (int part = 0; part < kParts; ++part) parts[part] = f(i + part, parts[part]);
    }
    for (int part = 0; i + part < count_; ++part) parts[part] = f(i + part, parts[part]);
    for (int part = 0; part < 8; ++part) {
      parts[part] = (parts[part] + parts[part + 8]) + (parts[part + 16] + parts[part + 24]);
    }
    return ((parts[0] + parts[4]) + (parts[1] + parts[5])) +
           ((parts[2] + parts[6]) + (parts[3] + parts[7]));
  }

 private:
  int64_t begin_;
  int count_;
};

}  // namespace ditfuse
