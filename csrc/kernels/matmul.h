// The matrix product under every dense layer. It allocates nothing and runs on one thread.
#pragma once

#include "kernels/lookahead.h"

namespace fulltilt::FULLTILT_ISA {

// Columns that one register tile covers.
constexpr Index kPanel = (kRegisters == 32 ? 4 : 2) * kLanes;
// In cycles per float: a multiply-add, a copy from memory, a transposing copy, and adding one part of a sum.
constexpr double kMultiplyCost = 0.5 / kLanes, kCopyCost = 0.25, kPackCost = 0.5, kAddCost = 0.5;

// out = left * right, on top of `bias` (a row) or, with `accumulate`, of what `out` holds.
struct Product {
  Index rows, columns, depth;
  const float* left;  // read one float at a time, so in any order
  Index left_row_stride, left_depth_stride;
  const float* right;  // its rows can be read up to a whole number of vectors
  Index right_stride;
  float* out;
  Index out_stride;
  bool accumulate = false;
  const float* bias = nullptr;
  bool out_is_cached = false;  // or else each tile fetches its own part
};

void multiply(const Product& product, Lookahead& lookahead);
void multiply(const Product& product);

// Calls visit(Range of columns) for each panel, cut as `multiply` cuts them.
template <class Visit>
void for_each_panel(Index columns, Visit visit) {
  for (Index first = 0, width; first < columns; first += width) {
    width = kPanel == 4 * kLanes && ceil_div(columns - first, kLanes) == 5 ? 3 * kLanes : kPanel;
    visit(Range{0, columns}.block(first, width));
  }
}

// A row stride for a scratch matrix. An odd number of cache lines spreads a column over all of the cache's sets.
constexpr Index padded_stride(Index columns) {
  return columns <= kPanel ? round_up(columns, kLanes) : (ceil_div(columns, 16) | 1) * 16;
}

}  // namespace fulltilt::FULLTILT_ISA
