#include "kernels/rounding.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

// The squares are taken of magnified values, since gradients are far more often tiny than activations are huge.
constexpr float kMagnification = 0x1p30f, kSmallest = 0x1p-70f, kLargest = 0x1p26f;
// Rounding can add at most half the root of the depth to the norm, and its square must stay below 2^31.
constexpr float kLongestNorm = 46'000, kLargestInteger = 32'767;

struct Extent {
  Vec largest{}, squares{};

  FULLTILT_INLINE void include(Vec value) {
    const Vec magnified = value * kMagnification;
    largest = maximum(largest, as_floats(as_ints(value) & 0x7fffffff));
    squares = fma(magnified, magnified, squares);
  }

  FULLTILT_INLINE void include(const Extent& other) {
    largest = maximum(largest, other.largest), squares += other.squares;
  }

  // A NaN shows only in the squares.
  FULLTILT_INLINE bool can_be_rounded() const {
    const Ints fits = (squares == squares) & (largest <= kLargest) & ((largest >= kSmallest) | (largest == 0));
    return largest_lane(fits ? Vec{} : splat(1)) == 0;
  }

  FULLTILT_INLINE Vec unit() const {
    const Vec by_norm = sqrt(squares) * (1 / (kMagnification * kLongestNorm));
    return largest == 0 ? splat(1) : maximum(by_norm, largest * (1 / kLargestInteger));
  }
};

FULLTILT_INLINE Vec pair(Vec first, Vec second, Vec scale) {
  const auto rounded = [=](Vec value) FULLTILT_INLINE_LAMBDA {
    return reinterpret_cast<Bits>(fma(value, scale, splat(0x1.8p23f)));  // the sum's lowest bits are the integer
  };
  return reinterpret_cast<Vec>((rounded(first) & 0xffff) | (rounded(second) << 16));
}

FULLTILT_INLINE Extent extent_by_lane(const float* row, Index depth) {
  Extent even, odd;
  Index at = 0;
  for (; at + 2 * kLanes <= depth; at += 2 * kLanes) even.include(load(row + at)), odd.include(load(row + at + kLanes));
  for_each_vector(depth - at,
                  [&](Index rest, int lanes) FULLTILT_INLINE_LAMBDA { even.include(load(row + at + rest, lanes)); });
  even.include(odd);
  return even;
}

FULLTILT_INLINE void round_row(const float* row, Index depth, Vec scale, float* pairs) {
  for (; depth >= 2 * kLanes; depth -= 2 * kLanes, row += 2 * kLanes, pairs += kLanes) {
    store(pairs, pair(load(row), load(row + kLanes), scale));
  }
  if (depth == 0) return;
  const int rest = static_cast<int>(depth);
  const Vec second = rest > kLanes ? load(row + kLanes, rest - kLanes) : Vec{};
  store(pairs, pair(load(row, std::min(rest, kLanes)), second, scale));
}

}  // namespace

bool round_rows(const float* from, Index stride, Index rows, Index depth, float* pairs, Index pair_stride,
                float* units) {
  // A vector's worth of rows at a time, so that one transposition gathers each row's lanes.
  for (Index first = 0; first < rows; first += kLanes) {
    const Index count = std::min<Index>(kLanes, rows - first);
    Vec largest[kLanes] = {}, squares[kLanes] = {};
    for (Index i = 0; i < count; ++i) {
      const Extent extent = extent_by_lane(from + (first + i) * stride, depth);
      largest[i] = extent.largest, squares[i] = extent.squares;
    }
    transpose(largest), transpose(squares);
    Extent extent;
    FULLTILT_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) extent.include(Extent{largest[lane], squares[lane]});
    if (!extent.can_be_rounded()) return false;
    store(units + first, extent.unit());
    const Vec scales = 1.f / extent.unit();
    for (Index i = 0; i < count; ++i) {
      round_row(from + (first + i) * stride, depth, splat(scales[i]), pairs + (first + i) * pair_stride);
    }
  }
  return true;
}

bool round_columns(const float* from, Index stride, Index depth, Index columns, float* pairs, Index pair_stride,
                   float* units) {
  bool succeeds = true;
  for_each_vector(columns, [&, from, stride, depth, pair_stride](Index column, int lanes) FULLTILT_INLINE_LAMBDA {
    const auto step = [=](Index k) FULLTILT_INLINE_LAMBDA { return load(from + k * stride + column, lanes); };
    Extent extents[4];
    Index k = 0;
    for (; k + 4 <= depth; k += 4) {
      FULLTILT_UNROLL
      for (int i = 0; i < 4; ++i) extents[i].include(step(k + i));
    }
    Extent& extent = extents[0];
    for (; k < depth; ++k) extent.include(step(k));
    FULLTILT_UNROLL
    for (int i = 1; i < 4; ++i) extent.include(extents[i]);
    succeeds &= extent.can_be_rounded();
    store(units + column, extent.unit());
    const Vec scales = 1.f / extent.unit();
    float* to = pairs + column;
    for (k = 0; k + 2 * kLanes <= depth; k += 2 * kLanes) {
      for (Index i = k; i < k + kLanes; ++i, to += pair_stride) store(to, pair(step(i), step(i + kLanes), scales));
    }
    for (Index i = k; i < std::min(k + kLanes, depth); ++i, to += pair_stride) {
      store(to, pair(step(i), i + kLanes < depth ? step(i + kLanes) : Vec{}, scales));
    }
  });
  return succeeds;
}

}  // namespace fulltilt::FULLTILT_ISA
