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

template <int Count, class Visit>
FULLTILT_INLINE void repeat(Visit visit) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      FULLTILT_INLINE_LAMBDA { (visit.template operator()<I>(), ...); }(std::make_integer_sequence<int, Count>{});
}

// How many turns of a tile's inner loop fetch kPrefetches of the lookahead's lines, one, and none. Intel's cores have
// about ten buffers for all that misses the first-level cache, so a burst would hold up the tile's own operands.
struct Pace {
  Index hurried, steady, idle;

  Pace(Index turns, Index lines)
      : hurried(std::min(turns, ceil_div(std::max<Index>(lines - turns, 0), kPrefetches - 1))),
        steady(std::clamp<Index>(lines - hurried * kPrefetches, 0, turns - hurried)),
        idle(turns - hurried - steady) {}

  Index lines() const { return hurried * kPrefetches + steady; }
};

// Register tiles one below the other, of which the first is at hand.
struct Tiles {
  Index count;
  const float *left, *right;
  float* out;
  const float* bias;
  int last_lanes;
  Pace pace;
};

// All that the inner loops do not need stays in `p` and `t`, or GCC spills what they do need.
template <int Rows, int Vectors>
[[gnu::noinline]] void multiply_tiles(const Product& p, Tiles& t, Lookahead& lookahead) {
  // Left to itself, a core does not bring the operands from its second-level cache in time. But a narrow tile has no
  // loads to spare. The left operand needs this only when it is transposed.
  constexpr bool kFetchesRight = 2 * Vectors > kMostVectors, kFetchesLeft = Vectors > 2;
  for (; t.count > 0; --t.count, t.left += Rows * p.left_row_stride, t.out += Rows * p.out_stride) {
    if (lookahead.size() < t.pace.lines()) t.pace = Pace(p.depth / kSteps, lookahead.size());
    const float* const* line = lookahead.take(t.pace.lines()).data();
    if (!p.out_is_cached) {
      const float* row = t.out;
      FULLTILT_UNROLL
      for (int r = 0; r < Rows; ++r, advance(row, p.out_stride)) {
        FULLTILT_UNROLL
        for (int at = 15; at < Vectors * kLanes + 15; at += 16) prefetch(row + at);
      }
    }
    Vec sums[Rows][Vectors];
    FULLTILT_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = Vec{};
    const Index one_row = p.left_row_stride, two_rows = held(2 * one_row);
    const Index depth_stride = p.left_depth_stride, right_stride = p.right_stride;
    // An address is one register plus another, so three rows share a pointer.
    const float *upper = t.left, *middle = upper + 3 * one_row, *lower = upper + 6 * one_row, *right = t.right;
    const auto step = [&]() FULLTILT_INLINE_LAMBDA {
      Vec across[Vectors];
      FULLTILT_UNROLL
      for (int v = 0; v < Vectors; ++v) across[v] = load(right + v * kLanes);
      repeat<Rows>([&]<int R>() FULLTILT_INLINE_LAMBDA {
        const float* const first = R < 3 ? upper : R < 6 ? middle : lower;
        const Vec factor = splat(first[R % 3 == 0 ? 0 : R % 3 == 1 ? one_row : two_rows]);
        FULLTILT_UNROLL
        for (int v = 0; v < Vectors; ++v) accumulate(sums[R][v], factor, across[v]);
        if constexpr (kFetchesRight && R * 16 < Vectors * kLanes) prefetch_four_rows_on<R * 16>(right, right_stride);
      });
      if constexpr (kFetchesLeft) prefetch_four_rows_on<Rows - 1>(upper, depth_stride);
      advance(upper, depth_stride), advance(right, right_stride);
      if constexpr (Rows > 3) advance(middle, depth_stride);
      if constexpr (Rows > 6) advance(lower, depth_stride);
    };
    const auto run = [&]<int Prefetches>(Index turns) FULLTILT_INLINE_LAMBDA {
      for (; turns > 0; --turns) {
        FULLTILT_UNROLL
        for (int i = 0; i < Prefetches; ++i) prefetch(*line++);
        FULLTILT_UNROLL
        for (int k = 0; k < kSteps; ++k) step();
        align_jump();
      }
    };
    run.template operator()<kPrefetches>(t.pace.hurried);
    run.template operator()<1>(t.pace.steady);
    run.template operator()<0>(t.pace.idle);
    _Pragma("GCC unroll 1") for (Index k = p.depth & (kSteps - 1); k > 0; --k) step();

    const Index out_stride = p.out_stride;
    const int last_lanes = t.last_lanes;
    float* out = t.out;
    if (const float* base = p.accumulate ? out : t.bias) {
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
    const Index columns = std::min<Index>(Vectors * kLanes, product.columns - column);
    Tiles t{.count = taller,
            .left = product.left,
            .right = product.right + column,
            .out = product.out + column,
            .bias = product.bias ? product.bias + column : nullptr,
            .last_lanes = static_cast<int>(columns - (Vectors - 1) * kLanes),
            .pace = {product.depth / kSteps, lookahead.due(rows * product.depth * columns)}};
    by_rows[rows - 1](product, t, lookahead);
    t.count = shorter;
    if (shorter) by_rows[rows - 2](product, t, lookahead);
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
    second.accumulate = second.out_is_cached = true;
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
