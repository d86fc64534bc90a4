// Reductions of small dense matrices that are in cache.
#pragma once

#include "kernels/simd.h"

namespace fulltilt::FULLTILT_ISA {

FULLTILT_INLINE Vec sum_each(const Vec (&vectors)[kLanes]) {
  return reduce_each(vectors, [](Vec a, Vec b) FULLTILT_INLINE_LAMBDA { return a + b; });
}

// A sum for each column, or for each row. The sums may take the place of the matrix.
void sum_down(const float* matrix, Index rows, Index columns, float* sums);
void sum_across(const float* matrix, Index rows, Index columns, float* sums);

}  // namespace fulltilt::FULLTILT_ISA
