// Registers hold too few bytes to keep DRAM busy through a reduction, so a team also asks L2 for
// the row of a team that runs a little later. The distance between the two is the lead.
#pragma once

#include "common/operand.h"
#include "common/stream.h"

namespace ditfuse {

template <class Program>
DITFUSE_SHARED int64_t streamed_bytes(const Program& program) {
  int64_t bytes = 0;
  program.each_input([&](const Operand& input) {
    if (input.streams()) bytes += program.width * input.column_step;
  });
  return bytes;
}

// In rows, of which each reads `row_bytes`. kMaxRows where requests would cost more than they save.
inline uint32_t plan_lead(int64_t rows, int64_t row_bytes, const Stream& stream) {
  constexpr int64_t kNarrowest = 1024;
  constexpr int64_t kFewestLeads = 8;
  const bool pays = row_bytes >= kNarrowest && row_bytes * kFewestLeads <= stream.lead_bytes &&
                    rows * row_bytes >= kFewestLeads * stream.lead_bytes;
  return static_cast<uint32_t>(pays ? stream.lead_bytes / row_bytes : kMaxRows);
}

// Starts the whole vectors among some columns on their way from DRAM to L2, with one instruction.
DITFUSE_DEVICE void request_columns([[maybe_unused]] const Span& span,
                                    [[maybe_unused]] int columns) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  const int skipped = static_cast<int>(-reinterpret_cast<uintptr_t>(span.data) % 16);
  const int extent = (columns - 1) * static_cast<int>(span.step) + float_size(span.dtype);
  const int bytes = (extent - skipped) & -16;
  if (bytes <= 0) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(span.data + skipped), "r"(bytes));
#endif
}

}  // namespace ditfuse
