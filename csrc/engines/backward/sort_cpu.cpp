#include "common/cpu.h"
#include "common/variant.h"
#include "engines/backward/sort.h"

namespace ditfuse {
namespace {

template <class Step>
void run_step(const Step& step) {
  cpu_variant<Step>.count_launch();
  parallel_for(step.count(), 1, [&](int64_t number) { step(static_cast<uint32_t>(number)); });
}

}  // namespace

void run_cpu(const SortKeys& step) { run_step(step); }
void run_cpu(const GroupBounds& step) { run_step(step); }

}  // namespace ditfuse
