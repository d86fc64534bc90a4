#include "kernels/integer_matmul.h"

#include <array>

#include "runtime/platform.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

constexpr int kMostVectors = kPanel / kLanes, kMostRows = 6;
constexpr Index kSteps = 4, kPrefetches = kLanes == 16 ? 8 : 4;  // in one turn of the inner loop
constexpr Index kDeepest = 1024;                                 // the error grows with the root of the depth
constexpr Index kLeftPairs = 6144, kLeftRows = 48;               // rounded at a time, for the first-level cache

// Some rows of the left operand, times one panel of the right.
struct Tile {
  Index pairs;
  const float *left, *row_units;
  Index row_stride, pair_stride;
  const float *panel, *column_units;
  int last_lanes;
  const float* base;  // what the result is added to, or null
  Index base_stride;
  float* out;
  Index out_stride;
};

template <int Rows, int Vectors, bool HasVnni>
void multiply_tile(const Tile& t, Lookahead& lookahead) {
  Ints sums[Rows][Vectors];
  FULLTILT_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = Ints{};
  const Index row_stride = t.row_stride, pair_stride = t.pair_stride;
  const float *upper = t.left, *lower = upper + 3 * row_stride, *right = t.panel;
  FULLTILT_UNROLL
  for (int r = 0; r < Rows; ++r) {
    FULLTILT_UNROLL
    for (int at = 15; at < Vectors * kLanes + 15; at += 16) prefetch(t.out + r * t.out_stride + at);
  }
  const auto step = [&]() FULLTILT_INLINE_LAMBDA {
    Ints across[Vectors];
    FULLTILT_UNROLL
    for (int v = 0; v < Vectors; ++v) across[v] = as_ints(load(right + v * kLanes));
    FULLTILT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Ints factor = splat_bits((r < 3 ? upper : lower) + r % 3 * row_stride);
      FULLTILT_UNROLL
      for (int v = 0; v < Vectors; ++v) accumulate_pairs<HasVnni>(sums[r][v], factor, across[v]);
    }
    advance(upper, pair_stride), advance(lower, pair_stride), right += kPanel;
  };
  const auto lines = lookahead.take(t.pairs / kSteps * kPrefetches);
  const float *const *line = lines.data(), *const *const end = line + lines.size();
  for (Index turns = t.pairs / kSteps; turns > 0; --turns) {
    if (line < end) {
      FULLTILT_UNROLL
      for (int i = 0; i < kPrefetches; ++i) prefetch(*line++);
    }
    FULLTILT_UNROLL
    for (int k = 0; k < kSteps; ++k) step();
  }
  _Pragma("GCC unroll 1") for (Index k = t.pairs % kSteps; k > 0; --k) step();

  const Tile own = t;  // which the compiler knows that no store changes
  FULLTILT_UNROLL
  for (int r = 0; r < Rows; ++r) {
    FULLTILT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int lanes = v + 1 < Vectors ? kLanes : own.last_lanes;
      const Vec in_column_units = __builtin_convertvector(sums[r][v], Vec) * own.row_units[r];
      const Vec base = own.base ? load(own.base + r * own.base_stride + v * kLanes, lanes) : Vec{};
      store(own.out + r * own.out_stride + v * kLanes, fma(in_column_units, load(own.column_units + v * kLanes), base),
            lanes);
    }
  }
}

// By rows, then by vectors. Fewer than six rows are rare enough to go in fours, twos and ones.
constexpr std::array kTileRows{1, 2, 4, kMostRows};
using Tiles = std::array<void (*)(const Tile&, Lookahead&), kTileRows.size() * kMostVectors>;

template <bool HasVnni, int... Shape>
constexpr Tiles tile_table(std::integer_sequence<int, Shape...>) {
  return {&multiply_tile<kTileRows[Shape / kMostVectors], Shape % kMostVectors + 1, HasVnni>...};
}

// Null if there are none for this processor.
const Tiles* find_tiles() {
  constexpr auto shapes = std::make_integer_sequence<int, std::tuple_size_v<Tiles>>{};
#if defined(FULLTILT_IS_avx512)
  static constexpr Tiles vnni = tile_table<true>(shapes);
  return has_avx512_vnni() ? &vnni : nullptr;
#elif defined(FULLTILT_IS_avx2) && __has_include(<avxvnniintrin.h>)  // an older toolchain lacks the instruction
  static constexpr Tiles vnni = tile_table<true>(shapes), plain = tile_table<false>(shapes);
  return has_avx_vnni() ? &vnni : &plain;
#elif defined(FULLTILT_IS_avx2) || defined(FULLTILT_IS_portable16)
  static constexpr Tiles plain = tile_table<false>(shapes);
  return &plain;
#else
  return (void)shapes, nullptr;
#endif
}

const Tiles* tiles() {
  static const Tiles* const found = find_tiles();
  return found;
}

// `t` has the rounded rows.
void multiply_rounded(const Product& p, const RoundedRight& right, Tile t, Lookahead& lookahead) {
  const Tiles& table = *tiles();
  const float *const left = t.left, *const row_units = t.row_units;
  t.out_stride = p.out_stride, t.base_stride = p.accumulate ? p.out_stride : 0;
  for (Index column = 0; column < p.columns; column += kPanel) {
    const Index width = std::min(kPanel, p.columns - column), vectors = ceil_div(width, kLanes);
    t.panel = right.panels + column / kPanel * right.panel_floats, t.column_units = right.units + column;
    t.last_lanes = static_cast<int>(width - (vectors - 1) * kLanes);
    Index row = 0;
    for (std::size_t size = kTileRows.size(); size-- > 0;) {
      for (; row + kTileRows[size] <= p.rows; row += kTileRows[size]) {
        t.left = left + row * t.row_stride, t.row_units = row_units + row;
        t.out = p.out + row * p.out_stride + column;
        t.base = p.accumulate ? t.out : p.bias ? p.bias + column : nullptr;
        table[size * kMostVectors + vectors - 1](t, lookahead);
      }
    }
  }
}

}  // namespace

RoundedRight::RoundedRight(const float* right, Index stride, Index depth, Index columns, float* room) {
  if (!tiles() || depth > kDeepest) return;
  panel_floats = count_pairs(depth) * kPanel;
  float* const own_units = room + ceil_div(columns, kPanel) * panel_floats;
  for (Index column = 0; column < columns; column += kPanel) {
    float* const panel = room + column / kPanel * panel_floats;
    const Index width = std::min(kPanel, columns - column);
    if (!round_columns(right + column, stride, depth, width, panel, kPanel, own_units + column)) return;
  }
  panels = room, units = own_units;
}

void multiply_in_integers(const Product& product, const RoundedRight& right, Lookahead& lookahead) {
  const bool is_transposed = product.left_depth_stride != 1;
  const Index pairs = count_pairs(product.depth), row_floats = padded_stride(pairs);
  const Index height = std::clamp<Index>(kLeftPairs / pairs / 24 * 24, is_transposed ? 24 : 12, kLeftRows);
  const Index column_floats = round_up(height, kLanes);
  alignas(64) float rounded[32 * (kDeepest / 2 + 16)], units[kLeftRows];
  Range{0, product.rows}.for_each_block(height, [&](Range rows) {
    Product p = product;
    p.rows = rows.size(), p.left += rows.begin * p.left_row_stride, p.out += rows.begin * p.out_stride;
    const bool is_rounded =
        is_transposed ? round_columns(p.left, p.left_depth_stride, p.depth, p.rows, rounded, column_floats, units)
                      : round_rows(p.left, p.left_row_stride, p.rows, p.depth, rounded, row_floats, units);
    if (!is_rounded) return multiply(p, lookahead);
    Tile t{};
    t.pairs = pairs, t.left = rounded, t.row_units = units;
    t.row_stride = is_transposed ? 1 : row_floats, t.pair_stride = is_transposed ? column_floats : 1;
    multiply_rounded(p, right, t, lookahead);
  });
}

bool has_integers() { return tiles(); }

}  // namespace fulltilt::FULLTILT_ISA
