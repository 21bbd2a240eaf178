// Turns a run-time flag into a template argument.
#pragma once

#include "common/macros.h"

namespace ditfuse {

// Like std::bool_constant, whose conversion cannot be called from device code.
template <bool kValue>
struct Constant {
  constexpr DITFUSE_HOST_DEVICE operator bool() const { return kValue; }
};

template <class F>
void with_constant(bool value, F&& f) {
  if (value) return f(Constant<true>{});
  f(Constant<false>{});
}

}  // namespace ditfuse
