// The CPU tile: consecutive columns, converted into a float32 array that stays in the cache. The
// interface is described in tile.h.
#pragma once

#include <algorithm>
#include <type_traits>

#include "common/fp8.h"
#include "common/long_floats.h"
#include "common/tile.h"

namespace ditfuse {

void load_floats(const Span& from, float* to, int count);
void store_floats(const float* from, const Span& to, int count);
void round_floats(DType dtype, float* values, int count);
void store_fp8s(const float* from, char* to, int count);
// NaN if any value is.
float largest_magnitude(const float* values, int count);

// Several short tiles fit in L1. A long tile holds the whole row of any common model, so that a
// norm converts the row once instead of in every sweep.
inline constexpr int kShortTile = 512;
inline constexpr int kLongTile = LongFloats::kSize;

// Aligned, so that no vector straddles two cache lines. Copying it copies only the `count` values
// in use, which matters for narrow rows.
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

// Contiguous elements, converted as they are read.
template <class T>
struct InPlace {
  const T* elements;

  float operator[](int i) const { return to_float(elements[i]); }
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
  bool starts_row() const { return begin_ == 0; }

  Values load(const Span& span) const {
    Values values;
    if constexpr (kSize == kShortTile) values.count = count_;
    load_floats(span.from(begin_), values.data(), count_);
    return values;
  }

  void store(const Span& span, const Values& values) const {
    store_floats(values.data(), span.from(begin_), count_);
  }

  void store_gradient(const Span& span, const Values& values) const { store(span, values); }
  void prefetch_l1(const Span&, int) const {}

  void round(DType dtype, Values& values) const { round_floats(dtype, values.data(), count_); }

  float largest_rounded(DType dtype, const Values& values) const {
    // Rounding keeps the order, so only the maximum is rounded.
    return round_to(dtype, largest_magnitude(values.data(), count_));
  }

  void store_fp8(char* row, const Values& values) const {
    store_fp8s(values.data(), row + begin_, count_);
  }

  template <class F>
  void update(const Span& span, F&& f) const {
    float* __restrict const values = reinterpret_cast<float*>(span.data) + begin_;
    each([&](int i) { values[i] = f(i, values[i]); });
  }

  // The commonest parameters are read where they lie, which saves a pass over the tile. Float16 is
  // left to `load`, whose intrinsics convert it faster than the compiler's code would.
  template <class F>
  void load_parameter(const Span& span, F&& f) const {
    if (span.dtype == DType::kBFloat16 && span.stride == sizeof(BFloat16)) {
      f(InPlace<BFloat16>{reinterpret_cast<const BFloat16*>(span.data) + begin_});
    } else if (span.dtype == DType::kFloat32 && span.stride == sizeof(float)) {
      f(InPlace<float>{reinterpret_cast<const float*>(span.data) + begin_});
    } else {
      f(load(span));
    }
  }

  template <class F>
  void each(F&& f) const {
    const int count = count_;
    for (int i = 0; i < count; ++i) f(i);
  }

  // Runs of kShortTile are reduced in float32 and combined in float64, so that a sum's error does
  // not grow with the tile's size.
  template <class Op, class F>
  double reduce(Op op, F&& f) const {
    double total = Op::kIdentity;
    for (int i = 0; i < count_; i += kShortTile) {
      total = op(total, reduce_run(op, i, std::min(i + kShortTile, count_), f));
    }
    return total;
  }

 private:
  // The compiler may not reorder floating-point additions, so it can vectorise this loop only
  // because the partial results are kept apart.
  template <class Op, class F>
  static float reduce_run(Op op, int i, int end, F& f) {
    constexpr int kParts = 32;
    float parts[kParts];
    std::fill_n(parts, kParts, Op::kIdentity);
    for (; i + kParts <= end; i += kParts) {
      for (int part = 0; part < kParts; ++part) parts[part] = f(i + part, parts[part]);
    }
    for (int part = 0; i + part < end; ++part) parts[part] = f(i + part, parts[part]);
    for (int part = 0; part < 8; ++part) {
      parts[part] = op(op(parts[part], parts[part + 8]), op(parts[part + 16], parts[part + 24]));
    }
    return op(op(op(parts[0], parts[4]), op(parts[1], parts[5])),
              op(op(parts[2], parts[6]), op(parts[3], parts[7])));
  }

  int64_t begin_;
  int count_;
};

}  // namespace ditfuse
