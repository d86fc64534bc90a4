// The matrix product under every dense convolution. It allocates nothing and runs on one thread.
#pragma once

#include "kernels/simd.h"

namespace fulltilt::FULLTILT_ISA {

// Columns that one register tile covers.
constexpr Index kPanel = (kRegisters == 32 ? 4 : 2) * kLanes;
// Floats of a block that is used again and again, and so should stay in a core's second-level cache.
constexpr Index kCachedFloats = 150'000;

// Cache lines to fetch while a product runs, so that the work after it does not wait for memory.
class Lookahead {
 public:
  static constexpr Index kCapacity = 8192;

  void clear() { next_ = end_ = lines_; }
  void add(const float* start, Index floats) {
    const Index count = std::min(ceil_div(floats, 16), lines_ + kCapacity - end_);
    for (Index line = 0; line < count; ++line) end_[line] = start + 16 * line;
    end_ += count;
  }
  // Hands over up to `most` lines for the caller to fetch.
  std::span<const float* const> take(Index most) {
    const float** const first = next_;
    next_ += std::min(most, end_ - next_);
    return {first, next_};
  }

 private:
  const float* lines_[kCapacity];
  const float **next_ = lines_, **end_ = lines_;
};

// out = left * right, on top of `bias` (a row) or, with `accumulate`, of what `out` holds.
struct Product {
  Index rows, columns, depth;
  const float* left;  // read one float at a time, so in any order
  Index left_row_stride, left_depth_stride;
  const float* right;  // its rows can be read up to a whole number of vectors
  Index right_stride;
  float* out;
  Index out_stride;
  bool accumulate = false;
  const float* bias = nullptr;
};

void multiply(const Product& product, Lookahead& lookahead);

// A row stride for a scratch matrix. An odd number of cache lines spreads a column over all of the cache's sets.
constexpr Index padded_stride(Index columns) {
  return columns <= kPanel ? round_up(columns, kLanes) : (ceil_div(columns, 16) | 1) * 16;
}

}  // namespace fulltilt::FULLTILT_ISA
