#pragma once

#include "ops/norm/norm.h"
#include "row/engine.cuh"

namespace ditfuse {

template <bool kResidual>
void launch_fused_norm(const FusedNorm& norm, const Stream& stream) {
  const FusedNormProgram<kResidual, true> general{norm};
  if (norm.has_options()) return launch_rows(general, general, norm.x.dtype, stream);
  launch_rows(FusedNormProgram<kResidual, false>{norm}, general, norm.x.dtype, stream);
}

}  // namespace ditfuse
