// Vector loads and stores of 8 or 16 bytes.
#pragma once

#include "common/dtype.h"

namespace ditfuse {

// Activations are read once, so they bypass L1 and leave it to the parameters.
enum class Reuse { kOnce, kOften };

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

  template <Reuse kReuse>
  DITFUSE_DEVICE void load(const char* address) {
    DITFUSE_UNROLL
    for (int w = 0; w < kWords; w += 4) {
      uint32_t* to = words + w;
      const char* from = address + 4 * w;
      if constexpr (kWords == 2 && kReuse == Reuse::kOnce) {
        asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
                     : "=r"(to[0]), "=r"(to[1])
                     : "l"(from));
      } else if constexpr (kWords == 2) {
        asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
      } else if constexpr (kReuse == Reuse::kOnce) {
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

  DITFUSE_DEVICE float operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    } else {
      const auto pair = bit_cast<__half2_raw>(words[i / 2]);
      return widen(Half{i % 2 ? pair.y : pair.x});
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
