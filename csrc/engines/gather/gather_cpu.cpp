#include "engines/gather/gather.h"

#include <cstring>

#include "common/cpu.h"
#include "common/variant.h"

namespace ditfuse {
namespace {

constexpr int kTile = Gather::kTile;

// Copies a tile whose columns are contiguous in the source. They are read whole into a buffer
// first: with a stride that is a power of two, they would evict each other from L1.
template <class T>
void transpose_tile(const char* from, const int64_t* column_offsets, T* to, int64_t pitch) {
  constexpr int kColumns = 128 / sizeof(T) < kTile ? 128 / sizeof(T) : kTile;
  T buffer[kColumns][kTile];
  for (int first = 0; first < kTile; first += kColumns) {
    for (int c = 0; c < kColumns; ++c)
      std::memcpy(buffer[c], from + column_offsets[first + c], sizeof buffer[c]);
    for (int row = 0; row < kTile; ++row) {
      for (int c = 0; c < kColumns; ++c) to[row * pitch + first + c] = buffer[c][row];
    }
  }
}

}  // namespace

void run_cpu(const Gather& gather) {
  cpu_variant<Gather>.count_launch();
  const int64_t across = ceil_div(gather.columns.count, kTile);
  with_element_type(gather.element_size, [&](auto type) {
    using T = decltype(type);
    parallel_for(ceil_div(gather.rows.count, kTile) * across, kTile * kTile, [&](int64_t tile) {
      const int64_t top = tile / across * kTile;
      const int64_t left = tile % across * kTile;
      const int64_t width = std::min<int64_t>(gather.columns.count - left, kTile);
      int64_t offsets[kTile];
      for (int64_t c = 0; c < width; ++c) offsets[c] = gather.columns.offset(left + c);
      const Axis& down = gather.rows.axes[0];
      if (width == kTile && down.stride == sizeof(T) && top % down.size + kTile <= down.size) {
        T* const to = reinterpret_cast<T*>(gather.target) + top * gather.columns.count + left;
        return transpose_tile(gather.source + gather.rows.offset(top), offsets, to,
                              gather.columns.count);
      }
      for (int64_t row = top; row < std::min(top + kTile, gather.rows.count); ++row) {
        const char* const from = gather.source + gather.rows.offset(row);
        T* const to = reinterpret_cast<T*>(gather.target) + row * gather.columns.count + left;
        for (int64_t c = 0; c < width; ++c) to[c] = load_as<T>(from + offsets[c]);
      }
    });
  });
}

}  // namespace ditfuse
