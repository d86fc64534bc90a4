#pragma once

#include "kernels/simd.h"

namespace fulltilt::FULLTILT_ISA {

// Reads `rows` (at most kLanes) rows of `columns` floats, and calls emit(column, its values as a vector).
template <class Emit>
FULLTILT_INLINE void read_columns(const float* matrix, Index stride, int rows, Index columns, Emit emit) {
  for_each_vector(columns, [&](Index first, int count) FULLTILT_INLINE_LAMBDA {
    Vec square[kLanes];
    FULLTILT_UNROLL
    for (int r = 0; r < kLanes; ++r) square[r] = r < rows ? load(matrix + r * stride + first, count) : Vec{};
    transpose(square);
    FULLTILT_UNROLL
    for (int c = 0; c < kLanes; ++c) {
      if (c < count) emit(first + c, square[c]);
    }
  });
}

}  // namespace fulltilt::FULLTILT_ISA
