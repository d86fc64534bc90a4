#include "kernels/multipliers.h"

#include "runtime/host_product.h"

namespace fulltilt::FULLTILT_ISA {

PreparedRight prepare(Multiplier multiplier, const float* right, Index stride, Index depth, Index columns,
                      float* room) {
  if (multiplier != Multiplier::integers) return {multiplier};
  return {multiplier, RoundedRight(right, stride, depth, columns, room)};
}

void multiply(const Product& product, const PreparedRight& right, Lookahead& lookahead) {
  if (product.depth == 0) return multiply(product, lookahead);
  if (right.rounded.panels) return multiply_in_integers(product, right.rounded, lookahead);
  right.multiplier == Multiplier::pytorch ? multiply_in_pytorch(product) : multiply(product, lookahead);
}

void multiply(const Product& product, const PreparedRight& right) {
  Lookahead nothing;
  multiply(product, right, nothing);
}

void multiply_in_pytorch(const Product& p, Index right_column_stride) {
  for (Index row = 0; p.bias && !p.accumulate && row < p.rows; ++row) {
    float* const out = p.out + row * p.out_stride;
    for_each_vector(p.columns, [=](Index at, int lanes) { store(out + at, load(p.bias + at, lanes), lanes); });
  }
  host_product(Element::float32, {p.left, {p.rows, p.depth}, {p.left_row_stride, p.left_depth_stride}},
               {p.right, {p.depth, p.columns}, {p.right_stride, right_column_stride}},
               {p.out, {p.rows, p.columns}, {p.out_stride, 1}}, p.accumulate || p.bias);
}

}  // namespace fulltilt::FULLTILT_ISA
