// Reductions of small dense matrices that are in cache.
#pragma once

#include "kernels/simd.h"

namespace fulltilt::FULLTILT_ISA {

// Lane i of the result combines all lanes of vectors[i], which takes far fewer shuffles than doing each alone.
template <int First = 0, int Step = 1, class Combine>
FULLTILT_INLINE Vec reduce_each(const Vec (&vectors)[kLanes], Combine combine) {
  if constexpr (Step == kLanes) {
    return vectors[First];
  } else {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
    const Vec a = reduce_each<First, 2 * Step>(vectors, combine),
              b = reduce_each<First + Step, 2 * Step>(vectors, combine);
    return combine(interleave<0>(a, b, lanes), interleave<kLanes / 2>(a, b, lanes));
  }
}

FULLTILT_INLINE Vec sum_each(const Vec (&vectors)[kLanes]) {
  return reduce_each(vectors, [](Vec a, Vec b) FULLTILT_INLINE_LAMBDA { return a + b; });
}

// A sum for each column, or for each row. The sums may take the place of the matrix.
void sum_down(const float* matrix, Index rows, Index columns, float* sums);
void sum_across(const float* matrix, Index rows, Index columns, float* sums);

}  // namespace fulltilt::FULLTILT_ISA
