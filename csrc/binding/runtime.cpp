#include "binding/runtime.h"

#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/c/shim.h>

#include <array>
#include <atomic>
#include <memory>
#include <stdexcept>

#include "common/cpu.h"

namespace ditfuse {
namespace {

using GetStream = AOTITorchError (*)(int32_t, void**);

// Looked up at run time, so that the extension also loads beside a CPU-only PyTorch.
GetStream stream_getter() {
  static const auto getter = [] {
    void* const library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* const symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    return reinterpret_cast<GetStream>(symbol);
  }();
  return getter;
}

CudaSupport probe([[maybe_unused]] int device) {
#if DITFUSE_CUDA
  if (!stream_getter()) return {"this PyTorch has no CUDA support; install one that has"};
  const torch::stable::accelerator::DeviceGuard guard(device);
  return probe_cuda();
#else
  return {"this is a CPU-only build; reinstall ditfuse without DITFUSE_CPU_ONLY"};
#endif
}

// Gives the CPU kernels PyTorch's intra-op threads when the extension loads.
[[maybe_unused]] const bool kPoolInstalled = [] {
  thread_pool = [](int64_t count, int64_t grain, RangeFunction work, void* context) {
    TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, grain, work, context));
  };
  return true;
}();

}  // namespace

const CudaSupport& cuda_support(int device) {
  constexpr int kMaxDevices = 128;  // PyTorch's device index is a signed byte
  // Not std::call_once, which hangs after an exception with some C++ libraries.
  static std::array<std::atomic<const CudaSupport*>, kMaxDevices> verdicts{};
  const CudaSupport* known = verdicts.at(device).load(std::memory_order_acquire);
  if (known) return *known;
  // Threads that probe at the same time get the same answer, and the first to finish stores it.
  auto found = std::make_unique<const CudaSupport>(probe(device));
  return verdicts[device].compare_exchange_strong(known, found.get()) ? *found.release() : *known;
}

Stream current_stream(int device) {
  const CudaSupport& support = cuda_support(device);
  if (!support.problem.empty()) throw std::runtime_error("ditfuse: " + support.problem);
  void* handle = nullptr;
  TORCH_ERROR_CODE_CHECK(stream_getter()(device, &handle));
  return {handle, support.overlaps_launches, support.prefetch_bytes};
}

}  // namespace ditfuse
