// Products for which the register tiles of matmul.h are too heavy or too wide. They read nothing beyond their operands.
#pragma once

#include "kernels/simd.h"

namespace fulltilt::FULLTILT_ISA {

struct Matrix {
  const float* data;
  Index row_stride, column_stride;

  Matrix transposed() const { return {data, column_stride, row_stride}; }
  Matrix from(Index row, Index column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

// out = left * right + bias, where `bias` is a row or null.
struct SmallProduct {
  Index rows, columns, depth;
  Matrix left, right;
  const float* bias;
  float* out;
  Index out_stride;
};

// Register tiles that fetch nothing ahead, and cost little to start. The right side's rows are dense.
void multiply_lightly(const SmallProduct&);

// With lanes along the depth, in which both sides are dense. So a narrow result leaves no lanes idle.
void multiply_by_dots(const SmallProduct&, bool accumulate);

// The columns in its tiles, each of which has kLanes results.
constexpr int dot_tile_width(Index rows, Index columns) {
  return columns <= 2 ? static_cast<int>(columns) : rows <= 2 && columns > 4 ? kLanes : kLanes == 4 ? 2 : 4;
}

}  // namespace fulltilt::FULLTILT_ISA
