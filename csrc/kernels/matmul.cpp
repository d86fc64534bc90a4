#include "kernels/matmul.h"

#include <array>

namespace fulltilt::FULLTILT_ISA {
namespace {

constexpr int kMostVectors = kPanel / kLanes, kMostRows = 8;
constexpr Index kStepsPerPrefetch = kLanes == 16 ? 1 : 2;
// Longer sums are split, which bounds their rounding error.
constexpr Index kDeepestSum = 1024;

// As many rows as leave a register for each vector of `right` and one for the broadcast.
constexpr int tile_rows(int vectors) { return std::min(kMostRows, (kRegisters - 1 - vectors) / vectors); }

// Computes `tiles` register tiles, one below the other, from (row, column) on.
template <int Rows, int Vectors>
void multiply_tiles(const Product& product, Index row, Index tiles, Index column, Lookahead& lookahead) {
  const Product p = product;
  const int last_lanes = static_cast<int>(std::min<Index>(kLanes, p.columns - column - (Vectors - 1) * kLanes));
  for (; tiles > 0; --tiles, row += Rows) {
    Vec sums[Rows][Vectors];
    FULLTILT_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = Vec{};
    const float* left = p.left + row * p.left_row_stride;
    const float* right = p.right + column;
    const auto step = [&]() FULLTILT_INLINE_LAMBDA {
      Vec across[Vectors];
      FULLTILT_UNROLL
      for (int v = 0; v < Vectors; ++v) across[v] = load(right + v * kLanes);
      FULLTILT_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec factor = splat(left[r * p.left_row_stride]);
        FULLTILT_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(factor, across[v], sums[r][v]);
      }
      left += p.left_depth_stride;
      right += p.right_stride;
    };
    const auto lines = lookahead.take(p.depth / kStepsPerPrefetch);
    for (const float* line : lines) {
      prefetch(line);
      FULLTILT_UNROLL
      for (int k = 0; k < kStepsPerPrefetch; ++k) step();
    }
    for (Index k = p.depth - lines.size() * kStepsPerPrefetch; k > 0; --k) step();

    float* out = p.out + row * p.out_stride + column;
    if (p.accumulate || p.bias) {
      const float* base = p.accumulate ? out : p.bias + column;
      const Index base_stride = p.accumulate ? p.out_stride : 0;
      FULLTILT_UNROLL
      for (int r = 0; r < Rows; ++r, base += base_stride) {
        FULLTILT_UNROLL
        for (int v = 0; v < Vectors - 1; ++v) sums[r][v] += load(base + v * kLanes);
        sums[r][Vectors - 1] += load(base + (Vectors - 1) * kLanes, last_lanes);
      }
    }
    FULLTILT_UNROLL
    for (int r = 0; r < Rows; ++r, out += p.out_stride) {
      FULLTILT_UNROLL
      for (int v = 0; v < Vectors - 1; ++v) store(out + v * kLanes, sums[r][v]);
      store(out + (Vectors - 1) * kLanes, sums[r][Vectors - 1], last_lanes);
    }
  }
}

template <int... Shape>
constexpr auto tile_table(std::integer_sequence<int, Shape...>) {
  return std::array{
      &multiply_tiles<std::min(Shape % kMostRows + 1, tile_rows(Shape / kMostRows + 1)), Shape / kMostRows + 1>...};
}
constexpr auto kTiles = tile_table(std::make_integer_sequence<int, kMostVectors * kMostRows>{});

// Rows are shared evenly among the tiles, since a last tile of one or two rows would leave the multipliers idle.
void multiply_panel(const Product& product, Index column, int vectors, Lookahead& lookahead) {
  const Index tiles = ceil_div(product.rows, tile_rows(vectors)), rows = ceil_div(product.rows, tiles);
  const Index shorter = tiles * rows - product.rows, taller = tiles - shorter;
  const auto* by_rows = &kTiles[(vectors - 1) * kMostRows];
  by_rows[rows - 1](product, 0, taller, column, lookahead);
  if (shorter) by_rows[rows - 2](product, taller * rows, shorter, column, lookahead);
}

}  // namespace

void multiply(const Product& product, Lookahead& lookahead) {
  if (product.depth > kDeepestSum) {
    Product first = product, second = product;
    first.depth = product.depth / 2;
    second.depth -= first.depth;
    second.left += first.depth * product.left_depth_stride;
    second.right += first.depth * product.right_stride;
    second.accumulate = true;
    multiply(first, lookahead);
    return multiply(second, lookahead);
  }
  Index column = 0;
  for (Index left = ceil_div(product.columns, kLanes); left > 0;) {
    // Likewise, five vectors go as three and two.
    const int vectors =
        static_cast<int>(left == kMostVectors + 1 ? (left + 1) / 2 : std::min<Index>(left, kMostVectors));
    multiply_panel(product, column, vectors, lookahead);
    column += vectors * kLanes;
    left -= vectors;
  }
}

}  // namespace fulltilt::FULLTILT_ISA
