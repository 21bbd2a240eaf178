// Sines and cosines of t * scale * max_period^(-column / (half - shift)). The angle is formed and
// reduced in float64, so the error stays near 2^-23 however large t is.
#pragma once

#include <string>

#include "common/math.h"
#include "common/stream.h"
#include "common/tile.h"

namespace ditfuse {

struct TimestepEmbedding {
  // Computing a frequency costs more than a sine, so a thread reuses its frequencies for `group`
  // consecutive timesteps. To the elementwise engine, such a group is one row.
  int64_t rows;   // of groups
  int64_t width;  // frequencies
  uint32_t group;
  uint32_t timesteps;
  // The frequencies are a geometric series, so each run of kRun is the first run times one factor.
  // That takes one exp2 for every kRun columns.
  static constexpr int kRun = 4;
  double first_frequencies[kRun];  // in turns for each unit of t
  double octaves_per_column;
  Operand t;
  PitchedRows sines, cosines;
  PitchedRows padding;  // the zero column of an odd dim

  static std::string name() { return "timestep_embedding"; }
  bool packable(int count) const { return width % count == 0 && !padding.present(); }

  template <int kSize>
  struct Group {
    uint32_t begin, end;
    double frequencies[kSize];
  };

  template <class Tile>
  DITFUSE_HOST_DEVICE Group<Tile::kSize> prepare(const Tile& tile, uint32_t number) const {
    Group<Tile::kSize> result;
    result.begin = number * group;
    result.end = result.begin + group < timesteps ? result.begin + group : timesteps;
    tile.each([&](int i) {
      const auto column = static_cast<uint32_t>(tile.column(i));
      const double factor = exp2((column - column % kRun) * octaves_per_column);
      result.frequencies[i] = first_frequencies[column % kRun] * factor;
    });
    return result;
  }

  DITFUSE_HOST_DEVICE double timestep(uint32_t row) const {
    const char* const address = t.row(row).data;
    if (is_kernel_float(t.dtype)) return load_float(address, t.dtype);
    if (t.dtype == DType::kFloat64) return load_as<double>(address);
    return load_integer<double>(address, t.dtype);
  }

  template <class Tile>
  DITFUSE_HOST_DEVICE void operator()(const Tile& tile, const Group<Tile::kSize>& own) const {
    for (uint32_t row = own.begin; row < own.end; ++row) {
      const double time = timestep(row);
      typename Tile::Values sine, cosine;
      tile.each([&](int i) {
        const SineCosine both = sine_cosine(time * own.frequencies[i]);
        sine[i] = both.sine;
        cosine[i] = both.cosine;
      });
      tile.store(sines.row(row), sine);
      tile.store(cosines.row(row), cosine);
      if (padding.present() && tile.column(0) == 0) {
        store_float(padding.row(row).data, padding.dtype, 0.0f);
      }
    }
  }
};

void run_cpu(const TimestepEmbedding& op);
void run_cuda(const TimestepEmbedding& op, const Stream& stream);

}  // namespace ditfuse
