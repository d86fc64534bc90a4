#include "kernels/small_matmul.h"

#include "kernels/reducing.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

// Tiles from `row` to `end`, of which the last may overlap the one before it. The last vector has `lanes` columns.
template <int Rows, int Vectors, bool IsCut>
void light_tiles(const SmallProduct& p, Index row, Index end, Index column, int lanes) {
  const auto read = [=](const float* from, int v) FULLTILT_INLINE_LAMBDA {
    return IsCut && v == Vectors - 1 ? load_part(from + v * kLanes, lanes) : load(from + v * kLanes);
  };
  const Index row_stride = p.left.row_stride, depth_stride = p.left.column_stride, right_stride = p.right.row_stride;
  for (; row < end; row += Rows) {
    row = std::min(row, end - Rows);
    Vec sums[Rows][Vectors];
    FULLTILT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec bias = p.bias ? read(p.bias + column, v) : Vec{};
      FULLTILT_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v] = bias;
    }
    const float *upper = p.left.data + row * row_stride, *lower = upper + Rows / 2 * row_stride;
    const float* right = p.right.data + column;
    Index left = p.depth;
    do {
      Vec across[Vectors];
      FULLTILT_UNROLL
      for (int v = 0; v < Vectors; ++v) across[v] = read(right, v);
      FULLTILT_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec factor = splat(r < Rows / 2 ? upper[r * row_stride] : lower[(r - Rows / 2) * row_stride]);
        FULLTILT_UNROLL
        for (int v = 0; v < Vectors; ++v) accumulate(sums[r][v], factor, across[v]);
      }
      advance(upper, depth_stride), advance(lower, depth_stride), advance(right, right_stride);
    } while (--left > 0);
    const Index out_stride = p.out_stride;
    float* out = p.out + row * out_stride + column;
    FULLTILT_UNROLL
    for (int r = 0; r < Rows; ++r, out += out_stride) {
      FULLTILT_UNROLL
      for (int v = 0; v < Vectors - IsCut; ++v) store(out + v * kLanes, sums[r][v]);
      if (IsCut) store_part(out + (Vectors - 1) * kLanes, sums[r][Vectors - 1], lanes);
    }
  }
}

template <int Vectors, bool IsCut>
FULLTILT_INLINE void light_panel(const SmallProduct& p, Index column, int lanes) {
  constexpr int kRows = 8 * Vectors <= kRegisters / 2 ? 8 : 4;
  const Index rest = p.rows & (kRows - 1), tall = p.rows > kRows && rest > 2 ? p.rows : p.rows - rest;
  if (tall > 0) light_tiles<kRows, Vectors, IsCut>(p, 0, tall, column, lanes);
  if (tall == p.rows) return;
  if (rest == 1) return light_tiles<1, Vectors, IsCut>(p, tall, p.rows, column, lanes);
  light_tiles<2, Vectors, IsCut>(p, tall, p.rows, column, lanes);
}

template <int Vectors>
FULLTILT_INLINE void light_panels(const SmallProduct& p, Index column) {
  for (; column + Vectors * kLanes <= p.columns; column += Vectors * kLanes) light_panel<Vectors, false>(p, column, 0);
  const Index lanes = p.columns - column - (Vectors - 1) * kLanes;
  if (lanes > 0) return light_panel<Vectors, true>(p, column, static_cast<int>(lanes));
  if constexpr (Vectors > 1) light_panels<Vectors / 2>(p, column);
}

// A tile's dot products, row by row. Rows and columns beyond the given counts repeat the last.
template <int Rows, int Columns>
FULLTILT_INLINE Vec dot_tile(const SmallProduct& p, Index row, Index rows, Index column, Index columns) {
  const float *const left = p.left.data + row * p.left.row_stride, *const right = p.right.from(0, column).data;
  const Index left_stride = p.left.row_stride, right_stride = p.right.column_stride;
  Vec sums[kLanes];
  FULLTILT_UNROLL
  for (int i = 0; i < kLanes; ++i) sums[i] = Vec{};
  for_each_vector(p.depth, [&](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
    const float *a = left + at, *b = right + at;
    Vec across[Columns], factor{};
    FULLTILT_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const int r = i / Columns, c = i % Columns;
      if (c == 0) factor = load(a, lanes), advance(a, r + 1 < rows || rows == Rows ? left_stride : 0);
      if (r == 0) across[c] = load(b, lanes), advance(b, c + 1 < columns || columns == Columns ? right_stride : 0);
      sums[i] = fma(factor, across[c], sums[i]);
    }
  });
  return sum_each(sums);
}

template <int Count, int... Lane>
FULLTILT_INLINE Vec repeat_lanes(Vec value, std::integer_sequence<int, Lane...>) {
  return Vec{value[Lane % Count]...};
}

template <int Columns>
void dot_tiles(const SmallProduct& p, bool accumulates) {
  constexpr int kRows = kLanes / Columns;
  for (Index column = 0; column < p.columns; column += Columns) {
    const int columns = static_cast<int>(std::min<Index>(Columns, p.columns - column));
    Vec bias{};
    if (p.bias && !accumulates) {
      bias = load(p.bias + column, columns);
      if constexpr (kRows > 1) bias = repeat_lanes<Columns>(bias, std::make_integer_sequence<int, kLanes>{});
    }
    for (Index row = 0; row < p.rows; row += kRows) {
      const int rows = static_cast<int>(std::min<Index>(kRows, p.rows - row));
      const Vec dots =
          bias + (rows == kRows && columns == Columns ? dot_tile<kRows, Columns>(p, row, kRows, column, Columns)
                                                      : dot_tile<kRows, Columns>(p, row, rows, column, columns));
      float* const out = p.out + row * p.out_stride + column;
      if (kRows == 1 || (p.out_stride == Columns && columns == Columns)) {
        store(out, accumulates ? dots + load(out, rows * columns) : dots, rows * columns);
        continue;
      }
      float tile[kLanes];
      store(tile, dots);
      for (int r = 0; r < rows; ++r) {
        float* const to = out + r * p.out_stride;
        if (columns == Columns && !accumulates) {
          std::memcpy(to, tile + r * Columns, Columns * sizeof(float));
        } else {
          for (int c = 0; c < columns; ++c) to[c] = tile[r * Columns + c] + (accumulates ? to[c] : 0);
        }
      }
    }
  }
}

}  // namespace

void multiply_lightly(const SmallProduct& p) {
  constexpr int kVectors = kRegisters / 8;
  constexpr Index kTallest = 64;  // rows that stay in cache from one panel to the next
  if (p.rows <= kTallest || p.columns <= kVectors * kLanes) return light_panels<kVectors>(p, 0);
  Range{0, p.rows}.for_each_block(kTallest, [&](Range rows) {
    SmallProduct block = p;
    block.rows = rows.size(), block.left = p.left.from(rows.begin, 0), block.out += rows.begin * p.out_stride;
    multiply_lightly(block);
  });
}

void multiply_by_dots(const SmallProduct& p, bool accumulate) {
  const int width = dot_tile_width(p.rows, p.columns);
  (width == 1   ? dot_tiles<1>
   : width == 2 ? dot_tiles<2>
   : width == 4 ? dot_tiles<4>
                : dot_tiles<kLanes>)(p, accumulate);
}

}  // namespace fulltilt::FULLTILT_ISA
