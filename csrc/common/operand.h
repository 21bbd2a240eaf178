// How a kernel finds a tensor's elements. Every tensor is seen as a matrix: the last axis holds the
// columns, and the other axes are flattened into rows. All strides are in bytes.
#pragma once

#include <cstdint>

#include "common/divisor.h"
#include "common/dtype.h"

namespace ditfuse {

// One row of a tensor.
struct Span {
  char* data;
  int64_t stride;  // between columns; 0 broadcasts one value along the row
  DType dtype;

  DITFUSE_HOST_DEVICE Span offset(int64_t bytes) const { return {data + bytes, stride, dtype}; }
  DITFUSE_HOST_DEVICE Span from(int64_t column) const { return offset(column * stride); }
  DITFUSE_HOST_DEVICE Span every_other() const { return {data, 2 * stride, dtype}; }
};

// Any strided or broadcast tensor. Row r starts at
//   data + r * row_stride + sum over outer_strides of (r / period) * bytes.
// There is one outer stride for each axis that cannot be merged with the axis inside it, and its
// `bytes` is the correction to apply every `period` rows. For example, a [B, 1, D] scale beside a
// [B, S, D] activation has a row_stride of 0 and one outer stride with a period of S.
struct Operand {
  static constexpr int kMaxOuterStrides = 3;

  struct OuterStride {
    Divisor period;
    int64_t bytes = 0;
  };

  char* data = nullptr;  // null when the operand is absent
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  DType dtype = DType::kFloat32;
  uint8_t alignment = 0;  // of every row's start, in bytes, at most 16
  uint8_t outer_count = 0;
  OuterStride outer_strides[kMaxOuterStrides];

  DITFUSE_HOST_DEVICE bool present() const { return data != nullptr; }

  bool is_dense(DType of) const {
    return present() && dtype == of && column_stride == float_size(of);
  }

  // Whether the columns are contiguous and each row is new memory, as opposed to a broadcast.
  bool has_own_dense_rows() const { return row_stride != 0 && column_stride == float_size(dtype); }

  // Whether the memory is contiguous down the rows instead of along them.
  bool is_transposed() const {
    return row_stride == float_size(dtype) && column_stride > row_stride;
  }

  DITFUSE_HOST_DEVICE Span first_row() const { return {data, column_stride, dtype}; }

  DITFUSE_HOST_DEVICE int64_t offset(uint32_t r) const {
    int64_t bytes = r * row_stride;
    DITFUSE_UNROLL
    for (int j = 0; j < kMaxOuterStrides; ++j) {
      if (j >= outer_count) break;
      bytes += outer_strides[j].period.divide(r) * outer_strides[j].bytes;
    }
    return bytes;
  }

  DITFUSE_HOST_DEVICE Span row(uint32_t r) const { return first_row().offset(offset(r)); }

  // The same `rows` rows, from the last to the first.
  Operand reversed(int64_t rows) const {
    Operand result = *this;
    result.data += offset(static_cast<uint32_t>(rows - 1));
    result.row_stride = -row_stride;
    for (OuterStride& outer : result.outer_strides) outer.bytes = -outer.bytes;
    return result;
  }

  // Whether aligned vector instructions can move `count` consecutive columns.
  bool is_vectorizable(int count) const {
    const int size = info(dtype).size;
    return column_stride == size && alignment % (count * size < 16 ? count * size : 16) == 0;
  }
};

// Contiguous rows at a constant pitch, as in a new tensor. Finding a row costs less than an
// Operand's divisions.
struct PitchedRows {
  char* data = nullptr;
  int64_t row_stride = 0;
  DType dtype = DType::kFloat32;

  static PitchedRows of(const Operand& rows) { return {rows.data, rows.row_stride, rows.dtype}; }

  DITFUSE_HOST_DEVICE bool present() const { return data != nullptr; }
  DITFUSE_HOST_DEVICE Span row(uint32_t r) const {
    return {data + r * row_stride, float_size(dtype), dtype};
  }
};

}  // namespace ditfuse
