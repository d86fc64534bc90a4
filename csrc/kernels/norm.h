// Batch and group norm, reduced to a few coefficients per channel that the epilogue's loops apply.
//
// Statistics are shared by a group of channels over a set of pixels: the whole batch, or one sample for group norm.
#pragma once

#include "kernels/channel_sums.h"

namespace fulltilt::FULLTILT_ISA {

// Those of one vector of channels.
struct LaneCoefficients {
  Vec mean, scale, shift, offset, variance_term;

  FULLTILT_INLINE Vec centred(Vec input) const { return input - mean; }
  // An explicit fma, so that the backward pass finds the very same value on the same side of a kink.
  FULLTILT_INLINE Vec normalised(Vec input) const { return fma(centred(input), scale, shift); }
  // The part of an input's gradient that comes from its share in the mean and the variance.
  FULLTILT_INLINE Vec through_statistics(Vec input) const { return centred(input) * variance_term + offset; }
};

// One set's coefficients. They can be read up to a whole number of vectors.
struct Coefficients {
  const float *mean, *scale, *shift, *offset, *variance_term;

  FULLTILT_INLINE LaneCoefficients at(Index c) const {
    return {load(mean + c), load(scale + c), load(shift + c), load(offset + c), load(variance_term + c)};
  }
};

// Fills tensors.statistics, and moves the running ones.
void measure_statistics(const Epilogue& epilogue, const EpilogueTensors& tensors);

class Normaliser {
 public:
  // From tensors.statistics. Without a norm, the coefficients change nothing.
  Normaliser(const Epilogue& epilogue, const EpilogueTensors& tensors);

  Index sets() const { return sets_; }
  Coefficients of_set(Index set) const;
  Coefficients of_sample(Index sample) const { return of_set(sets_ > 1 ? sample : 0); }

  // From the sums of `upstream` and of `upstream * centred`: sets offset and variance_term, and the parameters'
  // gradients.
  void absorb_gradient_sums(std::span<const SumPair> sums, const EpilogueGradients& gradients);

 private:
  enum Row { kMean, kScale, kShift, kOffset, kVarianceTerm, kRows };

  float& at(Index set, Row row, Index channel) { return table_[(set * kRows + row) * stride_ + channel]; }
  double weight(Index channel) const { return tensors_.weight ? tensors_.weight[channel] : 1; }
  double inverse_deviation(Index set, Index group) const;

  const Epilogue& epilogue_;
  const EpilogueTensors& tensors_;
  Index sets_, stride_;
  std::vector<float> storage_;
  float* table_;
};

}  // namespace fulltilt::FULLTILT_ISA
