// Batches of matrix products with any strides. A rough count of cycles chooses which dimension a vector's lanes run
// along.
#include <bit>

#include "kernels/copying.h"
#include "kernels/multipliers.h"
#include "kernels/operators.h"
#include "kernels/packing.h"
#include "kernels/small_matmul.h"
#include "kernels/transpose.h"
#include "runtime/scratch.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

// Blocks of the right side that stay in the second-level cache, and of the rows that pass them. Splitting the depth
// also bounds the rounding error.
constexpr Index kWidest = 256, kDeepest = 256, kTallest = 96, kDeepestDot = 128 * kLanes;
constexpr Index kLargestLight = 8192;  // floats of a right side that the first-level cache holds

FULLTILT_INLINE SmallProduct part_of(const SmallProduct& p, Range ys, Range xs, Range ks) {
  return {.rows = ys.size(),
          .columns = xs.size(),
          .depth = ks.size(),
          .left = p.left.from(ys.begin, ks.begin),
          .right = p.right.from(ks.begin, xs.begin),
          .bias = p.bias ? p.bias + xs.begin : nullptr,
          .out = p.out + ys.begin * p.out_stride + xs.begin,
          .out_stride = p.out_stride};
}

// right^T * left^T
FULLTILT_INLINE SmallProduct turned(const SmallProduct& p, float* out, Index out_stride) {
  return {p.columns, p.rows, p.depth, p.right.transposed(), p.left.transposed(), nullptr, out, out_stride};
}

FULLTILT_INLINE Index vectors_in(Index floats) { return static_cast<std::uint64_t>(floats + kLanes - 1) / kLanes; }

enum class Lanes { along_columns, along_rows, along_depth, as_pytorch_likes };

struct Way {
  Lanes lanes;
  Index cycles;
};

FULLTILT_INLINE Index cycles_of_tiles(const SmallProduct& p) {
  const Index vectors = vectors_in(p.columns);
  const Index packing = p.right.column_stride == 1 ? 0
                        : p.right.row_stride == 1  ? vectors * vectors_in(p.depth) * kLanes * 8 + 50
                                                   : p.columns * p.depth * 2 + 50;
  // A tile with few sums waits for each of them, and a narrow one for its loads.
  const Index sums = std::max<Index>(p.rows * vectors, 8);
  return packing + (vectors == 1 ? sums * p.depth * 3 / 4 : sums * p.depth / 2) + sums * 2;
}

FULLTILT_INLINE Index cycles_of_dots(const SmallProduct& p) {
  const int width = dot_tile_width(p.rows, p.columns), shift = std::countr_zero<unsigned>(width);
  const Index tiles = vectors_in(p.rows << shift) * ((p.columns + width - 1) >> shift);
  const Index packing = (p.left.column_stride == 1 ? 0 : p.rows * p.depth + 80) +
                        (p.right.row_stride == 1 ? 0 : p.columns * p.depth + 80);
  return packing + tiles * kLanes * (vectors_in(p.depth) + 5);
}

FULLTILT_INLINE Way best_way(const SmallProduct& p) {
  Way best{Lanes::along_columns, cycles_of_tiles(p)};
  const bool fills_lanes = p.columns % kLanes == 0 || p.columns > 2 * kLanes;
  if (!fills_lanes && p.rows > p.columns) {
    const Index cycles = cycles_of_tiles(turned(p, nullptr, 0)) + (p.columns > 1 ? p.rows * p.columns + 100 : 50);
    if (cycles < best.cycles) best = {Lanes::along_rows, cycles};
  }
  if (p.columns < kLanes || (p.rows <= 8 && p.right.row_stride == 1)) {
    const bool has_room = p.left.column_stride == 1 || p.rows <= kLanes;
    if (const Index cycles = cycles_of_dots(p); has_room && cycles < best.cycles) best = {Lanes::along_depth, cycles};
  }
  return best;
}

// As pack_columns, for up to half a vector of columns. Once it knows that, the compiler drops half of the shuffles.
void pack_few_columns(const float* from, Index from_stride, Index rows, Index columns, float* to, Index to_stride) {
  const auto pack = [=](Index count) FULLTILT_INLINE_LAMBDA {
    for_each_vector(rows, [=](Index row, int lanes) FULLTILT_INLINE_LAMBDA {
      read_columns(from + row * from_stride, from_stride, lanes, count,
                   [=](Index column, Vec values)
                       FULLTILT_INLINE_LAMBDA { store(to + column * to_stride + row, values); });
    });
  };
  columns == kLanes / 2 ? pack(kLanes / 2) : pack(columns & (kLanes / 2 - 1));
}

// Copies a block so that its rows are dense.
FULLTILT_INLINE Matrix packed(Matrix m, Index rows, Index columns, float* room, Index stride) {
  if (m.column_stride == 1) {
    pack_rows(m.data, m.row_stride, rows, columns, room, stride);
  } else if (m.row_stride == 1 && rows > 4 && rows <= kLanes / 2) {
    pack_few_columns(m.data, m.column_stride, columns, rows, room, stride);
  } else if (m.row_stride == 1 && rows > 4) {
    pack_columns(m.data, m.column_stride, columns, rows, room, stride);
  } else {
    copy_box({1, rows, columns}, m.data, {0, m.row_stride, m.column_stride}, room, {0, stride, 1});
  }
  return {room, stride, 1};
}

// Working memory for the two sides, and for a result that is computed turned.
struct Rooms {
  float *left, *right, *out;
};

FULLTILT_INLINE Rooms rooms_for(const SmallProduct& p, Lanes lanes) {
  const auto padded = [](Index floats, Index most) { return vectors_in(std::min(floats, most)) * kLanes + 32; };
  const Index depth = std::min(p.depth, kDeepest);
  Index left = depth * padded(kTallest, kTallest), right = depth * padded(p.columns, kWidest), out = 0;
  if (lanes == Lanes::along_rows) right = depth * padded(p.rows, kWidest), out = p.columns * padded(p.rows, kWidest);
  if (lanes == Lanes::along_depth) left = right = kLanes * padded(p.depth, kDeepestDot);
  const auto rooms = scratch(left, right, out);
  return {rooms[0], rooms[1], rooms[2]};
}

void along_depth(const SmallProduct& whole, const Rooms& rooms) {
  Range{0, whole.depth}.for_each_block(kDeepestDot, [&](Range ks) FULLTILT_INLINE_LAMBDA {
    SmallProduct p = part_of(whole, {0, whole.rows}, {0, whole.columns}, ks);
    const Index stride = vectors_in(p.depth) * kLanes;
    if (p.left.column_stride != 1) p.left = packed(p.left, p.rows, p.depth, rooms.left, stride);
    if (p.right.row_stride != 1)
      p.right = packed(p.right.transposed(), p.columns, p.depth, rooms.right, stride).transposed();
    multiply_by_dots(p, ks.begin > 0);
  });
}

// Rows that are far apart share few of the cache's sets, which matters if they are read often.
bool is_spread(Index rows, Index stride, Index columns) {
  return rows * stride > 8192 && stride != padded_stride(columns);
}

void along_columns_in_blocks(const SmallProduct& whole, const Rooms& rooms) {
  const Index deepest = whole.depth <= kDeepest ? kDeepest : even_block(whole.depth, kDeepest, kLanes);
  Range{0, whole.columns}.for_each_block(kWidest, [&](Range xs) FULLTILT_INLINE_LAMBDA {
    Range{0, whole.depth}.for_each_block(deepest, [&](Range ks) FULLTILT_INLINE_LAMBDA {
      const SmallProduct p = part_of(whole, {0, whole.rows}, xs, ks);
      const bool packs_right = p.right.column_stride != 1 || p.columns % kLanes != 0 ||
                               (p.rows > 32 && is_spread(p.depth, p.right.row_stride, p.columns));
      const Matrix right =
          packs_right ? packed(p.right, p.depth, p.columns, rooms.right, padded_stride(p.columns)) : p.right;
      const bool packs_left = p.left.row_stride == 1 && p.columns > 64 && p.left.column_stride % 512 == 0;
      const Index tallest = p.rows * p.depth <= 2 * kTallest * kDeepest && !packs_left ? p.rows : kTallest;
      Range{0, p.rows}.for_each_block(tallest, [&](Range ys) FULLTILT_INLINE_LAMBDA {
        Matrix left = p.left.from(ys.begin, 0);
        if (packs_left)
          left = packed(left.transposed(), p.depth, ys.size(), rooms.left, padded_stride(kTallest)).transposed();
        multiply({.rows = ys.size(),
                  .columns = p.columns,
                  .depth = p.depth,
                  .left = left.data,
                  .left_row_stride = left.row_stride,
                  .left_depth_stride = left.column_stride,
                  .right = right.data,
                  .right_stride = right.row_stride,
                  .out = p.out + ys.begin * p.out_stride,
                  .out_stride = p.out_stride,
                  .accumulate = ks.begin > 0,
                  .bias = p.bias});
      });
    });
  });
}

// May point `p` to a copy of its right side.
FULLTILT_INLINE void along_columns(SmallProduct& p, const Rooms& rooms) {
  const bool is_light = p.depth <= kDeepest && p.columns <= kWidest && p.depth * p.columns <= kLargestLight;
  if (!is_light) return along_columns_in_blocks(p, rooms);
  // With four lanes, to load a part of a vector is a call.
  if (p.right.column_stride != 1 || (kLanes == 4 && p.columns % kLanes != 0)) {
    p.right = packed(p.right, p.depth, p.columns, rooms.right, vectors_in(p.columns) * kLanes);
  }
  multiply_lightly(p);
}

void along_rows(const SmallProduct& p, const Rooms& rooms) {
  Range{0, p.rows}.for_each_block(kWidest, [&](Range ys) FULLTILT_INLINE_LAMBDA {
    const bool is_in_order = p.out_stride == 1;  // a single column is also a row
    const Index stride = vectors_in(ys.size()) * kLanes;
    float* const result = is_in_order ? p.out + ys.begin : rooms.out;
    SmallProduct block = turned(part_of(p, ys, {0, p.columns}, {0, p.depth}), result, stride);
    along_columns(block, rooms);
    for (Index column = 0; p.bias && column < p.columns; ++column) {
      float* const row = result + column * stride;
      for_each_vector(ys.size(), [row, addend = p.bias[column]](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
        store(row + at, load(row + at, lanes) + addend, lanes);
      });
    }
    if (is_in_order) return;
    copy_box({1, p.columns, ys.size()}, result, {0, stride, 1}, p.out + ys.begin * p.out_stride, {0, 1, p.out_stride});
  });
}

void in_pytorch(const SmallProduct& p) {
  multiply_in_pytorch({p.rows, p.columns, p.depth, p.left.data, p.left.row_stride, p.left.column_stride, p.right.data,
                       p.right.row_stride, p.out, p.out_stride, false, p.bias},
                      p.right.column_stride);
}

// Some of the batch, given its first product or a part of that.
FULLTILT_INLINE void multiply_some(const MatrixProducts& m, Index inner, Range matrices, const SmallProduct& first,
                                   Index size, Lanes lanes) {
  const Rooms rooms = rooms_for(first, lanes);
  Index o = matrices.begin ? matrices.begin / inner : 0, i = matrices.begin - o * inner;
  SmallProduct p = first;
  for (Index n = matrices.begin; n < matrices.end; ++n) {
    p.left.data = first.left.data + o * m.left.outer_stride + i * m.left.inner_stride;
    p.right = first.right;
    p.right.data += o * m.right.outer_stride + i * m.right.inner_stride;
    p.out = first.out + n * size;
    lanes == Lanes::along_columns ? along_columns(p, rooms)
    : lanes == Lanes::along_rows  ? along_rows(p, rooms)
    : lanes == Lanes::along_depth ? along_depth(p, rooms)
                                  : in_pytorch(p);
    if (++i == inner) i = 0, ++o;
  }
}

// Matrices that share their right side and follow each other are one taller matrix.
FULLTILT_INLINE void stack(Index& count, Index left_stride, Index right_stride, SmallProduct& p) {
  if (count == 1 || right_stride != 0) return;
  if (p.rows == 1) p.left.row_stride = left_stride;
  if (left_stride == p.rows * p.left.row_stride) p.rows *= std::exchange(count, 1);
}

// Cuts each product into at least `pieces` where it can, as near to squares as possible.
std::pair<Index, Index> cut(const SmallProduct& p, Lanes lanes, Index pieces) {
  const Index most_down = ceil_div(p.rows, lanes == Lanes::along_columns ? 4 : kLanes);
  const Index most_across = lanes == Lanes::along_rows ? 1 : ceil_div(p.columns, 2 * kLanes);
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
  SmallProduct whole{m.rows,
                     m.columns,
                     m.depth,
                     {m.left.data, m.left.row_stride, m.left.column_stride},
                     {m.right.data, m.right.row_stride, m.right.column_stride},
                     m.bias,
                     out,
                     m.columns};
  Index outer = m.outer, inner = m.inner;
  stack(inner, m.left.inner_stride, m.right.inner_stride, whole);
  if (inner == 1) stack(outer, m.left.outer_stride, m.right.outer_stride, whole);
  // A dimension of size 1 is dense whatever its stride.
  if (whole.rows == 1) whole.left.row_stride = 1;
  if (whole.columns == 1) whole.right.column_stride = 1;
  if (whole.depth == 1) whole.left.column_stride = whole.right.row_stride = 1;

  const Way way =
      m.multiplier == Multiplier::pytorch ? Way{Lanes::as_pytorch_likes, cycles_of_tiles(whole)} : best_way(whole);
  const Index count = outer * inner, size = whole.rows * whole.columns;
  // A pass takes about a cycle for each float. Each piece of a product packs its operands again, so it is cut less.
  const Index wanted = tasks_for_pass(count * way.cycles), threads = thread_count();
  const Index tasks = count >= wanted ? wanted : std::min(wanted, threads <= 2 ? threads : 3 * threads);
  if (tasks == 1 || count >= 4 * tasks || count % tasks == 0) {
    return run_tasks(
        tasks, [&](Index task) { multiply_some(m, inner, share_of(count, task, tasks), whole, size, way.lanes); });
  }
  const auto [down, across] = cut(whole, way.lanes, count == 1 ? tasks : ceil_div(2 * tasks, count));
  run_tasks(count * down * across, [&, down = down, across = across](Index task) {
    const Position at(task, down, across);
    const auto in_vectors = [](Index length, Index part, Index parts) {
      const Range vectors = share_of(vectors_in(length), part, parts);
      return Range{0, length}.block(vectors.begin * kLanes, vectors.size() * kLanes);
    };
    const Range ys =
        way.lanes == Lanes::along_columns ? share_of(whole.rows, at.y, down) : in_vectors(whole.rows, at.y, down);
    const SmallProduct part = part_of(whole, ys, in_vectors(m.columns, at.x, across), {0, m.depth});
    multiply_some(m, inner, {at.sample, at.sample + 1}, part, size, way.lanes);
  });
}

}  // namespace fulltilt::FULLTILT_ISA
