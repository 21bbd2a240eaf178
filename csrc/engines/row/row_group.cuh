// The CUDA row groups, which differ in where the row is kept between sweeps. A group is the
// blockDim.x threads that share a threadIdx.y. The interface is described in engine.h.
#pragma once

#include "common/reduce.cuh"
#include "common/tile.cuh"
#include "engines/row/engine.h"

namespace ditfuse {

// Holds the whole row in registers, one tile a thread.
template <class TileType, class Reducer = RowReducer>
struct RegisterRowGroup : Reducer {
  using Tile = TileType;
  static constexpr bool kRowInRegisters = true;
  static constexpr bool kRowInSharedMemory = false;
  static constexpr bool kRoundsRow = false;

  Tile tile;

  DITFUSE_DEVICE explicit RegisterRowGroup(int64_t width)
      : tile(0, width, threadIdx.x, blockDim.x) {
    tile.precompute();
  }

  DITFUSE_DEVICE bool fits(int64_t) const { return true; }

  template <class F>
  DITFUSE_DEVICE void each_tile(int64_t, F&& f) const {
    f(tile);
  }
};

// Loops along a row of any width, and reads it from global memory again in each sweep.
template <class TileType, class Reducer = RowReducer>
struct LoopingRowGroup : Reducer {
  using Tile = TileType;
  using Total = double;  // so that a sum's error does not grow with the width
  static constexpr bool kRowInRegisters = false;
  static constexpr bool kRowInSharedMemory = false;
  static constexpr bool kRoundsRow = false;

  DITFUSE_DEVICE explicit LoopingRowGroup(int64_t) {}

  DITFUSE_DEVICE bool fits(int64_t width) const { return width <= blockDim.x * Tile::kSize; }

  template <class F>
  DITFUSE_DEVICE void each_tile(int64_t width, F&& f) const {
    for (int64_t begin = 0; begin < width; begin += blockDim.x * Tile::kSize) {
      f(Tile(begin, width, threadIdx.x, blockDim.x));
    }
  }
};

template <int kCount>
struct SharedMemoryTile : ElementTile<kCount, kWarpSize> {
  using ElementTile<kCount, kWarpSize>::ElementTile;

  static std::string name() { return "dense/shared_memory"; }
};

// Loops along a row that is too wide for registers. The first sweep saves the values in shared
// memory, and later sweeps read them from there. A thread reads back only what it wrote itself, so
// no barrier is needed.
template <int kCount>
class SharedMemoryRowGroup : public LoopingRowGroup<SharedMemoryTile<kCount>> {
 public:
  using LoopingRowGroup<SharedMemoryTile<kCount>>::LoopingRowGroup;
  using Values = Floats<kCount>;
  static constexpr bool kRowInSharedMemory = true;

  DITFUSE_DEVICE bool fits(int64_t) const { return false; }

  template <class F>
  DITFUSE_DEVICE void each_tile(int width, F&& f) const {
    for (begin_ = 0; begin_ < width; begin_ += blockDim.x * kCount) {
      f(SharedMemoryTile<kCount>(begin_, width, threadIdx.x, blockDim.x));
    }
    saved_ = true;
  }

  DITFUSE_DEVICE void save(const SharedMemoryTile<kCount>&, const Values& v) const {
    DITFUSE_UNROLL
    for (int i = 0; i < kCount; i += 4) quad(i) = {v[i], v[i + 1], v[i + 2], v[i + 3]};
  }

  // Returns false during the first sweep.
  DITFUSE_DEVICE bool restore(const SharedMemoryTile<kCount>&, Values& values) const {
    if (!saved_) return false;
    DITFUSE_UNROLL
    for (int i = 0; i < kCount; i += 4) {
      const float4 four = quad(i);
      memcpy(&values[i], &four, sizeof four);
    }
    return true;
  }

 private:
  // Where values i to i + 3 of the current tile are kept. Consecutive lanes use consecutive
  // float4s, which avoids bank conflicts.
  DITFUSE_DEVICE float4& quad(int i) const {
    extern __shared__ float4 quads[];
    const int lane = threadIdx.x % kWarpSize;
    return quads[(begin_ + (threadIdx.x - lane) * kCount + i * kWarpSize) / 4 + lane];
  }

  mutable int begin_ = 0;
  mutable bool saved_ = false;
};

template <int kCount>
struct JoinedTile : ElementTile<kCount> {
  using ElementTile<kCount>::ElementTile;

  static std::string name() { return "strided/joined"; }
};

// Loops along a row that is joined from two parts, and reads them again in each sweep.
template <class Tile>
class JoinedRowGroup : public LoopingRowGroup<Tile> {
 public:
  DITFUSE_DEVICE JoinedRowGroup(int width, int seam) : LoopingRowGroup<Tile>(width), seam_(seam) {}

  DITFUSE_DEVICE bool fits(int64_t) const { return false; }

  template <class F>
  DITFUSE_DEVICE void each_tile(int width, F&& f) const {
    each_step<int>(seam_, width, blockDim.x * Tile::kSize,
                   [&](int begin, int end) { f(Tile(begin, end, threadIdx.x, blockDim.x)); });
  }

 private:
  int seam_;
};

// Loops along a packed row, which may be joined. The first sweep rounds the values and saves them
// in shared memory. A wide row in registers would leave room for only two rows on an SM, and memory
// would idle while both compute. Here a thread needs few registers, and a 16-bit value two bytes.
// A thread reads back only what it wrote itself, so no barrier is needed.
template <class Tile>
class RoundedRowGroup : public JoinedRowGroup<Tile> {
 public:
  using Values = typename Tile::Values;
  static constexpr bool kRowInSharedMemory = true;
  static constexpr bool kRoundsRow = true;

  DITFUSE_DEVICE RoundedRowGroup(int width, int seam) : JoinedRowGroup<Tile>(width, seam) {
    extern __shared__ float4 quads[];
    row_ = static_cast<uint32_t>(__cvta_generic_to_shared(quads)) + threadIdx.y * width * kSize;
    // Otherwise the compiler derives the address anew for every vector.
    asm volatile("" : "+r"(row_));
  }

  template <class F>
  DITFUSE_DEVICE void each_tile(int width, F&& f) const {
    JoinedRowGroup<Tile>::each_tile(width, f);
    saved_ = true;
  }

  DITFUSE_DEVICE void save(const Tile& tile, const Values& values) const {
    each_vector(tile, [&](int pack, uint32_t address) {
      const auto rounded = Pack<typename Tile::Element, kCount>::of(values.values + pack * kCount);
      const uint32_t* const words = rounded.words;
      asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
                   "r"(words[1]), "r"(words[2]), "r"(words[3]));
    });
  }

  // Returns false during the first sweep.
  DITFUSE_DEVICE bool restore(const Tile& tile, Values& values) const {
    if (!saved_) return false;
    typename Tile::Loaded loaded;
    each_vector(tile, [&](int pack, uint32_t address) {
      uint32_t* const words = loaded.packs[pack].words;
      asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(address));
    });
    tile.each([&](int i) { values[i] = loaded[i]; });
    return true;
  }

 private:
  static constexpr int kCount = Tile::kSize / Tile::kVectors;
  static constexpr uint32_t kSize = sizeof(typename Tile::Element);

  template <class F>
  DITFUSE_DEVICE void each_vector(const Tile& tile, F&& f) const {
    DITFUSE_UNROLL
    for (int pack = 0; pack < Tile::kVectors; ++pack) {
      const auto column = static_cast<uint32_t>(tile.column(pack * kCount));
      if (tile.holds(pack)) f(pack, row_ + column * kSize);
    }
  }

  uint32_t row_;  // its address in shared memory
  mutable bool saved_ = false;
};

}  // namespace ditfuse
