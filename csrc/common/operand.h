// How a kernel finds a tensor's elements. Every op sees its tensors as rows of columns.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "common/dtype.h"

namespace ditfuse {

// Row numbers are 31-bit so that dividing one takes three instructions. Offsets are 64-bit.
inline constexpr int64_t kMaxRows = (int64_t{1} << 31) - 1;

constexpr DITFUSE_SHARED int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Division by a fixed number as a multiplication, exact for dividends below 2^31.
struct Divisor {
  uint32_t multiplier = 0;
  uint32_t shift = 0;

  static Divisor of(int64_t divisor) {
    const auto d = static_cast<uint64_t>(divisor);
    uint32_t shift = 0;
    while ((uint64_t{1} << shift) < d) ++shift;
    return {static_cast<uint32_t>((((uint64_t{1} << shift) - d) << 32) / d + 1), shift};
  }

  DITFUSE_SHARED uint32_t divide(uint32_t n) const {
    return (static_cast<uint32_t>((uint64_t{n} * multiplier) >> 32) + n) >> shift;
  }
};

// One row of a tensor.
struct Span {
  char* data;
  int64_t step;  // bytes between columns; 0 repeats one value
  DType dtype;

  DITFUSE_SHARED Span offset(int64_t bytes) const { return {data + bytes, step, dtype}; }
  DITFUSE_SHARED Span from(int64_t column) const { return offset(column * step); }
  DITFUSE_SHARED Span every_other() const { return {data, 2 * step, dtype}; }
};

// Any strided or broadcast tensor: row r starts at
//   data + r * row_step + sum over jumps of (r / period) * bytes.
// A jump stands for a place where the strides stop being contiguous: a new frame, a new sample.
struct Operand {
  static constexpr int kMaxJumps = 3;

  struct Jump {
    Divisor period;
    int64_t bytes = 0;
  };

  char* data = nullptr;  // null when the operand is absent
  int64_t row_step = 0;
  int64_t column_step = 0;
  DType dtype = DType::kFloat32;
  uint8_t alignment = 0;  // of every row's start, in bytes, at most 16
  uint8_t jump_count = 0;
  Jump jumps[kMaxJumps];

  DITFUSE_SHARED bool present() const { return data != nullptr; }

  bool is_dense(DType of) const {
    return present() && dtype == of && column_step == float_size(of);
  }

  // Whether every row brings new, neighbouring columns from memory.
  bool streams() const { return row_step != 0 && column_step == float_size(dtype); }

  // Whether rows are neighbours in memory, and columns are not.
  bool is_transposed() const { return row_step == float_size(dtype) && column_step > row_step; }

  DITFUSE_SHARED Span first_row() const { return {data, column_step, dtype}; }

  DITFUSE_SHARED int64_t offset(uint32_t r) const {
    int64_t bytes = r * row_step;
    DITFUSE_UNROLL
    for (int j = 0; j < kMaxJumps; ++j) {
      if (j >= jump_count) break;
      bytes += jumps[j].period.divide(r) * jumps[j].bytes;
    }
    return bytes;
  }

  DITFUSE_SHARED Span row(uint32_t r) const { return first_row().offset(offset(r)); }

  // Whether `count` neighbouring columns can be moved by aligned vector instructions.
  bool packs(int count) const {
    const int size = info(dtype).size;
    return column_step == size && alignment % (count * size < 16 ? count * size : 16) == 0;
  }
};

// Dense rows with no jump between them, as those of a new tensor are.
struct EvenRows {
  char* data = nullptr;
  int64_t row_step = 0;
  DType dtype = DType::kFloat32;

  static EvenRows of(const Operand& rows) { return {rows.data, rows.row_step, rows.dtype}; }

  DITFUSE_SHARED bool present() const { return data != nullptr; }
  DITFUSE_SHARED Span row(uint32_t r) const {
    return {data + r * row_step, float_size(dtype), dtype};
  }
};

// Whether the packed kernels, which move `count` columns at a time, can take these operands.
// Streams (activations and results) share one dtype. A parameter has that dtype or float32,
// or is one value a row. Single elements may have any mix of dtypes.
inline bool packable(int count, int64_t width, std::initializer_list<const Operand*> streams,
                     std::initializer_list<const Operand*> parameters = {}) {
  const DType dtype = (*streams.begin())->dtype;
  const auto fits = [&](const Operand& operand, DType other) {
    return (count == 1 || operand.dtype == dtype || operand.dtype == other) && operand.packs(count);
  };
  for (const Operand* stream : streams) {
    if (stream->present() && !fits(*stream, dtype)) return false;
  }
  for (const Operand* parameter : parameters) {
    if (!parameter->present() || parameter->column_step == 0) continue;
    if (!fits(*parameter, DType::kFloat32)) return false;
  }
  return width % count == 0;
}

}  // namespace ditfuse
