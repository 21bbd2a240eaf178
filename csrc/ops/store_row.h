// The last stage of a row: storing it, either as an activation or as FP8 with a scale.
//
// A program that can do both is a template of its output, which is an Operand or an Fp8Rows.
#pragma once

#include <string>

#include "common/fp8.h"
#include "ops/stages.h"

namespace ditfuse {

// Contiguous rows of FP8, and a scale for each.
struct Fp8Rows {
  struct Row {
    const Fp8Rows* all;
    uint32_t number;
  };

  char* data;
  float* scales;
  int width;
  float min_scale;  // a normal float, so that its reciprocal is finite
  DType dtype;      // that the values are rounded to first, as the op's plain form returns them

  DITFUSE_HOST_DEVICE Row row(uint32_t r) const { return {this, r}; }
};

template <class Output>
using RowOf = decltype(std::declval<Output>().row(0));

template <class Output>
inline constexpr bool kIsFp8 = std::is_same_v<Output, Fp8Rows>;

// The start of the name of a program with this output.
template <class Output>
std::string output_name() {
  return kIsFp8<Output> ? "fp8_" : "";
}

// For `packable`. New rows of FP8 suit every kernel, so they count as absent.
inline const Operand* as_activation(const Operand& output) { return &output; }
inline const Operand* as_activation(const Fp8Rows&) {
  static const Operand kAbsent;
  return &kAbsent;
}

// Finding a row of FP8 takes one instruction, which is not worth two registers until then.
DITFUSE_HOST_DEVICE Fp8Rows::Row precomputed(Fp8Rows::Row row) { return row; }

// a / b, given inverse = 1 / b. The Newton step gives the quotient the bits that a division would,
// for a third of the instructions, unless the remainder underflows. Written this way, it also keeps
// the sign of a zero.
DITFUSE_HOST_DEVICE float divide(float a, float b, float inverse) {
  const float estimate = a * inverse;
  return fmaf(fmaf(estimate, b, -a), -inverse, estimate);
}

// finish(tile, values) turns the values of a sweep (see engines/row/engine.h) into the results.
template <class Group, class Sweep, class Finish>
DITFUSE_HOST_DEVICE void store_row(const Span& to, Group&, Sweep&& sweep, Finish&& finish) {
  sweep([&](const auto& tile, auto& values) {
    finish(tile, values);
    run_stages(tile, values, Store{to});
  });
}

// The scale depends on the whole row, so this takes two sweeps, and calls `finish` in both where
// the group does not keep the row.
template <class Group, class Sweep, class Finish>
DITFUSE_HOST_DEVICE void store_row(const Fp8Rows::Row& to, Group& group, Sweep&& sweep,
                                   Finish&& finish) {
  const Fp8Rows& rows = *to.all;
  const Max max;
  float largest = 0.0f;
  sweep([&](const auto& tile, auto& values) {
    finish(tile, values);
    largest = max(largest, tile.largest_rounded(rows.dtype, values));
    if constexpr (Group::kRowInRegisters) tile.round(rows.dtype, values);
  });
  largest = group.reduce(max, largest);
  // The division turns an infinity into NaN, so a row that is not finite is NaN throughout.
  const float scale = max(divide(largest, kFp8Max, 1.0f / kFp8Max), rows.min_scale);
  // With a tiny scale the remainders would underflow, so both sides of the division are magnified.
  constexpr float kMagnifier = 0x1p64f;
  const bool is_tiny = scale < 1.0f / kMagnifier;
  const float divisor = is_tiny ? scale * kMagnifier : scale;
  const float inverse = divide(1.0f, divisor, reciprocal(divisor));
  sweep([&](const auto& tile, auto& values) {
    if (!group.fits(rows.width)) finish(tile, values);
    if constexpr (!Group::kRowInRegisters && !Group::kRoundsRow) tile.round(rows.dtype, values);
    if (is_tiny) tile.each([&](int i) { values[i] *= kMagnifier; });
    tile.each([&](int i) { values[i] = divide(values[i], divisor, inverse); });
    tile.store_fp8(rows.data + int64_t{to.number} * rows.width, values);
    if (tile.starts_row()) rows.scales[to.number] = scale;
  });
}

}  // namespace ditfuse
