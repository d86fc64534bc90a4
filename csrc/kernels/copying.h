// Copies between any two layouts. Nothing outside the given elements is read or written.
#pragma once

#include "kernels/simd.h"
#include "runtime/pointwise.h"

namespace fulltilt::FULLTILT_ISA {

// The last vector overlaps the one before it, since a masked store can be slow.
template <class Value>
FULLTILT_INLINE void write_row(float* to, Index size, Value value) {
  if (size < kLanes) return store_part(to, value(0, static_cast<int>(size)), static_cast<int>(size));
  for (Index at = 0; at < size - kLanes; at += kLanes) store(to + at, value(at, kLanes));
  store(to + size - kLanes, value(size - kLanes, kLanes));
}

FULLTILT_INLINE void copy_row(const float* from, float* to, Index size) {
  write_row(to, size, [=](Index at, int lanes) FULLTILT_INLINE_LAMBDA { return load(from + at, lanes); });
}

FULLTILT_INLINE void fill_row(Vec value, float* to, Index size) {
  write_row(to, size, [=](Index, int) FULLTILT_INLINE_LAMBDA { return value; });
}

// Joins the rows, and then the planes, into longer rows where both sides allow it.
FULLTILT_INLINE void join_rows(Box& size, Box& in, Box& out) {
  for (int round = 0; round < 2; ++round) {
    if (size.columns == 1) in.columns = in.rows, out.columns = out.rows;
    if (size.rows > 1 && (in.rows != size.columns * in.columns || out.rows != size.columns * out.columns)) return;
    size = {1, size.planes, size.rows * size.columns};
    in.rows = in.planes, out.rows = out.planes;
  }
}

// `in` and `out` are the strides of the two sides, which do not overlap.
void copy_box(const Box& size, const float* from, const Box& in, float* to, const Box& out);

}  // namespace fulltilt::FULLTILT_ISA
