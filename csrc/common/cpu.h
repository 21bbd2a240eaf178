// Threads and instruction sets for the CPU kernels.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace ditfuse {

// PyTorch's intra-op thread pool; binding/runtime.cpp defines it.
void run_on_threads(int64_t count, int64_t grain, void (*work)(int64_t, int64_t, void*),
                    void* context);

// ATEN_CPU_CAPABILITY=default turns AVX2 off here as it does in PyTorch.
inline bool cpu_has_avx2() {
#ifdef __x86_64__
  static const bool has = [] {
    const char* const asked = std::getenv("ATEN_CPU_CAPABILITY");
    return !(asked && std::strcmp(asked, "default") == 0) && __builtin_cpu_supports("avx2") &&
           __builtin_cpu_supports("fma");
  }();
  return has;
#else
  return false;
#endif
}

// Compiles f, with all that it calls, once for AVX2 and once for any processor. Both round alike.
template <class F>
[[gnu::flatten, gnu::noinline]] void with_baseline(const F& f) {
  f();
}

#ifdef __x86_64__
template <class F>
[[gnu::flatten, gnu::target("avx2,fma")]] void with_avx2(const F& f) {
  f();
}
#endif

template <class F>
void with_best_instructions(const F& f) {
#ifdef __x86_64__
  if (cpu_has_avx2()) return with_avx2(f);
#endif
  with_baseline(f);
}

// Calls f(item) for `count` items of about `elements` elements each.
template <class F>
void parallel_for(int64_t count, int64_t elements, F f) {
  constexpr int64_t kElementsWorthAThread = 16384;
  const auto work = [](int64_t begin, int64_t end, void* context) {
    with_best_instructions([&] {
      for (int64_t item = begin; item < end; ++item) (*static_cast<const F*>(context))(item);
    });
  };
  run_on_threads(count, std::max<int64_t>(kElementsWorthAThread / elements, 1), work, &f);
}

}  // namespace ditfuse
