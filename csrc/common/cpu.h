// Threads and instruction sets for the CPU kernels.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace ditfuse {

// Calls work(begin, end, context) for ranges that cover [0, count), each of about `grain` or more.
using RangeFunction = void (*)(int64_t begin, int64_t end, void* context);
using ThreadPool = void (*)(int64_t count, int64_t grain, RangeFunction work, void* context);

// Runs on the calling thread until the program that embeds the kernels installs a pool of its own.
inline ThreadPool thread_pool = [](int64_t count, int64_t, RangeFunction work, void* context) {
  work(0, count, context);
};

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

// `flatten` inlines f and everything it calls, so f is compiled twice: for AVX2 and for any
// processor. Both versions give the same bits, because the source spells out every FMA.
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

// Calls f(begin, end) in parallel, for ranges that cover `count` items. `elements` estimates the
// work in one item, so that a small job stays on one thread.
template <class F>
void parallel_ranges(int64_t count, int64_t elements, F f) {
  constexpr int64_t kMinElementsPerThread = 16384;
  const auto work = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<const F*>(context))(begin, end);
  };
  thread_pool(count, std::max<int64_t>(kMinElementsPerThread / elements, 1), work, &f);
}

// The same for f(item), which is compiled for each instruction set.
template <class F>
void parallel_for(int64_t count, int64_t elements, F f) {
  parallel_ranges(count, elements, [&](int64_t begin, int64_t end) {
    with_best_instructions([&] {
      for (int64_t item = begin; item < end; ++item) f(item);
    });
  });
}

}  // namespace ditfuse
