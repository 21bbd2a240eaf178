// Storage for a long CPU tile's values. It is on the heap, because a few such tiles would overflow
// the 128 KB stack that some threads have.
#pragma once

#include <utility>

namespace ditfuse {

// Each thread keeps a free list until it exits, and gets back the buffer that it used last, which
// is still in cache. The malloc attribute tells the compiler that a buffer aliases nothing, which
// it needs to vectorise.
[[gnu::malloc, gnu::returns_nonnull, gnu::assume_aligned(64)]] float* take_buffer();
void return_buffer(float* buffer) noexcept;

// Indexed like Floats. The values start undefined, even after `{}`.
class LongFloats {
 public:
  static constexpr int kSize = 6144;

  LongFloats() : values_(take_buffer()) {}
  LongFloats(LongFloats&& other) noexcept : values_(std::exchange(other.values_, nullptr)) {}
  LongFloats& operator=(LongFloats&& other) noexcept {
    std::swap(values_, other.values_);
    return *this;
  }
  ~LongFloats() {
    if (values_) return_buffer(values_);
  }

  float* data() { return values_; }
  const float* data() const { return values_; }
  float& operator[](int i) { return values_[i]; }
  float operator[](int i) const { return values_[i]; }
  void keep_packed() {}

 private:
  float* values_;
};

}  // namespace ditfuse
