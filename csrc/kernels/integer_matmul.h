// The matrix product in 16-bit integers. Its operands and its result are floats all the same.
#pragma once

#include "kernels/matmul.h"
#include "kernels/rounding.h"

namespace fulltilt::FULLTILT_ISA {

// A product's right operand, rounded once for many left ones. They may use its first rows and columns only.
struct RoundedRight {
  const float *panels = nullptr, *units = nullptr;  // null if the product stays in floats
  Index panel_floats = 0;

  static Index room(Index depth, Index columns) { return (count_pairs(depth) + 1) * round_up(columns, kPanel); }

  RoundedRight() = default;
  RoundedRight(const float* right, Index stride, Index depth, Index columns, float* room);
};

// One of the left operand's strides must be 1. Whatever cannot be rounded is multiplied in floats.
void multiply_in_integers(const Product& product, const RoundedRight& right, Lookahead& lookahead);

// Whether there is such a product for this processor.
bool has_integers();

}  // namespace fulltilt::FULLTILT_ISA
