// Integer division for index arithmetic.
#pragma once

#include <cstdint>

#include "common/macros.h"

namespace ditfuse {

// Row numbers are 31-bit so that dividing one takes three instructions. Offsets are 64-bit.
inline constexpr int64_t kMaxRows = (int64_t{1} << 31) - 1;

constexpr DITFUSE_HOST_DEVICE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Divides by a fixed number with a multiplication and a shift, because a GPU has no integer
// divider. It is exact for dividends below 2^31.
struct Divisor {
  uint32_t multiplier = 0;
  uint32_t shift = 0;

  static Divisor of(int64_t divisor) {
    const auto d = static_cast<uint64_t>(divisor);
    uint32_t shift = 0;
    while ((uint64_t{1} << shift) < d) ++shift;
    return {static_cast<uint32_t>((((uint64_t{1} << shift) - d) << 32) / d + 1), shift};
  }

  // The multiplier, with its implied leading bit, is 2^(32 + shift) / divisor, rounded up.
  int64_t value() const {
    return static_cast<int64_t>((uint64_t{1} << (32 + shift)) / ((uint64_t{1} << 32) + multiplier) +
                                1);
  }

  DITFUSE_HOST_DEVICE uint32_t divide(uint32_t n) const {
    return (static_cast<uint32_t>((uint64_t{n} * multiplier) >> 32) + n) >> shift;
  }
};

}  // namespace ditfuse
