// The CUDA tiles. The interface is described in tile.h.
#pragma once

#include <string>

#include "common/fp8.h"
#include "common/pack.cuh"
#include "common/prefetch.cuh"
#include "common/tile.h"

namespace ditfuse {

// Which columns a thread holds: kRuns runs of kRun consecutive columns. `threads` threads share the
// columns from `begin` on, and `rank` is this thread's number among them. Consecutive threads take
// consecutive runs, so that their accesses coalesce.
//
// With a kGroupSize, the threads are split into sets of that size, and each set interleaves over
// its own kGroupSize * kSize columns. The distance between a thread's runs is then a compile-time
// constant, and goes into the load instruction as an immediate offset.
template <int kRun, int kRuns, int kGroupSize = 0>
class TileShape {
 public:
  static constexpr int kSize = kRun * kRuns;
  using Values = Floats<kSize>;

  // rank & -kGroupSize is the first rank in the thread's set, or 0 when there are no sets.
  DITFUSE_DEVICE TileShape(int64_t begin, int64_t width, int rank, int threads)
      : first_(begin + (rank + (rank & -kGroupSize) * (kRuns - 1)) * kRun),
        pitch_((kGroupSize ? kGroupSize : threads) * kRun),
        remaining_(static_cast<int>(min(width - first_, int64_t{1} << 30))) {}

  // Forces the compiler to compute the shape here instead of at its first use (see `precomputed` in
  // launch.cuh). The width must be below 2^31.
  DITFUSE_DEVICE void precompute() {
    int first = static_cast<int>(first_);
    asm volatile("" : "+r"(first), "+r"(remaining_));
    first_ = first;
  }

  DITFUSE_DEVICE int64_t column(int i) const { return first_ + (i / kRun * pitch_ + i % kRun); }
  DITFUSE_DEVICE bool holds(int run) const { return run * pitch_ < remaining_; }
  DITFUSE_DEVICE bool starts_row() const { return first_ == 0 && holds(0); }

  template <class F>
  DITFUSE_DEVICE void each(F&& f) const {
    DITFUSE_UNROLL
    for (int i = 0; i < kSize; ++i) f(i);
  }

  template <class Op, class F>
  DITFUSE_DEVICE float reduce(Op op, F&& f) const {
    float total = Op::kIdentity;
    DITFUSE_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      float part = kRun == 1 ? total : Op::kIdentity;
      DITFUSE_UNROLL
      for (int i = 0; i < kRun; ++i) part = f(run * kRun + i, part);
      if (holds(run)) total = kRun == 1 ? part : op(total, part);
    }
    return total;
  }

 protected:
  // Calls f(run, address) for the runs within the row.
  template <class F>
  DITFUSE_DEVICE void each_address(char* data, int64_t stride, F&& f) const {
    char* address = data + first_ * stride;
    const int64_t pitch = pitch_ * stride;
    DITFUSE_UNROLL
    for (int run = 0; run < kRuns; ++run, address += pitch) {
      // The empty asm keeps one running address in registers. Without it the compiler keeps an
      // address for each run.
      if constexpr (kGroupSize == 0) asm volatile("" : "+l"(address));
      __builtin_assume(__isGlobal(address));
      if (holds(run)) f(run, address);
    }
  }

 private:
  int64_t first_;
  int pitch_;
  int remaining_;
};

// kPacks vectors of kCount elements of type T. The operands must pass packable(kCount).
template <class T, int kCount, int kPacks>
class PackedTile : public TileShape<kCount, kPacks> {
  using Shape = TileShape<kCount, kPacks>;

 public:
  using Shape::Shape;
  using Element = T;
  template <class U>
  using LoadedAs = Packs<U, kCount, kPacks>;
  using Loaded = LoadedAs<T>;
  static constexpr int kVectors = kPacks;
  static constexpr int kPrefetchWords = kMaxL1Prefetches * kPacks;

  static std::string name() {
    return std::string(info(kDTypeOf<T>).name) + "/" + std::to_string(kPacks) + "x" +
           std::to_string(kCount * sizeof(T)) + "B";
  }

  template <class U = T>
  DITFUSE_DEVICE LoadedAs<U> load(const Span& span) const {
    LoadedAs<U> result;
    reload(span, result);
    return result;
  }

  // The same into an earlier result, which saves clearing the columns past the row's end again.
  template <class U>
  DITFUSE_DEVICE void reload(const Span& span, Packs<U, kCount, kPacks>& result) const {
    this->each_address(span.data, sizeof(U), [&](int pack, const char* address) {
      result.packs[pack].template load<Caching::kDefault>(address);
    });
  }

  // The parameter's dtype is a run-time branch, which saves compiling a kernel for each mix of
  // dtypes. All threads take the same side of it.
  template <class F>
  DITFUSE_DEVICE void load_parameter(const Span& span, F&& f) const {
    if (sizeof(T) == 2 && span.stride == sizeof(T)) {
      f(load(span));
    } else if (span.stride == 0) {
      f(Broadcast{load_float(span.data, span.dtype)});
    } else {
      f(load<float>(span));
    }
  }

  DITFUSE_DEVICE void prefetch_l1(const Span& span, int number) const {
    if (span.stride == 0) return;
    this->each_address(span.data, static_cast<int>(span.stride),
                       [&](int pack, const char* address) {
                         prefetch_sector_l1(address, number * kPacks + pack, kPrefetchWords);
                       });
  }

  template <class U = T>
  DITFUSE_DEVICE void store(const Span& span, const typename Shape::Values& values) const {
    this->each_address(span.data, sizeof(U), [&](int pack, char* address) {
      Pack<U, kCount>::of(values.values + pack * kCount).store(address);
    });
  }

  DITFUSE_DEVICE void store_gradient(const Span& span, const typename Shape::Values& values) const {
    if (std::is_same_v<T, float> || span.dtype != DType::kFloat32) return store(span, values);
    this->each_address(span.data, sizeof(float), [&](int pack, char* address) {
      DITFUSE_UNROLL
      for (int i = 0; i < kCount; i += 4) {
        Pack<float, 4>::of(values.values + pack * kCount + i).store(address + i * sizeof(float));
      }
    });
  }

  DITFUSE_DEVICE void round(DType, typename Shape::Values& values) const {
    Loaded rounded;
    DITFUSE_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      rounded.packs[pack] = Pack<T, kCount>::of(values.values + pack * kCount);
    }
    this->each([&](int i) { values[i] = rounded[i]; });
  }

  // Rounded first, 16-bit values can be compared two at a time.
  DITFUSE_DEVICE float largest_rounded(DType, const typename Shape::Values& values) const {
    if constexpr (sizeof(T) == 2) {
      Pack<T, 2> largest;
      DITFUSE_UNROLL
      for (int pack = 0; pack < kPacks; ++pack) {
        const auto rounded = Pack<T, kCount>::of(values.values + pack * kCount);
        uint32_t word = largest.words[0];
        DITFUSE_UNROLL
        for (const uint32_t other : rounded.words) word = larger_magnitudes<T>(word, other);
        if (this->holds(pack)) largest.words[0] = word;
      }
      return Max{}(fabsf(largest[0]), fabsf(largest[1]));
    } else {
      return round_largest(*this, DType::kFloat32, values);
    }
  }

  // The row must be aligned to kCount bytes.
  DITFUSE_DEVICE void store_fp8(char* row, const typename Shape::Values& values) const {
    this->each_address(row, 1, [&](int pack, char* address) {
      Pack<uint8_t, kCount> bytes;
      DITFUSE_UNROLL
      for (int i = 0; i < kCount; i += 4) {
        bytes.words[i / 4] = to_fp8x4(values.values + pack * kCount + i);
      }
      bytes.store(address);
    });
  }

  DITFUSE_DEVICE void prefetch_l2(const Span& span) const {
    this->each_address(span.data, sizeof(T),
                       [](int, const char* address) { prefetch_line_l2(address); });
  }
};

// If `vectors` is among kChoices, calls f with a null pointer whose type is the tile of that many
// 16-byte vectors.
template <int... kChoices, class F>
void with_packed_tile(DType dtype, int vectors, F&& f) {
  with_float_type(dtype, [&](auto type) {
    using T = decltype(type);
    ((vectors == kChoices
          ? f(static_cast<PackedTile<T, kVectorBytes / sizeof(T), kChoices>*>(nullptr))
          : void()),
     ...);
  });
}

// kCount single elements, for any width, alignment and mix of dtypes. With a kGroupSize the
// operands must pass packable(1); without one they may have any strides.
template <int kCount, int kGroupSize = 0>
class ElementTile : public TileShape<1, kCount, kGroupSize> {
  using Shape = TileShape<1, kCount, kGroupSize>;

  template <class T, class F>
  DITFUSE_DEVICE void each_element(const Span& span, F&& f) const {
    this->each_address(span.data, kGroupSize ? sizeof(T) : span.stride, f);
  }

 public:
  using Shape::Shape;
  static constexpr int kPrefetchWords = 0;

  static std::string name() {
    return kGroupSize ? "dense/" + std::to_string(kGroupSize) + "x" + std::to_string(kCount)
                      : "strided";
  }

  DITFUSE_DEVICE Floats<kCount> load(const Span& span) const {
    Floats<kCount> values = {};
    if (span.dtype == DType::kFloat32) {
      each_element<float>(span, [&](int i, const char* from) { values[i] = load_as<float>(from); });
      return values;
    }
    uint32_t bits[kCount] = {};
    each_element<Half>(span, [&](int i, const char* from) {
      asm volatile("ld.global.u16 %0, [%1];" : "=r"(bits[i]) : "l"(from));
    });
    if (span.dtype == DType::kBFloat16) {
      this->each([&](int i) { values[i] = __uint_as_float(bits[i] << 16); });
    } else {
      this->each([&](int i) { values[i] = to_float(Half{static_cast<uint16_t>(bits[i])}); });
    }
    return values;
  }

  DITFUSE_DEVICE void prefetch_l1(const Span&, int) const {}

  template <class F>
  DITFUSE_DEVICE void load_parameter(const Span& span, F&& f) const {
    if (kGroupSize && span.stride == 0) return f(Broadcast{load_float(span.data, span.dtype)});
    f(load(span));
  }

  DITFUSE_DEVICE void store(const Span& span, const Floats<kCount>& values) const {
    with_float_type(span.dtype, [&](auto type) {
      using T = decltype(type);
      each_element<T>(
          span, [&](int i, char* to) { *reinterpret_cast<T*>(to) = from_float<T>(values[i]); });
    });
  }

  DITFUSE_DEVICE void store_gradient(const Span& span, const Floats<kCount>& values) const {
    store(span, values);
  }

  DITFUSE_DEVICE void round(DType dtype, Floats<kCount>& values) const {
    round_values(*this, dtype, values);
  }

  DITFUSE_DEVICE float largest_rounded(DType dtype, const Floats<kCount>& values) const {
    return round_largest(*this, dtype, values);
  }

  DITFUSE_DEVICE void store_fp8(char* row, const Floats<kCount>& values) const {
    uint32_t words[kCount / 4];
    DITFUSE_UNROLL
    for (int i = 0; i < kCount; i += 4) words[i / 4] = to_fp8x4(values.values + i);
    this->each_address(
        row, 1, [&](int i, char* to) { *to = static_cast<char>(words[i / 4] >> i % 4 * 8); });
  }

  template <class F>
  DITFUSE_DEVICE void update(const Span& span, F&& f) const {
    auto values = load(span);
    this->each([&](int i) { values[i] = f(i, values[i]); });
    store(span, values);
  }
};

}  // namespace ditfuse
