// The matrix product in 16-bit integers. Its operands and its result are floats all the same.
#pragma once

#include "kernels/matmul.h"
#include "kernels/rounding.h"

namespace fulltilt::FULLTILT_ISA {

// A product's right operand, rounded once for many left ones. They may use its first rows and columns only.
struct RoundedRight {
  const float *panels = nullptr, *units = nullptr;  // null if the product stays in floats
  Index panel_floats = 0;

  static Index room(bool wanted, Index depth, Index columns) {
    return wanted ? (count_pairs(depth) + 1) * round_up(columns, kPanel) : 0;
  }

  RoundedRight() = default;
  RoundedRight(bool wanted, const float* right, Index stride, Index depth, Index columns, float* room);
};

// One of the left operand's strides must be 1. Whatever cannot be rounded is multiplied in floats.
void multiply(const Product& product, const RoundedRight& right, Lookahead& lookahead);
void multiply(const Product& product, const RoundedRight& right);

// Whether this processor multiplies such integers faster than floats.
bool gains_from_integers();

}  // namespace fulltilt::FULLTILT_ISA
