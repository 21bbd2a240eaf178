#include "common/long_floats.h"

namespace ditfuse {
namespace {

// Aligned, so that no vector straddles two cache lines.
struct alignas(64) Buffer {
  float values[LongFloats::kSize];
  Buffer* next;
};

struct SpareBuffers {
  Buffer* first = nullptr;

  ~SpareBuffers() {
    while (first) delete std::exchange(first, first->next);
  }
};

thread_local SpareBuffers spare;

}  // namespace

float* take_buffer() {
  Buffer*& first = spare.first;
  return (first ? std::exchange(first, first->next) : new Buffer)->values;
}

void return_buffer(float* values) noexcept {
  auto* const buffer = reinterpret_cast<Buffer*>(values);
  buffer->next = std::exchange(spare.first, buffer);
}

}  // namespace ditfuse
