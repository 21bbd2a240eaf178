// Element types, and their conversion to and from the float32 that all arithmetic uses.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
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
  kFloat8,  // e4m3, which kernels only write
  kOther,
};

struct DTypeInfo {
  const char* name;
  int size;
};

inline DTypeInfo info(DType dtype) {
  static constexpr DTypeInfo kInfo[] = {
      {"float16", 2}, {"bfloat16", 2}, {"float32", 4},       {"float64", 8},      {"int8", 1},
      {"uint8", 1},   {"int16", 2},    {"uint16", 2},        {"int32", 4},        {"uint32", 4},
      {"int64", 8},   {"uint64", 8},   {"float8_e4m3fn", 1}, {"another dtype", 1}};
  static_assert(sizeof kInfo / sizeof *kInfo == static_cast<int>(DType::kOther) + 1);
  return kInfo[static_cast<int>(dtype)];
}

// The three types that kernels convert to and from float32.
DITFUSE_HOST_DEVICE bool is_kernel_float(DType dtype) { return dtype <= DType::kFloat32; }
inline bool is_integer(DType dtype) { return dtype >= DType::kInt8 && dtype <= DType::kUInt64; }

[[noreturn, gnu::noinline]] inline void refuse_dtype(DType dtype) {
  throw std::logic_error(std::string("ditfuse: no kernel handles ") + info(dtype).name);
}

// Throws on the host. Device code skips the test, which would cost instructions in every tile; the
// launchers have made it already, in `packable`.
DITFUSE_HOST_DEVICE void require_kernel_float([[maybe_unused]] DType dtype) {
#ifndef __CUDA_ARCH__
  if (!is_kernel_float(dtype)) refuse_dtype(dtype);
#endif
}

DITFUSE_HOST_DEVICE int float_size(DType dtype) {
  require_kernel_float(dtype);
  return dtype == DType::kFloat32 ? 4 : 2;
}

// PyTorch's type promotion among float16, bfloat16 and float32.
inline DType promote(DType a, DType b) { return a == b ? a : DType::kFloat32; }

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The primary template has no definition, so a type that is not listed here does not compile.
template <class T>
struct DTypeOf;
template <>
struct DTypeOf<Half> : std::integral_constant<DType, DType::kFloat16> {};
template <>
struct DTypeOf<BFloat16> : std::integral_constant<DType, DType::kBFloat16> {};
template <>
struct DTypeOf<float> : std::integral_constant<DType, DType::kFloat32> {};

template <class T>
inline constexpr DType kDTypeOf = DTypeOf<T>::value;

// Calls f with a value of the C++ type that stores a float16, bfloat16 or float32.
DITFUSE_NO_EXEC_CHECK
template <class F>
DITFUSE_HOST_DEVICE void with_float_type(DType dtype, F&& f) {
  require_kernel_float(dtype);
  if (dtype == DType::kFloat32) {
    f(float{});
  } else if (dtype == DType::kBFloat16) {
    f(BFloat16{});
  } else {
    f(Half{});
  }
}

template <class To, class From>
DITFUSE_HOST_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The host conversions select with masks, not branches, so that loops over them vectorise.
DITFUSE_HOST_DEVICE uint32_t select_bits(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = 0u - static_cast<uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

DITFUSE_HOST_DEVICE float to_float(float value) { return value; }

DITFUSE_HOST_DEVICE float to_float(BFloat16 value) {
  return bit_cast<float>(uint32_t{value.bits} << 16);
}

DITFUSE_HOST_DEVICE float to_float(Half value) {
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
DITFUSE_HOST_DEVICE T from_float(float value) {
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
    static_assert(std::is_same_v<T, Half>, "no conversion from float32 to this type");
#ifdef __CUDA_ARCH__
    return {__half_as_ushort(__float2half_rn(value))};
#else
    const float size = fabsf(value);
    const uint32_t bits = bit_cast<uint32_t>(size);
    const uint32_t normal = (bits - (112u << 23) + 0xfffu + ((bits >> 13) & 1u)) >> 13;
    // Floats just above 0.5 are 2^-24 apart, as float16 subnormals are, so adding 0.5 does the
    // rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(size + 0.5f) - bit_cast<uint32_t>(0.5f);
    uint32_t half = select_bits(size < 0x1p-14f, subnormal, normal);
    half = select_bits(size >= 65520.0f, 0x7c00u, half);
    half = select_bits(value != value, 0x7e00u, half);
    return {static_cast<uint16_t>(half | ((bit_cast<uint32_t>(value) >> 16) & 0x8000u))};
#endif
  }
}

DITFUSE_HOST_DEVICE float round_to(DType dtype, float value) {
  with_float_type(dtype, [&](auto type) { value = to_float(from_float<decltype(type)>(value)); });
  return value;
}

template <class T>
DITFUSE_HOST_DEVICE T load_as(const char* address) {
  return *reinterpret_cast<const T*>(address);
}

DITFUSE_HOST_DEVICE float load_float(const char* address, DType dtype) {
  float value = 0.0f;
  with_float_type(dtype, [&](auto type) { value = to_float(load_as<decltype(type)>(address)); });
  return value;
}

DITFUSE_HOST_DEVICE void store_float(char* address, DType dtype, float value) {
  with_float_type(dtype, [&](auto type) {
    using T = decltype(type);
    *reinterpret_cast<T*>(address) = from_float<T>(value);
  });
}

template <class To>
DITFUSE_HOST_DEVICE To load_integer(const char* address, DType dtype) {
  if (dtype == DType::kInt64) return static_cast<To>(load_as<int64_t>(address));
  if (dtype == DType::kInt32) return static_cast<To>(load_as<int32_t>(address));
  if (dtype == DType::kInt16) return static_cast<To>(load_as<int16_t>(address));
  if (dtype == DType::kInt8) return static_cast<To>(load_as<int8_t>(address));
  if (dtype == DType::kUInt64) return static_cast<To>(load_as<uint64_t>(address));
  if (dtype == DType::kUInt32) return static_cast<To>(load_as<uint32_t>(address));
  if (dtype == DType::kUInt16) return static_cast<To>(load_as<uint16_t>(address));
  return static_cast<To>(load_as<uint8_t>(address));
}

}  // namespace ditfuse
