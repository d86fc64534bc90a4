// Reductions of small dense matrices that are in cache.
#pragma once

#include "kernels/simd.h"

namespace fulltilt::FULLTILT_ISA {

// Lane i of the result combines all lanes of vectors[i], which takes far fewer shuffles than doing each alone.
template <class Combine>
FULLTILT_INLINE Vec reduce_each(Vec (&vectors)[kLanes], Combine combine) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  FULLTILT_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    const int half = kLanes / 2 / round;
    FULLTILT_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      if (i >= half) continue;
      const Vec a = vectors[i], b = vectors[i + half];
      vectors[i] = combine(interleave<0>(a, b, lanes), interleave<kLanes / 2>(a, b, lanes));
    }
  }
  return vectors[0];
}

FULLTILT_INLINE Vec sum_each(Vec (&vectors)[kLanes]) {
  return reduce_each(vectors, [](Vec a, Vec b) FULLTILT_INLINE_LAMBDA { return a + b; });
}

// A sum for each column, or for each row. The sums may take the place of the matrix.
void sum_down(const float* matrix, Index rows, Index columns, float* sums);
void sum_across(const float* matrix, Index rows, Index columns, float* sums);

}  // namespace fulltilt::FULLTILT_ISA
