#include "engines/row/engine_cpu.h"
#include "ops/avx2_cpu.h"
#include "ops/channel_rmsnorm/channel_rmsnorm.h"

namespace ditfuse {

void run_cpu(const ChannelRmsNorm& norm) {
  if (!try_avx2<ChannelRmsNorm>(norm)) run_rows(norm);
}

}  // namespace ditfuse
