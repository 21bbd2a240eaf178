#include "ops/channel_rmsnorm/channel_rmsnorm.h"

#include "engines/row/engine.cuh"

namespace ditfuse {

void run_cuda(const ChannelRmsNorm& norm, const Stream& stream) { launch_rows(norm, stream); }

}  // namespace ditfuse
