// Registers a family's ops. Each is registered twice: as `name`, to which Python adds autograd, and
// as `_name`, without it, for calls that need no gradient and should not pay for that layer.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>

namespace ditfuse {

struct OpEntry {
  const char* name;
  std::string signature;
  void (*kernel)(StableIValue*, uint64_t, uint64_t);
};

// The end of a signature with several results.
inline std::string returns(int tensors) {
  std::string text = " -> (Tensor";
  while (--tensors > 0) text += ", Tensor";
  return text + ")";
}

template <class Library, class Entries>
void define_ops(Library& library, const Entries& entries) {
  for (const OpEntry& entry : entries) {
    for (const std::string prefix : {"", "_"}) {
      library.def((prefix + entry.name + entry.signature).c_str());
    }
  }
}

template <class Library, class Entries>
void implement_ops(Library& library, const Entries& entries) {
  for (const OpEntry& entry : entries) {
    for (const std::string prefix : {"", "_"}) {
      library.impl((prefix + entry.name).c_str(), entry.kernel);
    }
  }
}

}  // namespace ditfuse

#define DITFUSE_REGISTER(entries)                                           \
  STABLE_TORCH_LIBRARY_FRAGMENT(ditfuse, m) { define_ops(m, entries); }     \
  STABLE_TORCH_LIBRARY_IMPL(ditfuse, CPU, m) { implement_ops(m, entries); } \
  STABLE_TORCH_LIBRARY_IMPL(ditfuse, CUDA, m) { implement_ops(m, entries); }
