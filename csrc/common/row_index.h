// An integer for each row, which chooses one of several rows of another tensor.
#pragma once

#include "common/operand.h"

namespace ditfuse {

struct RowIndex {
  static constexpr int kOutOfRange = -1;

  Operand values;
  int64_t choices = 0;  // valid values are 0 to choices - 1

  // 0 when there is no index.
  DITFUSE_HOST_DEVICE int choice(uint32_t row) const {
    if (!values.present()) return 0;
    const auto index = load_integer<int64_t>(values.row(row).data, values.dtype);
    return index >= 0 && index < choices ? static_cast<int>(index) : kOutOfRange;
  }
};

}  // namespace ditfuse
