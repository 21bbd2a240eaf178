// One thread of the packed rotary kernels, forward and backward, and the test for inputs that they
// can take. A thread holds eight channels of a head, which are four whole pairs, so a rotation
// needs no exchange between threads.
#pragma once

#include <algorithm>

#include "common/constant.h"
#include "common/pack.cuh"
#include "common/prefetch.cuh"
#include "ops/rope/rope.h"

namespace ditfuse {

inline constexpr int kChannelsPerThread = 8;

// kComplex is for the real and imaginary parts of a complex64 table: one value a pair, in every
// other float.
enum class TableForm : uint8_t { kPerChannel, kPerPair, kComplex };

struct RopeTables {
  TableForm form;
  int64_t cos_to_sin;  // bytes; the two tables have the same strides

  static RopeTables of(const RopeSettings& rope) {
    const Operand &cos = rope.cos.tokens, &sin = rope.sin.tokens;
    const auto is_complex_part = [](const Operand& table) {
      return table.dtype == DType::kFloat32 && table.column_stride == 2 * sizeof(float);
    };
    const bool complex = is_complex_part(cos) && is_complex_part(sin);
    const TableForm per_pair = complex ? TableForm::kComplex : TableForm::kPerPair;
    return {rope.table_per_pair ? per_pair : TableForm::kPerChannel,
            reinterpret_cast<intptr_t>(sin.data) - reinterpret_cast<intptr_t>(cos.data)};
  }
};

template <class T, bool kInterleaved>
class RopeThread {
 public:
  using Channels = Floats<kChannelsPerThread>;
  static constexpr int kQuad = kChannelsPerThread / 2;

  // `rank` is the thread's number within its head. Its channels are two runs of four ("quads").
  // When pairs are interleaved the quads are adjacent; otherwise each channel of the first is
  // paired with one of the second. Threads past rotary_size split the unrotated channels in the
  // same way.
  DITFUSE_DEVICE RopeThread(const RopeSettings& rope, int rank)
      : first_pair_(rank * kQuad), rotates_(rank * kChannelsPerThread < rope.rotary_size) {
    const int half = rope.rotary_size / 2;
    low_ = kInterleaved ? rank * kChannelsPerThread : first_pair_ + (rotates_ ? 0 : half);
    gap_ = rotates_ ? half : rope.head_size / 2 - half;
  }

  DITFUSE_DEVICE bool rotates() const { return rotates_; }

  // The address of this thread's first channel in a head, for load and store.
  DITFUSE_DEVICE char* within(const Span& head) const { return head.data + low_ * sizeof(T); }

  template <class F>
  static DITFUSE_DEVICE void each(F&& f) {
    DITFUSE_UNROLL
    for (int i = 0; i < kChannelsPerThread; ++i) f(i);
  }

  // The thread's channels of one head in their storage format. They are one vector if they are
  // adjacent and fit in 16 bytes, and otherwise two.
  static constexpr int kRun = kInterleaved && sizeof(T) == 2 ? kChannelsPerThread : kQuad;
  using Head = Packs<T, kRun, kChannelsPerThread / kRun>;

  template <Caching kCaching = Caching::kDefault>
  DITFUSE_DEVICE void load(const char* from, Head& head) const {
    DITFUSE_UNROLL
    for (int i = 0; i < kChannelsPerThread; i += kRun) {
      head.packs[i / kRun].template load<kCaching>(from + (i ? gap() : 0) * sizeof(T));
    }
  }

  DITFUSE_DEVICE void store(char* to, const Channels& values) const {
    DITFUSE_UNROLL
    for (int i = 0; i < kChannelsPerThread; i += kRun) {
      Pack<T, kRun>::of(values.values + i).store(to + (i ? gap() : 0) * sizeof(T));
    }
  }

  DITFUSE_DEVICE void prefetch_l2(const char* from) const {
    prefetch_line_l2(from);
    if (!kInterleaved) prefetch_line_l2(from + gap() * sizeof(T));
  }

  DITFUSE_DEVICE void prefetch_tables_l2(const Span& span, const RopeTables& tables) const {
    const char* const first =
        span.from(tables.form == TableForm::kPerChannel ? low_ : first_pair_).data;
    prefetch_line_l2(first);
    prefetch_line_l2(first + tables.cos_to_sin);
  }

  DITFUSE_DEVICE void write_floats(char* head, const float* values) const {
    Pack<float, kQuad>::of(values).store(head + low_ * sizeof(float));
    Pack<float, kQuad>::of(values + kQuad).store(head + (low_ + gap()) * sizeof(float));
  }

  DITFUSE_DEVICE void read_channels(const Span& span, Channels& values) const {
    with_parameter_type(span.dtype, [&](auto type) {
      const Quads<decltype(type)> quads = read_quads<decltype(type)>(span.data);
      each([&](int i) { values[i] = quads[i]; });
    });
  }

  // Both loads are issued before either result is used, so that their latencies overlap.
  DITFUSE_DEVICE void read_tables(const Span& span, const RopeTables& tables, Channels& cos,
                                  Channels& sin) const {
    const auto spread = [&](auto&& cosines, auto&& sines) {
      DITFUSE_UNROLL
      for (int pair = 0; pair < kQuad; ++pair) {
        cos[first(pair)] = cos[second(pair)] = cosines(pair);
        sin[first(pair)] = sin[second(pair)] = sines(pair);
      }
    };
    if (tables.form == TableForm::kComplex) {
      const char* const parts = span.data + first_pair_ * 8;
      return spread(
          [&](int pair) { return ditfuse::load_as<float>(parts + 8 * pair); },
          [&](int pair) { return ditfuse::load_as<float>(parts + tables.cos_to_sin + 8 * pair); });
    }
    with_parameter_type(span.dtype, [&](auto type) {
      using U = decltype(type);
      if (tables.form == TableForm::kPerChannel) {
        const Quads<U> cosines = read_quads<U>(span.data);
        const Quads<U> sines = read_quads<U>(span.data + tables.cos_to_sin);
        each([&](int i) { cos[i] = cosines[i], sin[i] = sines[i]; });
      } else {
        Pack<U, kQuad> cosines, sines;
        const char* const pairs = span.data + first_pair_ * sizeof(U);
        cosines.template load<Caching::kDefault>(pairs);
        sines.template load<Caching::kDefault>(pairs + tables.cos_to_sin);
        spread([&](int pair) { return cosines[pair]; }, [&](int pair) { return sines[pair]; });
      }
    });
  }

  static DITFUSE_DEVICE void transpose(Channels& sin) {
    DITFUSE_UNROLL
    for (int pair = 0; pair < kQuad; ++pair) transpose_sines(sin[first(pair)], sin[second(pair)]);
  }

  static DITFUSE_DEVICE void rotate_pairs(Channels& values, const Channels& cos,
                                          const Channels& sin) {
    DITFUSE_UNROLL
    for (int pair = 0; pair < kQuad; ++pair) {
      const int a = first(pair), b = second(pair);
      rotate(values[a], values[b], cos[a], sin[a], cos[b], sin[b]);
    }
  }

 private:
  static constexpr DITFUSE_DEVICE int first(int pair) { return kInterleaved ? 2 * pair : pair; }
  static constexpr DITFUSE_DEVICE int second(int pair) {
    return first(pair) + (kInterleaved ? 1 : kQuad);
  }

  template <class F>
  static DITFUSE_DEVICE void with_parameter_type(DType dtype, F&& f) {
    if (std::is_same_v<T, float> || dtype == DType::kFloat32) return f(float{});
    f(T{});
  }

  template <class U>
  struct Quads {
    Pack<U, kQuad> low, high;
    DITFUSE_DEVICE float operator[](int i) const { return i < kQuad ? low[i] : high[i - kQuad]; }
  };

  template <class U>
  DITFUSE_DEVICE Quads<U> read_quads(const char* head) const {
    Quads<U> quads;
    const char* const low = head + low_ * sizeof(U);
    quads.low.template load<Caching::kDefault>(low);
    quads.high.template load<Caching::kDefault>(low + gap() * sizeof(U));
    return quads;
  }

  DITFUSE_DEVICE uint32_t gap() const { return kInterleaved ? kQuad : gap_; }

  uint32_t first_pair_;
  bool rotates_;
  uint32_t low_;  // the first quad's channel
  uint32_t gap_;  // channels from there to the second
};

// The part of the tile interface that the norm's statistics need, for a thread's channels of one
// head. A head that is not `live` adds nothing.
struct HeadTile {
  bool live;

  template <class F>
  DITFUSE_DEVICE float reduce(Sum, F&& f) const {
    float total = 0.0f;
    DITFUSE_UNROLL
    for (int i = 0; i < kChannelsPerThread; ++i) total = f(i, total);
    return live ? total : 0.0f;
  }
};

// Whether a thread's eight channels are adjacent. Without a rotation either arrangement works, and
// this one has the wider loads.
inline bool holds_neighbours(const RopeSettings& rope) {
  return rope.interleaved || rope.rotary_size == 0;
}

inline bool same_strides(const HeadOperand& a, const HeadOperand& b) {
  const Operand &x = a.tokens, &y = b.tokens;
  for (int j = 0; j < Operand::kMaxOuterStrides; ++j) {
    if (x.outer_strides[j].bytes != y.outer_strides[j].bytes) return false;
  }
  return x.dtype == y.dtype && x.row_stride == y.row_stride && a.head_stride == b.head_stride;
}

// Whether RopeThread's vector loads and stores can take this side's tensors.
inline bool suits_rope_threads(const RopeSettings& rope, const RopeSide& side,
                               std::initializer_list<const Operand*> activations) {
  const auto readable = [&](const HeadOperand& parameter) {
    const Operand& own = parameter.tokens;
    return !own.present() || (own.is_vectorizable(kChannelsPerThread / 2) &&
                              (own.dtype == side.x.tokens.dtype || own.dtype == DType::kFloat32));
  };
  const int count = holds_neighbours(rope) ? kChannelsPerThread : kChannelsPerThread / 2;
  const bool complex = RopeTables::of(rope).form == TableForm::kComplex;
  return packable(count, rope.head_size, activations) && readable(side.weight) &&
         readable(side.bias) && rope.head_size % kChannelsPerThread == 0 &&
         rope.rotary_size % kChannelsPerThread == 0 && same_strides(rope.cos, rope.sin) &&
         (complex || (readable(rope.cos) && readable(rope.sin)));
}

// Calls f with a value of the side's type, and with Constants for interleaved and across heads.
template <class F>
void with_rope_thread(const RopeSettings& rope, const RopeSide& side, F&& f) {
  with_float_type(side.x.tokens.dtype, [&](auto type) {
    with_constant(holds_neighbours(rope), [&](auto interleaved) {
      with_constant(side.across_heads,
                    [&](auto across_heads) { f(type, interleaved, across_heads); });
    });
  });
}

template <class T>
std::string packed_rope_name(bool interleaved, bool across_heads) {
  return std::string(info(kDTypeOf<T>).name) + (interleaved ? "/neighbours" : "/halves") +
         (across_heads ? "/token" : "/head");
}

}  // namespace ditfuse
