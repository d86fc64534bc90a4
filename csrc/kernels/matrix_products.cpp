// Batches of matrix products with any strides. Lanes run along the result's columns or, if a product is turned into
// right^T * left^T, along its rows. A rough count of cycles chooses between those, and between two ways to multiply.
#include "kernels/copying.h"
#include "kernels/matmul.h"
#include "kernels/operators.h"
#include "kernels/packing.h"
#include "kernels/reducing.h"
#include "runtime/scratch.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

// Blocks of the right side that stay in the second-level cache, and of the rows that pass them.
constexpr Index kWidest = 256, kDeepest = 256, kTallest = 96;

struct Matrix {
  const float* data;
  Index row_stride, column_stride;

  Matrix transposed() const { return {data, column_stride, row_stride}; }
  Matrix from(Index row, Index column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

struct Problem {
  Index rows, columns, depth;
  Matrix left, right;

  Problem turned() const { return {columns, rows, depth, right.transposed(), left.transposed()}; }
  Problem part(Range ys, Range xs) const {
    return {ys.size(), xs.size(), depth, left.from(ys.begin, 0), right.from(0, xs.begin)};
  }
};

struct Way {
  bool is_turned;
  bool by_dots;  // of a row and a column that are both dense, which needs no packing. Otherwise by register tiles.
  Index cycles;
};

FULLTILT_INLINE Way best_way(const Problem& p, bool is_turned) {
  const Index vectors = ceil_div(p.columns, kLanes), squares = vectors * ceil_div(p.depth, kLanes);
  const Index packing = p.right.column_stride == 1 ? (p.columns % kLanes ? vectors * p.depth * 2 : 0)
                        : p.right.row_stride == 1  ? squares * kLanes * 6
                                                   : p.columns * p.depth * 2;
  // A tile with few sums waits for each of them.
  const Index tiles = packing + std::max<Index>(p.rows * vectors, 8) * p.depth / 2 + p.rows * vectors * 2;
  const Index turning = is_turned && p.rows > 1 ? p.rows * p.columns + 50 : 0;
  if (p.right.row_stride != 1) return {is_turned, false, tiles + turning};
  const Index dots =
      p.rows * (squares * kLanes + vectors * kLanes * 3 + (p.left.column_stride == 1 ? 0 : p.depth + 30));
  return {is_turned, dots < tiles, std::min(dots, tiles) + turning};
}

// The dot products of `row` with `count` others, in a lane each.
FULLTILT_INLINE Vec dot_products(const float* row, const float* others, Index stride, int count, Index depth) {
  Vec sums[kLanes]{};
  for_each_vector(depth, [&](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
    const Vec factor = load(row + at, lanes);
    const float* other = others + at;
    FULLTILT_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i < count) sums[i] = fma(factor, load(other, lanes), sums[i]), advance(other, stride);
    }
  });
  return sum_each(sums);
}

void multiply_by_dots(const Problem& p, const float* bias, float* out, Index out_stride, float* room) {
  constexpr Index kRun = 256 * kLanes;  // longer sums are split, which bounds their rounding error
  Range{0, p.depth}.for_each_block(kRun, [&](Range ks) FULLTILT_INLINE_LAMBDA {
    Matrix left = p.left.from(0, ks.begin);
    const Index depth = ks.size(), stride = p.right.column_stride;
    for (Index row = 0; row < p.rows; ++row) {
      const float* factors = left.data + row * left.row_stride;
      if (left.column_stride != 1) {
        copy_box({1, 1, depth}, factors, {0, 0, left.column_stride}, room, {0, 0, 1});
        factors = room;
      }
      float* const to = out + row * out_stride;
      const float* const base = ks.begin > 0 ? to : bias;
      for_each_vector(p.columns, [&](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
        const Vec dots = dot_products(factors, p.right.data + at * stride + ks.begin, stride, lanes, depth);
        store(to + at, base ? dots + load(base + at, lanes) : dots, lanes);
      });
    }
  });
}

// Gives a block of the right side rows that can be read in whole vectors.
FULLTILT_INLINE Matrix packed(Matrix right, Index rows, Index depth, Index columns, float* room) {
  const Index stride = padded_stride(columns);
  if (right.column_stride == 1) {
    // Rows that are far apart share few of the cache's sets, which matters if they are read often.
    const bool is_spread = rows > 32 && depth * right.row_stride > 8192 && right.row_stride != stride;
    if (columns % kLanes == 0 && !is_spread) return right;
    pack_rows(right.data, right.row_stride, depth, columns, room, stride);
  } else if (right.row_stride == 1 && depth > 2) {
    pack_columns(right.data, right.column_stride, columns, depth, room, stride);
  } else {
    copy_box({1, depth, columns}, right.data, {0, right.row_stride, right.column_stride}, room, {0, stride, 1});
  }
  return {room, stride, 1};
}

void multiply_by_tiles(const Problem& p, const float* bias, float* out, Index out_stride, float* room) {
  const Index deepest = p.depth <= kDeepest ? kDeepest : even_block(p.depth, kDeepest, kLanes);
  Range{0, p.columns}.for_each_block(kWidest, [&](Range xs) FULLTILT_INLINE_LAMBDA {
    Range{0, p.depth}.for_each_block(deepest, [&](Range ks) FULLTILT_INLINE_LAMBDA {
      const Matrix right = packed(p.right.from(ks.begin, xs.begin), p.rows, ks.size(), xs.size(), room);
      const Index tallest = p.rows * ks.size() <= 2 * kTallest * kDeepest ? p.rows : kTallest;
      Range{0, p.rows}.for_each_block(tallest, [&](Range ys) FULLTILT_INLINE_LAMBDA {
        multiply({.rows = ys.size(),
                  .columns = xs.size(),
                  .depth = ks.size(),
                  .left = p.left.from(ys.begin, ks.begin).data,
                  .left_row_stride = p.left.row_stride,
                  .left_depth_stride = p.left.column_stride,
                  .right = right.data,
                  .right_stride = right.row_stride,
                  .out = out + ys.begin * out_stride + xs.begin,
                  .out_stride = out_stride,
                  .accumulate = ks.begin > 0,
                  .bias = bias ? bias + xs.begin : nullptr});
      });
    });
  });
}

// What one task needs to multiply parts of up to a given size.
class Multiplier {
 public:
  FULLTILT_INLINE Multiplier(const Problem& largest, Way way) : way_(way) {
    const Index width = std::min(way.is_turned ? largest.rows : largest.columns, kWidest);
    const Index room = way.by_dots ? std::min<Index>(largest.depth, 256 * kLanes)
                                   : std::min(largest.depth, kDeepest) * (round_up(width, 16) + 16);
    const auto buffers = scratch(room, way.is_turned ? largest.columns * round_up(width, 16) : 0);
    room_ = buffers[0], turned_ = buffers[1];
  }

  FULLTILT_INLINE void operator()(const Problem& p, const float* bias, float* out, Index out_stride) const {
    const auto multiply = way_.by_dots ? multiply_by_dots : multiply_by_tiles;
    if (!way_.is_turned) return multiply(p, bias, out, out_stride, room_);
    Range{0, p.rows}.for_each_block(kWidest, [&](Range ys) {
      const bool is_in_order = out_stride == 1;  // a single column is also a row
      const Index stride = round_up(ys.size(), 16);
      float* const turned = is_in_order ? out + ys.begin : turned_;
      multiply(p.part(ys, {0, p.columns}).turned(), nullptr, turned, stride, room_);
      for (Index column = 0; bias && column < p.columns; ++column) {
        float* const row = turned + column * stride;
        for_each_vector(ys.size(), [row, addend = bias[column]](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
          store(row + at, load(row + at, lanes) + addend, lanes);
        });
      }
      if (is_in_order) return;
      copy_box({1, p.columns, ys.size()}, turned, {0, stride, 1}, out + ys.begin * out_stride, {0, 1, out_stride});
    });
  }

 private:
  Way way_;
  float *room_, *turned_;
};

// Matrices that share their right side and follow each other are one taller matrix.
FULLTILT_INLINE void stack(Index& count, Index left_stride, Index right_stride, Problem& p) {
  if (count == 1 || right_stride != 0) return;
  if (p.rows == 1) p.left.row_stride = left_stride;
  if (left_stride == p.rows * p.left.row_stride) p.rows *= std::exchange(count, 1);
}

// Cuts each product into at least `pieces` where it can, as near to squares as possible.
std::pair<Index, Index> cut(const Problem& p, Way way, Index pieces) {
  const Index most_down = ceil_div(p.rows, way.is_turned ? kLanes : 4);
  const Index most_across = way.is_turned ? 1 : ceil_div(p.columns, way.by_dots ? kLanes : 2 * kLanes);
  std::pair<Index, Index> best{1, 1};
  double least = INFINITY;
  for (Index across = 1; across <= std::min(pieces, most_across); ++across) {
    const Index down = std::min(pieces / across, most_down);
    // Each task packs its own columns, which costs as much as some rows do.
    const double cost = (1.0 * p.rows / down + 12) * (ceil_div(ceil_div(p.columns, kLanes), across) + 0.25);
    if (cost < least) least = cost, best = {down, across};
  }
  return best;
}

}  // namespace

void multiply_matrices(const MatrixProducts& m, float* out) {
  Problem whole{m.rows,
                m.columns,
                m.depth,
                {m.left.data, m.left.row_stride, m.left.column_stride},
                {m.right.data, m.right.row_stride, m.right.column_stride}};
  Index outer = m.outer, inner = m.inner;
  stack(inner, m.left.inner_stride, m.right.inner_stride, whole);
  if (inner == 1) stack(outer, m.left.outer_stride, m.right.outer_stride, whole);
  // A dimension of size 1 is dense whatever its stride.
  if (whole.rows == 1) whole.left.row_stride = 1;
  if (whole.columns == 1) whole.right.column_stride = 1;
  if (whole.depth == 1) whole.left.column_stride = whole.right.row_stride = 1;

  Way way = best_way(whole, false);
  if (whole.columns < kLanes && whole.rows > whole.columns) {
    if (const Way turned = best_way(whole.turned(), true); turned.cycles < way.cycles) way = turned;
  }
  const Index count = outer * inner, size = whole.rows * whole.columns;
  const Index tasks = tasks_for_pass(count * way.cycles);  // a pass takes about a cycle for each float

  const auto multiply_some = [&](Range matrices, Range ys, Range xs) {
    const Problem first = whole.part(ys, xs);
    const Multiplier multiply(first, way);
    Index o = matrices.begin ? matrices.begin / inner : 0, i = matrices.begin - o * inner;
    for (Index n = matrices.begin; n < matrices.end; ++n) {
      Problem p = first;
      p.left.data += o * m.left.outer_stride + i * m.left.inner_stride;
      p.right.data += o * m.right.outer_stride + i * m.right.inner_stride;
      multiply(p, m.bias ? m.bias + xs.begin : nullptr, out + n * size + ys.begin * m.columns + xs.begin, m.columns);
      if (++i == inner) i = 0, ++o;
    }
  };
  if (tasks == 1 || count >= 4 * tasks || count % tasks == 0) {
    return run_tasks(tasks,
                     [&](Index task) { multiply_some(share_of(count, task, tasks), {0, whole.rows}, {0, m.columns}); });
  }
  const auto [down, across] = cut(whole, way, count == 1 ? tasks : ceil_div(2 * tasks, count));
  run_tasks(count * down * across, [&, down = down, across = across](Index task) {
    const Position at(task, down, across);
    const auto lanes_of = [](Index length, Index part, Index parts) {
      const Range vectors = share_of(ceil_div(length, kLanes), part, parts);
      return Range{0, length}.block(vectors.begin * kLanes, vectors.size() * kLanes);
    };
    const Range ys = way.is_turned ? lanes_of(whole.rows, at.y, down) : share_of(whole.rows, at.y, down);
    multiply_some({at.sample, at.sample + 1}, ys, lanes_of(m.columns, at.x, across));
  });
}

}  // namespace fulltilt::FULLTILT_ISA
