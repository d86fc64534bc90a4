// Winograd's rounding error follows the largest value in a tile, not the values in an output's own window. The size of
// each source pixel shows where that matters.
#pragma once

#include "kernels/correlation.h"
#include "runtime/arena.h"

namespace fulltilt::FULLTILT_ISA {

class Magnitudes {
 public:
  explicit Magnitudes(const Correlation& problem);

  // Whether some window would drown in the error from far larger values elsewhere in its sample, as the steps before
  // a padding of -9999 would. A NaN or an infinity counts as larger than anything.
  bool span_a_huge_range() const;

  // Replaces the noise where a window holds only zeros, as on a black background. Without a bias, that noise would open
  // half of the ReLUs that PyTorch keeps shut.
  void restore_exact_zeros() const;

 private:
  // Of some pixels of one sample.
  struct Extremes {
    float largest, smallest;  // the latter apart from zeros
    bool has_zero;
  };

  Extremes measure(Range pixels);
  float of_window(const Position& target) const;

  const Correlation& c_;
  Buffer of_pixels_;  // the largest absolute value among the channels, with infinity for NaN
  std::vector<Extremes> of_samples_;
};

}  // namespace fulltilt::FULLTILT_ISA
