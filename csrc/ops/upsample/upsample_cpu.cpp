#include <cstring>

#include "engines/elementwise/engine_cpu.h"
#include "ops/upsample/upsample.h"

namespace ditfuse {
namespace {

// Stores in ascending order. Calling glibc's memmove for each row takes up to twice as long on an
// image that does not fit in the cache.
void copy_row(char* to, const char* from, int64_t bytes) {
  constexpr int64_t kStep = 32;
  // GCC would move a memcpy of this size in two halves.
  typedef char Vector __attribute__((vector_size(kStep), aligned(1), may_alias));
  int64_t done = 0;
  for (; done + kStep <= bytes; done += kStep)
    *reinterpret_cast<Vector*>(to + done) = *reinterpret_cast<const Vector*>(from + done);
  // For a row of a few channels, a call would cost more than the copy.
  for (; done + 8 <= bytes; done += 8) std::memcpy(to + done, from + done, 8);
  if (done < bytes) std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace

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
          copy_row(to + column * columns.stride, from, op.width * op.x.column_stride);
      }
    }
  });
}

}  // namespace ditfuse
