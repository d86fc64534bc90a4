// Cache lines to fetch while arithmetic runs, so that the work after it does not wait for memory.
#pragma once

#include <span>

#include "kernels/simd.h"

namespace fulltilt::FULLTILT_ISA {

class Lookahead {
 public:
  void clear() { next_ = end_ = lines_; }

  void add(const float* start, Index floats) {
    const Index into_line = reinterpret_cast<std::uintptr_t>(start) / sizeof(float) % 16;
    const Index count = std::min<Index>(floats ? ceil_div(into_line + floats, 16) : 0, lines_ + kCapacity - end_);
    for (Index line = 0; line < count; ++line) end_[line] = start + 16 * line;
    end_ += count;
    std::fill_n(end_, kSpare, start);
  }

  // A block of a matrix.
  void add(const float* start, Index rows, Index stride, Index floats) {
    if (floats == stride) return add(start, rows * floats);
    for (Index row = 0; row < rows; ++row) add(start + row * stride, floats);
  }

  // Hands over up to `most` lines for the caller to fetch. It may also fetch the kSpare entries that follow them.
  std::span<const float* const> take(Index most) {
    const float** const first = next_;
    next_ += std::min<Index>(most, end_ - next_);
    return {first, next_};
  }

 private:
  static constexpr Index kSpare = 8;
  static constexpr Index kCapacity = 6144;  // more would evict what is in use

  const float* lines_[kCapacity + kSpare];
  const float **next_ = lines_, **end_ = lines_;
};

}  // namespace fulltilt::FULLTILT_ISA
