// Vector loads and stores of 4, 8 or 16 bytes.
#pragma once

#include "common/operand.h"

namespace ditfuse {

// A streaming load bypasses L1, and its line is among the first that L2 evicts. On its own that is
// 2% slower, so it pays only where other data needs the caches.
enum class Caching { kDefault, kStreaming };

// kCount consecutive elements in their storage format. They are converted to float32 only when
// read, so that a thread can issue all its loads before it waits for the first.
//
// The asm statements are volatile and never use `.nc`, because the compiler may hoist a
// non-coherent load above wait_for_previous_kernel.
template <class T, int kCount>
struct Pack {
  static constexpr int kWords = kCount * sizeof(T) / 4;
  static_assert(kCount * sizeof(T) % 4 == 0 && (kWords <= 2 || kWords % 4 == 0));

  uint32_t words[kWords] = {};

  template <Caching kCaching>
  DITFUSE_DEVICE void load(const char* address) {
    DITFUSE_UNROLL
    for (int w = 0; w < kWords; w += 4) {
      uint32_t* to = words + w;
      const char* from = address + 4 * w;
      if constexpr (kWords == 1) {
        static_assert(kCaching == Caching::kDefault);
        asm volatile("ld.global.u32 %0, [%1];" : "=r"(to[0]) : "l"(from));
      } else if constexpr (kWords == 2 && kCaching == Caching::kStreaming) {
        asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
                     : "=r"(to[0]), "=r"(to[1])
                     : "l"(from));
      } else if constexpr (kWords == 2) {
        asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
      } else if constexpr (kCaching == Caching::kStreaming) {
        asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "l"(from));
      } else {
        asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "l"(from));
      }
    }
  }

  // Loads the elements one by one, span.stride bytes apart.
  DITFUSE_DEVICE void load_strided(const Span& span) {
    static_assert(sizeof(T) == 2 || sizeof(T) == 4);
    uint32_t elements[kCount];
    const char* from = span.data;
    DITFUSE_UNROLL
    for (int i = 0; i < kCount; ++i, from += span.stride) {
      if constexpr (sizeof(T) == 2) {
        asm volatile("ld.global.u16 %0, [%1];" : "=r"(elements[i]) : "l"(from));
      } else {
        asm volatile("ld.global.u32 %0, [%1];" : "=r"(elements[i]) : "l"(from));
      }
    }
    DITFUSE_UNROLL
    for (int w = 0; w < kWords; ++w) {
      words[w] =
          sizeof(T) == 2 ? __byte_perm(elements[2 * w], elements[2 * w + 1], 0x5410) : elements[w];
    }
  }

  DITFUSE_DEVICE float operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    } else {
      static_assert(std::is_same_v<T, Half>, "no conversion from this type to float32");
      // In PTX, because the C++ form first moves each half to a register of its own.
      float low, high;
      asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
          : "=f"(low), "=f"(high)
          : "r"(words[i / 2]));
      return i % 2 ? high : low;
    }
  }

  // Makes the compiler convert the elements again at their next use. Otherwise it keeps the float32
  // copies alive, in twice as many registers.
  DITFUSE_DEVICE void keep_packed() {
    DITFUSE_UNROLL
    for (uint32_t& word : words) asm volatile("" : "+r"(word));
  }

  // Rounds values[0] to values[kCount - 1].
  static DITFUSE_DEVICE Pack of(const float* values) {
    Pack pack;
    DITFUSE_UNROLL
    for (int w = 0; w < kWords; ++w) {
      if constexpr (std::is_same_v<T, float>) {
        pack.words[w] = __float_as_uint(values[w]);
      } else if constexpr (std::is_same_v<T, BFloat16>) {
        pack.words[w] = bit_cast<uint32_t>(__floats2bfloat162_rn(values[2 * w], values[2 * w + 1]));
      } else {
        static_assert(std::is_same_v<T, Half>, "no conversion from float32 to this type");
        pack.words[w] = bit_cast<uint32_t>(__floats2half2_rn(values[2 * w], values[2 * w + 1]));
      }
    }
    return pack;
  }

  DITFUSE_DEVICE void store(char* address) const {
    static_assert(kWords <= 4);
    if constexpr (kWords == 1) {
      asm volatile("st.global.u32 [%0], %1;" ::"l"(address), "r"(words[0]));
    } else if constexpr (kWords == 2) {
      asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(words[0]), "r"(words[1]));
    } else {
      asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[0]),
                   "r"(words[1]), "r"(words[2]), "r"(words[3]));
    }
  }
};

// For each half of two words of 16-bit floats, the one of larger magnitude, or NaN. The result's
// signs are arbitrary.
template <class T>
DITFUSE_DEVICE uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 860
  if constexpr (std::is_same_v<T, Half>) {
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
#else
  return __vmaxu2(a & 0x7fff7fffu, b & 0x7fff7fffu);
#endif
}

// Several packs, indexed as one array.
template <class T, int kCount, int kPacks>
struct Packs {
  Pack<T, kCount> packs[kPacks];

  DITFUSE_DEVICE float operator[](int i) const { return packs[i / kCount][i % kCount]; }

  DITFUSE_DEVICE void keep_packed() {
    DITFUSE_UNROLL
    for (auto& pack : packs) pack.keep_packed();
  }
};

}  // namespace ditfuse
