#include "engines/gather/gather.h"

#include "common/cpu.h"
#include "common/variant.h"

namespace ditfuse {

void run_cpu(const Gather& gather) {
  constexpr int kTile = Gather::kTile;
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
      for (int64_t row = top; row < std::min(top + kTile, gather.rows.count); ++row) {
        const char* const from = gather.source + gather.rows.offset(row);
        T* const to = reinterpret_cast<T*>(gather.target) + row * gather.columns.count + left;
        for (int64_t c = 0; c < width; ++c) to[c] = load_as<T>(from + offsets[c]);
      }
    });
  });
}

}  // namespace ditfuse
