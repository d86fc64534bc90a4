// The sums of each channel's values and of their squares, for a batch norm. A convolution takes them from each block of
// its result while that is in cache, which saves the norm a pass through memory.
#pragma once

#include "kernels/channel_sums.h"

namespace fulltilt::FULLTILT_ISA {

// Each of a convolution's parts has sums of its own. Without a result, nothing is done.
class Moments {
 public:
  Moments(double* result, Index parts, Index channels);

  // Only one task may have these channels in this part.
  void start(Index part, Range channels) const;
  void add(Index part, Range channels, const float* images, Range pixels) const;
  void add_up() const;

 private:
  SumPair *result_, *by_part_;
  Index parts_, channels_;
  Buffer memory_;
};

// In a pass of their own.
std::vector<SumPair> sum_powers(Index sets, Index pixels_per_set, Index channels, const float* values);

}  // namespace fulltilt::FULLTILT_ISA
