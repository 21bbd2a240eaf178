// Vector loads and stores of 8 or 16 bytes.
#pragma once

#include "common/lanes.h"
#include "common/operand.h"

namespace ditfuse {

// A brief load bypasses L1, and its line is among the first to leave L2. That is 2% slower for a
// plain stream, and pays only where the caches have something else to hold.
enum class Caching { kUsual, kBrief };

// Brings a sector into L1, where a prefetch instruction stops at L2, by copying a word of it that
// nobody reads. It lands in one of the thread's `words` of dynamic shared memory, so the thread
// must call finish_prefetches before it ends.
DITFUSE_DEVICE void prefetch_sector([[maybe_unused]] const char* address, [[maybe_unused]] int word,
                                    [[maybe_unused]] int words) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  extern __shared__ uint32_t unread[];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  const uint32_t* const own = unread + thread / kWarp * kWarp * words + thread % kWarp;
  const auto to = static_cast<uint32_t>(__cvta_generic_to_shared(own + word * kWarp));
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(address));
#endif
}

DITFUSE_DEVICE void finish_prefetches() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;");
#endif
}

// Starts a line on its way from DRAM to L2.
DITFUSE_DEVICE void request_line(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Neighbouring elements as they lie in memory. They are widened only when used, so that a thread
// can start all its loads before it waits for one.
//
// The loads are volatile and never `.nc`: the compiler may move a non-coherent load above the
// wait for the previous kernel.
template <class T, int kCount>
struct Pack {
  static constexpr int kWords = kCount * sizeof(T) / 4;
  static_assert(kWords == 2 || kWords % 4 == 0);

  uint32_t words[kWords] = {};

  template <Caching kCaching>
  DITFUSE_DEVICE void load(const char* address) {
    DITFUSE_UNROLL
    for (int w = 0; w < kWords; w += 4) {
      uint32_t* to = words + w;
      const char* from = address + 4 * w;
      if constexpr (kWords == 2 && kCaching == Caching::kBrief) {
        asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
                     : "=r"(to[0]), "=r"(to[1])
                     : "l"(from));
      } else if constexpr (kWords == 2) {
        asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
      } else if constexpr (kCaching == Caching::kBrief) {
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

  // For elements that are not neighbours.
  DITFUSE_DEVICE void load_apart(const Span& span) {
    uint32_t elements[kCount];
    const char* from = span.data;
    DITFUSE_UNROLL
    for (int i = 0; i < kCount; ++i, from += span.step) {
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
      // Written in C++, the halves are moved to registers of their own first.
      float low, high;
      asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
          : "=f"(low), "=f"(high)
          : "r"(words[i / 2]));
      return i % 2 ? high : low;
    }
  }

  // Makes the compiler widen the values again, and not keep them at twice the size.
  DITFUSE_DEVICE void forget_widened() {
    DITFUSE_UNROLL
    for (uint32_t& word : words) asm volatile("" : "+r"(word));
  }

  // Rounds and writes values[0] to values[kCount - 1].
  static DITFUSE_DEVICE void store(char* address, const float* values) {
    static_assert(kWords <= 4);
    uint32_t from[kWords];
    DITFUSE_UNROLL
    for (int w = 0; w < kWords; ++w) {
      if constexpr (std::is_same_v<T, float>) {
        from[w] = __float_as_uint(values[w]);
      } else if constexpr (std::is_same_v<T, BFloat16>) {
        from[w] = bit_cast<uint32_t>(__floats2bfloat162_rn(values[2 * w], values[2 * w + 1]));
      } else {
        from[w] = bit_cast<uint32_t>(__floats2half2_rn(values[2 * w], values[2 * w + 1]));
      }
    }
    if constexpr (kWords == 2) {
      asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(from[0]), "r"(from[1]));
    } else {
      asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(from[0]),
                   "r"(from[1]), "r"(from[2]), "r"(from[3]));
    }
  }
};

// Several of them, indexed as one run.
template <class T, int kCount, int kPacks>
struct Packs {
  Pack<T, kCount> packs[kPacks];

  DITFUSE_DEVICE float operator[](int i) const { return packs[i / kCount][i % kCount]; }

  DITFUSE_DEVICE void forget_widened() {
    DITFUSE_UNROLL
    for (auto& pack : packs) pack.forget_widened();
  }
};

}  // namespace ditfuse
