// Registers hold too few bytes to keep DRAM busy through a reduction, so a team also asks L2 for
// the row of a team that runs a little later. The distance between the two is the lead.
#pragma once

#include "common/operand.h"
#include "common/stream.h"

namespace ditfuse {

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

// For a program with each_input(f), which calls f for the operands that may be worth a request.
struct Lead {
  uint32_t distance;
  uint32_t inputs;  // a bit for each that streams

  template <class Program>
  static Lead of(const Program& program, int64_t rows, int64_t width, const Stream& stream) {
    int64_t row_bytes = 0;
    uint32_t inputs = 0, bit = 1;
    program.each_input([&](const Operand& input) {
      if (input.streams()) {
        row_bytes += width * input.column_step;
        inputs |= bit;
      }
      bit *= 2;
    });
    return {plan_lead(rows, row_bytes, stream), inputs};
  }

  template <class Program>
  DITFUSE_DEVICE void request(const Program& program, uint32_t row, uint32_t rows,
                              int width) const {
    if (row + distance >= rows || threadIdx.x != 0) return;
    uint32_t bit = 1;
    program.each_input([&](const Operand& input) {
      if (inputs & bit) request_columns(input.row(row + distance), width);
      bit *= 2;
    });
  }
};

}  // namespace ditfuse
