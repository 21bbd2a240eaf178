// The FP8 format e4m3: a sign, four bits of exponent and three of mantissa. It has no infinity.
#pragma once

#include "common/dtype.h"

namespace ditfuse {

inline constexpr float kFp8Max = 448.0f;

// Rounds to the nearest value, ties to even, and saturates. This gives the bits of the instruction
// that cards have from sm_89 on, whose NaN has no sign.
DITFUSE_HOST_DEVICE uint8_t to_fp8(float value) {
  const float size = fabsf(value);
  const uint32_t bits = bit_cast<uint32_t>(size);
  const uint32_t normal = (bits - (120u << 23) + 0x7ffffu + ((bits >> 20) & 1u)) >> 20;
  // Floats just above 2^14 are 2^-9 apart, as the subnormals are, so adding it does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(size + 0x1p14f) - bit_cast<uint32_t>(0x1p14f);
  uint32_t byte = select_bits(size < 0x1p-6f, subnormal, normal);
  byte = select_bits(size >= kFp8Max, 0x7eu, byte);
  byte |= (bit_cast<uint32_t>(value) >> 24) & 0x80u;
  return static_cast<uint8_t>(select_bits(value != value, 0x7fu, byte));
}

// Converts values[0] to values[3], with the first in the lowest byte.
DITFUSE_HOST_DEVICE uint32_t to_fp8x4(const float* values) {
  uint32_t word = 0;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; "
      "cvt.rn.satfinite.e4m3x2.f32 h, %4, %3; mov.b32 %0, {l, h}; }"
      : "=r"(word)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
#else
  DITFUSE_UNROLL
  for (int i = 0; i < 4; ++i) word |= uint32_t{to_fp8(values[i])} << 8 * i;
#endif
  return word;
}

}  // namespace ditfuse
