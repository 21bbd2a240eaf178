// Element types, and their conversion to and from the float32 that all arithmetic uses.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "common/macros.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace ditfuse {

enum class DType : uint8_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kOther,
};

struct DTypeInfo {
  const char* name;
  int size;
};

inline DTypeInfo info(DType dtype) {
  static constexpr DTypeInfo kInfo[] = {
      {"float16", 2}, {"bfloat16", 2}, {"float32", 4},      {"float64", 8}, {"int8", 1},
      {"uint8", 1},   {"int16", 2},    {"uint16", 2},       {"int32", 4},   {"uint32", 4},
      {"int64", 8},   {"uint64", 8},   {"another dtype", 1}};
  return kInfo[static_cast<int>(dtype)];
}

DITFUSE_SHARED int float_size(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

inline bool is_kernel_float(DType dtype) { return dtype <= DType::kFloat32; }
inline bool is_integer(DType dtype) { return dtype >= DType::kInt8 && dtype <= DType::kUInt64; }

// PyTorch's type promotion among float16, bfloat16 and float32.
inline DType promote(DType a, DType b) { return a == b ? a : DType::kFloat32; }

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, Half>       ? DType::kFloat16
                                  : std::is_same_v<T, BFloat16> ? DType::kBFloat16
                                                                : DType::kFloat32;

// Calls f with a value of the C++ type that stores a float16, bfloat16 or float32.
DITFUSE_ANY_CALLER
template <class F>
DITFUSE_SHARED void with_float_type(DType dtype, F&& f) {
  if (dtype == DType::kFloat32) {
    f(float{});
  } else if (dtype == DType::kBFloat16) {
    f(BFloat16{});
  } else {
    f(Half{});
  }
}

template <class To, class From>
DITFUSE_SHARED To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The host conversions select with masks, not branches, so that loops over them vectorise.
DITFUSE_SHARED uint32_t select_bits(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = 0u - static_cast<uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

DITFUSE_SHARED float widen(float value) { return value; }

DITFUSE_SHARED float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

DITFUSE_SHARED float widen(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const int32_t magnitude = value.bits & 0x7fff;
  const uint32_t rebias = select_bits(magnitude >= 0x7c00, 224u << 23, 112u << 23);
  const uint32_t normal = (static_cast<uint32_t>(magnitude) << 13) + rebias;
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  const uint32_t sign = (value.bits & 0x8000u) << 16;
  return bit_cast<float>(sign | select_bits(magnitude < 0x400, subnormal, normal));
#endif
}

// Rounds to the nearest T, ties to even.
template <class T>
DITFUSE_SHARED T narrow(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
#ifdef __CUDA_ARCH__
    return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
    const uint32_t bits = bit_cast<uint32_t>(value);
    const uint32_t rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
    return {static_cast<uint16_t>(select_bits(value != value, 0x7fc0u, rounded))};
#endif
  } else {
#ifdef __CUDA_ARCH__
    return {__half_as_ushort(__float2half_rn(value))};
#else
    const float size = fabsf(value);
    const uint32_t bits = bit_cast<uint32_t>(size);
    const uint32_t normal = (bits - (112u << 23) + 0xfffu + ((bits >> 13) & 1u)) >> 13;
    // Floats just above 0.5 are spaced as float16's subnormals are, so the addition rounds for us.
    const uint32_t subnormal = bit_cast<uint32_t>(size + 0.5f) - bit_cast<uint32_t>(0.5f);
    uint32_t half = select_bits(size < 0x1p-14f, subnormal, normal);
    half = select_bits(size >= 65520.0f, 0x7c00u, half);
    half = select_bits(value != value, 0x7e00u, half);
    return {static_cast<uint16_t>(half | ((bit_cast<uint32_t>(value) >> 16) & 0x8000u))};
#endif
  }
}

template <class T>
DITFUSE_SHARED T load(const char* address) {
  return *reinterpret_cast<const T*>(address);
}

DITFUSE_SHARED float load_float(const char* address, DType dtype) {
  float value = 0.0f;
  with_float_type(dtype, [&](auto type) { value = widen(load<decltype(type)>(address)); });
  return value;
}

DITFUSE_SHARED void store_float(char* address, DType dtype, float value) {
  with_float_type(dtype, [&](auto type) {
    using T = decltype(type);
    *reinterpret_cast<T*>(address) = narrow<T>(value);
  });
}

template <class To>
DITFUSE_SHARED To load_integer(const char* address, DType dtype) {
  if (dtype == DType::kInt64) return static_cast<To>(load<int64_t>(address));
  if (dtype == DType::kInt32) return static_cast<To>(load<int32_t>(address));
  if (dtype == DType::kInt16) return static_cast<To>(load<int16_t>(address));
  if (dtype == DType::kInt8) return static_cast<To>(load<int8_t>(address));
  if (dtype == DType::kUInt64) return static_cast<To>(load<uint64_t>(address));
  if (dtype == DType::kUInt32) return static_cast<To>(load<uint32_t>(address));
  if (dtype == DType::kUInt16) return static_cast<To>(load<uint16_t>(address));
  return static_cast<To>(load<uint8_t>(address));
}

}  // namespace ditfuse
