// A function's float32 result for every value of a 16-bit dtype. Looking one up takes less time
// than computing it, and gives the same bits. Activations use few exponents, so the part of the
// table that is read stays in the cache.
#pragma once

#include "common/lane_tile_cpu.h"

DITFUSE_BEGIN_AVX2
namespace ditfuse::avx2 {

class Table {
 public:
  template <class F>
  Table(DType dtype, const F& f) {
    // A table outlives the caller's settings, such as torch.set_flush_denormal.
    constexpr unsigned kDefaultSettings = _MM_MASK_MASK;
    const unsigned settings = _mm_getcsr();
    _mm_setcsr(kDefaultSettings);
    fill(dtype, f);
    _mm_setcsr(settings);
  }

  // The gather instruction takes up to half as long again as single loads on AMD's Zen 3.
  Lanes look_up(const WholeTile& tile, const DenseRow& row) const {
    const auto* const inputs = reinterpret_cast<const uint16_t*>(row.data) + tile.begin;
    return {eight(inputs), eight(inputs + 8), eight(inputs + 16), eight(inputs + 24)};
  }

 private:
  static constexpr int kSize = 1 << 16;

  // Inlined, its arithmetic could move across the changes of the settings.
  template <class F>
  [[gnu::noinline]] void fill(DType dtype, const F& f) {
    for (int first = 0; first < kSize; first += kLanes) {
      uint16_t inputs[kLanes];
      for (int i = 0; i < kLanes; ++i) inputs[i] = static_cast<uint16_t>(first + i);
      store_lanes(results_ + first, f(WholeTile{0}.load({reinterpret_cast<char*>(inputs), dtype})));
    }
  }

  __m256 eight(const uint16_t* inputs) const {
    const auto two = [&](int i) {
      uint32_t both;
      memcpy(&both, inputs + i, sizeof both);
      return _mm256_blend_ps(_mm256_broadcast_ss(results_ + (both & 0xffff)),
                             _mm256_broadcast_ss(results_ + (both >> 16)), 0xaa);
    };
    const auto four = [&](int i) { return _mm256_blend_ps(two(i), two(i + 2), 0xcc); };
    return _mm256_blend_ps(four(0), four(4), 0xf0);
  }

  alignas(64) float results_[kSize];
};

// F's results for the elements of a row, from a table where there is one. F is a function of Lanes
// with no state.
template <class F>
class Tabulated {
 public:
  explicit Tabulated(DType dtype) {
    if (dtype == DType::kBFloat16) table_ = &table<DType::kBFloat16>();
    if (dtype == DType::kFloat16) table_ = &table<DType::kFloat16>();
  }

  Lanes operator()(const WholeTile& tile, const DenseRow& row) const {
    return table_ ? table_->look_up(tile, row) : F{}(tile.load(row));
  }

  Lanes operator()(const PartialTile& tile, const DenseRow& row) const {
    return F{}(tile.load(row));
  }

 private:
  // A table is filled by the first call that needs it.
  template <DType kDType>
  static const Table& table() {
    static const Table filled(kDType, F{});
    return filled;
  }

  const Table* table_ = nullptr;
};

}  // namespace ditfuse::avx2
DITFUSE_END_AVX2
