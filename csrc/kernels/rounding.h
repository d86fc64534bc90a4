// Rounds the operands of a matrix product to 16-bit integers, of which a processor may multiply twice as many at once.
//
// Each row of the left operand and each column of the right has a scale of its own, which brings its Euclidean norm to
// at most 46,000. By the Cauchy-Schwarz inequality, no 32-bit sum of products can then overflow.
//
// Two integers share the place of one float. In each block of 2 * kLanes steps of depth, step k is paired with k +
// kLanes.
#pragma once

#include "kernels/simd.h"

namespace fulltilt::FULLTILT_ISA {

constexpr Index count_pairs(Index depth) {
  return depth / (2 * kLanes) * kLanes + std::min<Index>(depth % (2 * kLanes), kLanes);
}

// Both write whole vectors, and the value of a unit of each row or column to `units`. They give up, and return false,
// at a NaN, an infinity or a line so large or so small that its norm cannot be taken. Floats have to multiply those.
//
// For lines that run along memory: pairs[line * pair_stride + pair].
bool round_rows(const float* from, Index stride, Index rows, Index depth, float* pairs, Index pair_stride,
                float* units);
// For lines that run across it: pairs[pair * pair_stride + line].
bool round_columns(const float* from, Index stride, Index depth, Index columns, float* pairs, Index pair_stride,
                   float* units);

}  // namespace fulltilt::FULLTILT_ISA
