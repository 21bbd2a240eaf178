// The CUDA tiles. `lanes` threads share a run of columns that starts at `begin`, and take turns
// within it so that their accesses coalesce. The interface is described in tile.h.
#pragma once

#include <string>

#include "common/pack.cuh"
#include "common/tile.h"

namespace ditfuse {

// Which columns a thread holds: kRuns runs of kRun neighbours. With kGroup, only that many lanes
// take turns, on a stretch of their own, so that the compiler knows the distance between runs.
template <int kRun, int kRuns, int kGroup = 0>
class TileShape {
 public:
  static constexpr int kSize = kRun * kRuns;
  using Values = Floats<kSize>;

  DITFUSE_DEVICE TileShape(int64_t begin, int64_t width, int lane, int lanes)
      : first_(begin + (lane + (lane & -kGroup) * (kRuns - 1)) * kRun),
        pitch_((kGroup ? kGroup : lanes) * kRun),
        remaining_(static_cast<int>(min(width - first_, int64_t{1} << 30))) {}

  // Has the compiler work the shape out here, and not at its first use. For widths below 2^31.
  DITFUSE_DEVICE void settle() {
    int first = static_cast<int>(first_);
    asm volatile("" : "+r"(first), "+r"(remaining_));
    first_ = first;
  }

  DITFUSE_DEVICE int64_t column(int i) const { return first_ + (i / kRun * pitch_ + i % kRun); }

  template <class F>
  DITFUSE_DEVICE void each(F&& f) const {
    DITFUSE_UNROLL
    for (int i = 0; i < kSize; ++i) f(i);
  }

  template <class F>
  DITFUSE_DEVICE float sum(F&& f) const {
    float total = 0.0f;
    DITFUSE_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      float part = kRun == 1 ? total : 0.0f;
      DITFUSE_UNROLL
      for (int i = 0; i < kRun; ++i) part = f(run * kRun + i, part);
      if (holds(run)) total = kRun == 1 ? part : total + part;
    }
    return total;
  }

 protected:
  DITFUSE_DEVICE bool holds(int run) const { return run * pitch_ < remaining_; }

  // Calls f(run, address) for the runs within the row.
  template <class F>
  DITFUSE_DEVICE void each_address(char* data, int64_t step, F&& f) const {
    char* address = data + first_ * step;
    const int64_t pitch = pitch_ * step;
    DITFUSE_UNROLL
    for (int run = 0; run < kRuns; ++run, address += pitch) {
      // Keeps one running address in registers, where the compiler would keep one for each run.
      if constexpr (kGroup == 0) asm volatile("" : "+l"(address));
      __builtin_assume(__isGlobal(address));
      if (holds(run)) f(run, address);
    }
  }

 private:
  int64_t first_;
  int pitch_;
  int remaining_;
};

// For operands that pass `packable`: kPacks vectors of kCount elements of type T.
template <class T, int kCount, int kPacks>
class PackedTile : public TileShape<kCount, kPacks> {
  using Shape = TileShape<kCount, kPacks>;

 public:
  using Shape::Shape;
  using Element = T;
  template <class U>
  using FetchedAs = Packs<U, kCount, kPacks>;
  using Fetched = FetchedAs<T>;
  static constexpr int kVectors = kPacks;
  static constexpr int kPrefetchWords = kMostPrefetches * kPacks;

  static std::string name() {
    return std::string(info(kDTypeOf<T>).name) + "/" + std::to_string(kPacks) + "x" +
           std::to_string(kCount * sizeof(T)) + "B";
  }

  template <class U = T>
  DITFUSE_DEVICE FetchedAs<U> fetch(const Span& span) const {
    FetchedAs<U> result;
    this->each_address(span.data, sizeof(U), [&](int pack, const char* address) {
      result.packs[pack].template load<Caching::kUsual>(address);
    });
    return result;
  }

  // The branch is uniform, and saves compiling a kernel for each mix of dtypes.
  template <class F>
  DITFUSE_DEVICE void visit(const Span& span, F&& f) const {
    if (sizeof(T) == 2 && span.step == sizeof(T)) {
      f(fetch(span));
    } else if (span.step == 0) {
      f(Repeated{load_float(span.data, span.dtype)});
    } else {
      f(fetch<float>(span));
    }
  }

  DITFUSE_DEVICE void prefetch(const Span& span, int number) const {
    if (span.step == 0) return;
    this->each_address(span.data, static_cast<int>(span.step), [&](int pack, const char* address) {
      prefetch_sector(address, number * kPacks + pack, kPrefetchWords);
    });
  }

  DITFUSE_DEVICE void store(const Span& span, const typename Shape::Values& values) const {
    this->each_address(span.data, sizeof(T), [&](int pack, char* address) {
      Pack<T, kCount>::store(address, values.values + pack * kCount);
    });
  }

  DITFUSE_DEVICE void write(const Span& span, const typename Shape::Values& values) const {
    if (std::is_same_v<T, float> || span.dtype != DType::kFloat32) return store(span, values);
    this->each_address(span.data, sizeof(float), [&](int pack, char* address) {
      DITFUSE_UNROLL
      for (int i = 0; i < kCount; i += 4) {
        Pack<float, 4>::store(address + i * sizeof(float), values.values + pack * kCount + i);
      }
    });
  }

  DITFUSE_DEVICE void request(const Span& span) const {
    this->each_address(span.data, sizeof(T),
                       [](int, const char* address) { request_line(address); });
  }
};

// Calls f with a null pointer to the tile of `packs` whole vectors, if that is among kChoices.
template <int... kChoices, class F>
void with_packed_tile(DType dtype, int packs, F&& f) {
  with_float_type(dtype, [&](auto type) {
    using T = decltype(type);
    ((packs == kChoices ? f(static_cast<PackedTile<T, 16 / sizeof(T), kChoices>*>(nullptr))
                        : void()),
     ...);
  });
}

// For any width, alignment and mix of dtypes: kCount single elements. With kGroup the operands must
// pass `packable` for single elements; without it they may have any strides.
template <int kCount, int kGroup = 0>
class ElementTile : public TileShape<1, kCount, kGroup> {
  using Shape = TileShape<1, kCount, kGroup>;

  template <class T, class F>
  DITFUSE_DEVICE void each_element(const Span& span, F&& f) const {
    this->each_address(span.data, kGroup ? sizeof(T) : span.step, f);
  }

 public:
  using Shape::Shape;
  static constexpr int kPrefetchWords = 0;

  static std::string name() {
    return kGroup ? "dense/" + std::to_string(kGroup) + "x" + std::to_string(kCount) : "strided";
  }

  DITFUSE_DEVICE Floats<kCount> fetch(const Span& span) const {
    Floats<kCount> values = {};
    if (span.dtype == DType::kFloat32) {
      each_element<float>(span, [&](int i, const char* from) { values[i] = load<float>(from); });
      return values;
    }
    uint32_t bits[kCount] = {};
    each_element<Half>(span, [&](int i, const char* from) {
      asm volatile("ld.global.u16 %0, [%1];" : "=r"(bits[i]) : "l"(from));
    });
    if (span.dtype == DType::kBFloat16) {
      this->each([&](int i) { values[i] = __uint_as_float(bits[i] << 16); });
    } else {
      this->each([&](int i) { values[i] = widen(Half{static_cast<uint16_t>(bits[i])}); });
    }
    return values;
  }

  DITFUSE_DEVICE void prefetch(const Span&, int) const {}

  template <class F>
  DITFUSE_DEVICE void visit(const Span& span, F&& f) const {
    if (kGroup && span.step == 0) return f(Repeated{load_float(span.data, span.dtype)});
    f(fetch(span));
  }

  DITFUSE_DEVICE void store(const Span& span, const Floats<kCount>& values) const {
    with_float_type(span.dtype, [&](auto type) {
      using T = decltype(type);
      each_element<T>(span,
                      [&](int i, char* to) { *reinterpret_cast<T*>(to) = narrow<T>(values[i]); });
    });
  }

  DITFUSE_DEVICE void write(const Span& span, const Floats<kCount>& values) const {
    store(span, values);
  }

  template <class F>
  DITFUSE_DEVICE void update(const Span& span, F&& f) const {
    auto values = fetch(span);
    this->each([&](int i) { values[i] = f(i, values[i]); });
    store(span, values);
  }
};

}  // namespace ditfuse
