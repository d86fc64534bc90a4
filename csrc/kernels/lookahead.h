// Cache lines to fetch while arithmetic runs, so that the work after it does not wait for memory.
#pragma once

#include <span>

#include "kernels/simd.h"

namespace fulltilt::FULLTILT_ISA {

class Lookahead {
 public:
  void clear() { next_ = end_ = lines_, rate_ = 0; }

  void add(const float* start, Index floats) { add(start, 1, floats, floats); }

  // A block of a matrix.
  void add(const float* start, Index rows, Index stride, Index floats) {
    if (rows <= 0 || floats <= 0) return;
    if (floats == stride) floats *= std::exchange(rows, 1);
    const float** end = end_;
    for (; rows > 0 && end < lines_ + kCapacity; --rows, start += stride) {
      const Index into_line = reinterpret_cast<std::uintptr_t>(start) / sizeof(float) % 16;
      const Index count = std::min<Index>((into_line + floats + 15) >> 4, lines_ + kCapacity - end);
      // In whole groups, which are a vector store or two. The surplus falls on the next row or the spare entries.
      for (Index line = 0; line < count; line += kSpare) {
        for (Index i = 0; i < kSpare; ++i) end[line + i] = start + 16 * (line + i);
      }
      end += count;
    }
    std::fill_n(end, kSpare, end[-1]);
    end_ = end;
  }

  // Hands over up to `most` lines for the caller to fetch. It may also fetch the kSpare entries that follow them.
  std::span<const float* const> take(Index most) {
    const float** const first = next_;
    next_ += std::min(most, size());
    return {first, next_};
  }

  // The lines added so far will come evenly during this many multiplications, and not as early as they can.
  void spread_over(Index multiplications) { rate_ = static_cast<float>(size()) / std::max<Index>(multiplications, 1); }

  // How many lines to fetch during so many multiplications.
  Index due(Index multiplications) const {
    return rate_ > 0 ? std::min(size(), static_cast<Index>(rate_ * multiplications) + 1) : size();
  }

  Index size() const { return end_ - next_; }

 private:
  static constexpr Index kSpare = 8;
  static constexpr Index kCapacity = 6144;  // more would evict what is in use

  const float* lines_[kCapacity + kSpare];
  const float **next_ = lines_, **end_ = lines_;
  float rate_ = 0;  // lines for each multiplication
};

}  // namespace fulltilt::FULLTILT_ISA
