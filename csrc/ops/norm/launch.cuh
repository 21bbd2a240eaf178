// Chooses the CUDA program for a forward norm. Each .cu file instantiates a part, to build faster.
#pragma once

#include "ops/norm/persistent.cuh"
#include "ops/norm/specialized.cuh"

namespace ditfuse {

template <class Output>
void run_cuda(const RmsNorm<Output>& norm, const Stream& stream) {
  launch_rows<SpecializedNorms<Output>::template Rms>(norm, stream);
}

template <bool kResidual, class Output>
void launch_fused_norm(const FusedNorm<Output>& norm, const Stream& stream) {
  using Specialized = SpecializedNorms<Output, kResidual>;
  if (norm.has_tables()) {
    return launch_rows<Specialized::template Weighted>(
        FusedNormProgram<Output, kResidual, true>{norm}, stream);
  }
  if constexpr (!kResidual) {
    if (launch_persistent_norm(norm, stream)) return;
  }
  launch_rows<Specialized::template Alike, Specialized::template Mixed,
              Specialized::template Weighted>(FusedNormProgram<Output, kResidual, false>{norm},
                                              stream);
}

}  // namespace ditfuse
