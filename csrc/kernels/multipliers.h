// One matrix product, by whichever multiplier was chosen for it.
#pragma once

#include "kernels/integer_matmul.h"

namespace fulltilt::FULLTILT_ISA {

// A product's right operand, made ready once for many left ones.
struct PreparedRight {
  Multiplier multiplier = Multiplier::floats;
  RoundedRight rounded = {};  // without it, a product in integers stays in floats

  static Index room(Multiplier multiplier, Index depth, Index columns) {
    return multiplier == Multiplier::integers ? RoundedRight::room(depth, columns) : 0;
  }
};

PreparedRight prepare(Multiplier multiplier, const float* right, Index stride, Index depth, Index columns, float* room);

void multiply(const Product& product, const PreparedRight& right, Lookahead& lookahead);
void multiply(const Product& product, const PreparedRight& right);

// Unlike ours, PyTorch's product also takes a right operand whose rows are not dense.
void multiply_in_pytorch(const Product& product, Index right_column_stride = 1);

}  // namespace fulltilt::FULLTILT_ISA
