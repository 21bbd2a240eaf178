#include <cstring>

#include "engines/elementwise/engine_cpu.h"
#include "ops/upsample/upsample.h"

namespace ditfuse {

void run_cpu(const Upsample& op) {
  const int64_t copies = op.copies[0].size * op.copies[1].size * op.copies[2].size;
  if (!op.x.is_dense(op.dtype()) || !op.out.is_dense(op.dtype()))
    return run_elementwise(op, copies);
  // Dense rows are copied as they are, with no conversion to float32 and back.
  cpu_variant<Upsample>.count_launch();
  const Axis frames = op.copies[0], lines = op.copies[1], columns = op.copies[2];
  parallel_for(op.rows, op.width * copies, [&](int64_t row) {
    const char* const from = op.x.row(static_cast<uint32_t>(row)).data;
    char* const first = op.out.row(static_cast<uint32_t>(row)).data;
    for (int64_t frame = 0; frame < frames.size; ++frame) {
      for (int64_t line = 0; line < lines.size; ++line) {
        char* const to = first + frame * frames.stride + line * lines.stride;
        for (int64_t column = 0; column < columns.size; ++column)
          std::memmove(to + column * columns.stride, from, op.width * op.x.column_stride);
      }
    }
  });
}

}  // namespace ditfuse
