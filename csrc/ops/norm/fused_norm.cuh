#pragma once

#include "ops/norm/direct.cuh"

namespace ditfuse {

template <bool kResidual>
void launch_fused_norm(const FusedNorm& norm, const Stream& stream) {
  if (norm.has_tables()) return launch_rows(FusedNormProgram<kResidual, true>{norm}, stream);
  using Direct = DirectFusedNorms<kResidual>;
  launch_rows<Direct::template Alike, Direct::template Mixed>(
      FusedNormProgram<kResidual, false>{norm}, stream);
}

}  // namespace ditfuse
