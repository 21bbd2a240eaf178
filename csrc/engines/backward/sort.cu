#include "engines/backward/sort.h"

#include "common/launch.cuh"

namespace ditfuse {
namespace {

constexpr int kThreads = 256;

struct OneKey {
  static std::string name() { return "4B"; }
};

template <class Step>
__global__ void __launch_bounds__(kThreads)
    step_kernel(Overlap overlap, const __grid_constant__ Step step) {
  const uint32_t number = blockIdx.x * kThreads + threadIdx.x;
  wait_for_previous_kernel(overlap);
  if (number < step.count()) step(number);
}

template <class Step>
void launch_step(const Step& step, const Stream& stream) {
  launch(cuda_variant<Step, OneKey>, step_kernel<Step>, ceil_div(step.count(), kThreads),
         dim3(kThreads), stream, step);
}

}  // namespace

void run_cuda(const SortKeys& step, const Stream& stream) { launch_step(step, stream); }
void run_cuda(const GroupBounds& step, const Stream& stream) { launch_step(step, stream); }

}  // namespace ditfuse
