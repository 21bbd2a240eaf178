#pragma once

#include "ops/norm/norm.h"
#include "row/engine.cuh"

namespace ditfuse {

template <bool kResidual>
void launch_fused_norm(const FusedNorm& norm, const Stream& stream) {
  if (norm.has_tables()) return launch_rows(FusedNormProgram<kResidual, true>{norm}, stream);
  launch_rows(FusedNormProgram<kResidual, false>{norm}, stream);
}

}  // namespace ditfuse
