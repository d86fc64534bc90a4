#include "kernels/matmul.h"

#include <array>

namespace fulltilt::FULLTILT_ISA {
namespace {

constexpr int kMostVectors = kPanel / kLanes, kMostRows = 8;
constexpr Index kSteps = 4, kPrefetches = kLanes == 16 ? 4 : 2;  // in one turn of the inner loop
// Longer sums are split, which bounds their rounding error.
constexpr Index kDeepestSum = 1024;

// As many rows as leave a register for each vector of `right` and one for the broadcast.
constexpr int tile_rows(int vectors) { return std::min(kMostRows, (kRegisters - 1 - vectors) / vectors); }

// Computes `tiles` register tiles, one below the other, from (row, column) on.
template <int Rows, int Vectors>
void multiply_tiles(const Product& product, Index row, Index tiles, Index column, const float* panel,
                    Lookahead& lookahead) {
  const Product& p = product;
  const int last_lanes = static_cast<int>(std::min<Index>(kLanes, p.columns - column - (Vectors - 1) * kLanes));
  for (; tiles > 0; --tiles, row += Rows) {
    Vec sums[Rows][Vectors];
    FULLTILT_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = Vec{};
    // An address is a register plus once or twice the stride, so three rows share a pointer.
    const float* lefts[ceil_div(Rows, 3)];
    FULLTILT_UNROLL
    for (int r = 0; r < Rows; r += 3) lefts[r / 3] = p.left + (row + r) * p.left_row_stride;
    const float* right = panel;
    const Index row_stride = p.left_row_stride, depth_stride = p.left_depth_stride, right_stride = p.right_stride;
    float* out = p.out + row * p.out_stride + column;
    FULLTILT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      FULLTILT_UNROLL
      for (int at = 15; at < Vectors * kLanes + 15; at += 16) prefetch(out + r * p.out_stride + at);
    }
    const auto step = [&]() FULLTILT_INLINE_LAMBDA {
      Vec across[Vectors];
      FULLTILT_UNROLL
      for (int v = 0; v < Vectors; ++v) across[v] = load(right + v * kLanes);
      FULLTILT_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec factor = splat(lefts[r / 3][r % 3 * row_stride]);
        FULLTILT_UNROLL
        for (int v = 0; v < Vectors; ++v) accumulate(sums[r][v], factor, across[v]);
      }
      FULLTILT_UNROLL
      for (const float*& left : lefts) advance(left, depth_stride);
      advance(right, right_stride);
    };
    const auto lines = lookahead.take(p.depth / kSteps * kPrefetches);
    const float *const *line = lines.data(), *const *const end = line + lines.size();
    for (Index turns = p.depth / kSteps; turns > 0; --turns) {
      if (line < end) {
        FULLTILT_UNROLL
        for (int i = 0; i < kPrefetches; ++i) prefetch(*line++);
      }
      FULLTILT_UNROLL
      for (int k = 0; k < kSteps; ++k) step();
    }
    _Pragma("GCC unroll 1") for (Index k = p.depth % kSteps; k > 0; --k) step();

    const Index out_stride = p.out_stride;
    if (p.accumulate || p.bias) {
      const float* base = p.accumulate ? out : p.bias + column;
      const Index base_stride = p.accumulate ? out_stride : 0;
      FULLTILT_UNROLL
      for (int r = 0; r < Rows; ++r, base += base_stride) {
        FULLTILT_UNROLL
        for (int v = 0; v < Vectors - 1; ++v) sums[r][v] += load(base + v * kLanes);
        sums[r][Vectors - 1] += load(base + (Vectors - 1) * kLanes, last_lanes);
      }
    }
    FULLTILT_UNROLL
    for (int r = 0; r < Rows; ++r, out += out_stride) {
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
template <int Vectors>
void multiply_panels(const Product& product, Index column, Index count, Lookahead& lookahead) {
  const Index tiles = ceil_div(product.rows, tile_rows(Vectors));
  const Index rows =
      tiles * tile_rows(Vectors) - product.rows < tiles ? tile_rows(Vectors) : ceil_div(product.rows, tiles);
  const Index shorter = tiles * rows - product.rows, taller = tiles - shorter;
  const auto* by_rows = &kTiles[(Vectors - 1) * kMostRows];
  for (; count > 0; --count, column += Vectors * kLanes) {
    const float* panel = product.right + column;
    by_rows[rows - 1](product, 0, taller, column, panel, lookahead);
    if (shorter) by_rows[rows - 2](product, taller * rows, shorter, column, panel, lookahead);
  }
}

template <int... Fewer>
constexpr auto panel_table(std::integer_sequence<int, Fewer...>) {
  return std::array{&multiply_panels<Fewer + 1>...};
}
constexpr auto kPanels = panel_table(std::make_integer_sequence<int, kMostVectors>{});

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
  const Index vectors = ceil_div(product.columns, kLanes);
  Index whole = vectors / kMostVectors, rest = vectors % kMostVectors;
  // Likewise, five vectors go as three and two.
  const bool evens_out = kMostVectors == 4 && rest == 1 && whole > 0;
  whole -= evens_out;
  if (whole) kPanels[kMostVectors - 1](product, 0, whole, lookahead);
  Index column = whole * kPanel;
  if (evens_out) {
    kPanels[kMostVectors - 2](product, column, 1, lookahead);
    column += 3 * kLanes, rest = 2;
  }
  if (rest) kPanels[rest - 1](product, column, 1, lookahead);
}

void multiply(const Product& product) {
  Lookahead nothing;
  multiply(product, nothing);
}

}  // namespace fulltilt::FULLTILT_ISA
