// The programs of the persistent norm kernel, which differ in where they keep the scale and shift.
// Beyond SpecializedFusedNorm's members, each has
//   kMaxWarps, kRegisters        the limits of its blocks
//   kPrefetches                  whether a block prefetches the row after its next one into L2
//   shared_bytes(threads)
//   blocks_for_each(samples, resident)
//                                how many blocks share a sample's rows, when the card runs
//                                `resident` blocks at once; 0 if this kernel would not pay
//   load_parameters(tile, row)   which the block calls once, before its first reduction
#pragma once

#include <cuda_pipeline_primitives.h>

#include "ops/norm/specialized.cuh"

namespace ditfuse {

// Stretches of rows that lie at one pitch and share their parameters.
struct Samples {
  int64_t count;
  int64_t rows;  // of each
};

// With fewer rows, a block's first load and last store cost more than the loop saves.
inline constexpr int64_t kMinRowsPerBlock = 4;

template <class Output, class Tile, class Parameter>
struct RegisterParameterNorm : SpecializedFusedNorm<Output, false, Tile, Parameter> {
  using Base = SpecializedFusedNorm<Output, false, Tile, Parameter>;
  using Base::Base;

  static std::string name() { return Base::name() + "/persistent"; }
  static constexpr int kMaxWarps = 8;
  // A vector takes 16 for the parameters in float32, 8 for this row and 4 for the next.
  static constexpr int kRegisters = 32 * (Tile::kVectors + 1);
  // The FP8 form runs in one wave. The plain form is bound by DRAM, which is slower once the blocks
  // have drifted apart. Its blocks therefore take short runs of rows, and prefetch.
  static constexpr bool kPrefetches = !kIsFp8<Output>;

  static int shared_bytes(int) { return 0; }

  static int64_t blocks_for_each(const Samples& samples, int64_t resident) {
    constexpr int64_t kMinBlocks = 16;  // which keeps the wave nearly full
    constexpr int64_t kShortRun = 8;
    const int64_t blocks = resident / samples.count;
    if (blocks < kMinBlocks || samples.rows < kMinRowsPerBlock * blocks) return 0;
    // Short runs need nearly two waves, or the last, mostly empty one costs more than they save.
    const bool takes_short_runs = kPrefetches && samples.rows >= (2 * kShortRun - 1) * blocks;
    return takes_short_runs ? samples.rows / kShortRun : blocks;
  }

  DITFUSE_DEVICE void load_parameters(const Tile& tile, typename Base::Row& row) const {
    tile.reload(row.scale, row.scales);
    tile.reload(row.shift, row.shifts);
  }
};

// For float32 parameters of rows so wide that registers would hold too few of them on an SM.
template <class Tile>
struct SharedParameterNorm : SpecializedFusedNorm<Operand, false, Tile, float> {
  using Base = SpecializedFusedNorm<Operand, false, Tile, float>;
  using Base::Base, Base::width;
  using Row = typename Base::Row;

  static std::string name() { return Base::name() + "/persistent/shared_memory"; }
  static constexpr int kMaxWarps = 16;
  // With 80, an SM holds two blocks of 384 threads.
  static constexpr int kRegisters = 80 + 2 * kSpareRegisters;
  static constexpr bool kPrefetches = true;

  static int shared_bytes(int threads) {
    return threads / kWarpSize * Tile::kVectors * sizeof(Slots);
  }

  // An SM holds few of these blocks, so they are launched in whole waves.
  static int64_t blocks_for_each(const Samples& samples, int64_t resident) {
    constexpr int64_t kRun = 16;
    const int64_t waves = ceil_div(samples.count * samples.rows, resident * kRun);
    const int64_t blocks = std::max<int64_t>(waves * resident / samples.count, 1);
    const bool fills_card = 8 * blocks * samples.count >= 7 * resident;
    return fills_card && samples.rows >= kMinRowsPerBlock * blocks ? blocks : 0;
  }

  // The barrier of the first reduction makes the copies visible to the other threads.
  DITFUSE_DEVICE void load_parameters(const Tile&, const Row& row) const {
    DITFUSE_DO_NOT_UNROLL
    for (unsigned i = threadIdx.x; i < width / 4; i += blockDim.x) {
      Slots& to = slots()[i / 2 / kWarpSize];
      const unsigned lane = i / 2 % kWarpSize, offset = i * sizeof(float4);
      __pipeline_memcpy_async(&to.scales[i % 2][lane], row.scale.data + offset, sizeof(float4));
      __pipeline_memcpy_async(&to.shifts[i % 2][lane], row.shift.data + offset, sizeof(float4));
    }
    __pipeline_commit();
    __pipeline_wait_prior(0);
  }

  // The slots of vectors past the row's end hold anything, and their results are not stored.
  template <class Group, class Sweep>
  DITFUSE_DEVICE void store(Group& group, const Row& row, Sweep&& sweep, NormStats stats) const {
    store_row(row.y, group, sweep, [&](const Tile& tile, auto& h) {
      const unsigned warps = blockDim.x / kWarpSize, lane = threadIdx.x % kWarpSize;
      tile.each([&](int i) {
        const Slots& from = slots()[i / 8 * warps + threadIdx.x / kWarpSize];
        const auto scales = bit_cast<Floats<4>>(from.scales[i / 4 % 2][lane]);
        const auto shifts = bit_cast<Floats<4>>(from.shifts[i / 4 % 2][lane]);
        h[i] = apply_scale(stats.normalize(h[i]), scales[i % 4]) + shifts[i % 4];
      });
    });
  }

 private:
  static_assert(Tile::kSize == 8 * Tile::kVectors);

  // The parameters for one vector of each lane in a warp. They are split into halves so that
  // consecutive lanes read consecutive float4s, which avoids bank conflicts.
  struct Slots {
    float4 scales[2][kWarpSize], shifts[2][kWarpSize];
  };

  static DITFUSE_DEVICE Slots* slots() {
    extern __shared__ float4 quads[];
    return reinterpret_cast<Slots*>(quads);
  }
};

}  // namespace ditfuse
