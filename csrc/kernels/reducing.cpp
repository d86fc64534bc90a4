#include "kernels/reducing.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

// Adds `count` vectors that are `stride` apart, in four chains so that no addition waits for another.
FULLTILT_INLINE Vec sum_vectors(const float* from, Index count, Index stride, int lanes) {
  Vec sums[4]{};
  for (; count >= 4; count -= 4, from += 4 * stride) {
    FULLTILT_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] += load(from + i * stride, lanes);
  }
  for (; count > 0; --count, from += stride) sums[0] += load(from, lanes);
  return sums[0] + sums[1] + (sums[2] + sums[3]);
}

FULLTILT_INLINE Vec sum_run(const float* from, Index size) {
  const Vec sum = sum_vectors(from, size / kLanes, kLanes, kLanes);
  const int rest = size & (kLanes - 1);
  return rest ? sum + load_part(from + size - rest, rest) : sum;
}

// The compiler vectorises this.
template <int Columns>
void sum_short_rows(const float* matrix, Index rows, float* sums) {
  for (Index row = 0; row < rows; ++row) {
    float sum = matrix[row * Columns];
    for (int c = 1; c < Columns; ++c) sum += matrix[row * Columns + c];
    sums[row] = sum;
  }
}

}  // namespace

void sum_down(const float* matrix, Index rows, Index columns, float* sums) {
  if (columns < kLanes && (columns & (columns - 1)) == 0 && rows * columns > 8 * kLanes) {
    // Each lane of a vector always meets the same column.
    float folded[kLanes];
    store(folded, sum_run(matrix, rows * columns));
    for (Index half = kLanes / 2; half >= columns; half /= 2) {
      for (Index c = 0; c < half; ++c) folded[c] += folded[c + half];
    }
    for (Index c = 0; c < columns; ++c) sums[c] = folded[c];
    return;
  }
  for_each_vector(columns, [=](Index c, int lanes) FULLTILT_INLINE_LAMBDA {
    store(sums + c, sum_vectors(matrix + c, rows, columns, lanes), lanes);
  });
}

void sum_across(const float* matrix, Index rows, Index columns, float* sums) {
  if (columns >= 2 && columns <= 4) {
    return (columns == 2   ? sum_short_rows<2>
            : columns == 3 ? sum_short_rows<3>
                           : sum_short_rows<4>)(matrix, rows, sums);
  }
  Index row = 0;
  for (; row + kLanes <= rows; row += kLanes) {
    Vec parts[kLanes];
    FULLTILT_UNROLL
    for (int i = 0; i < kLanes; ++i) parts[i] = Vec{};
    for_each_vector(columns, [&](Index c, int lanes) FULLTILT_INLINE_LAMBDA {
      const float* from = matrix + row * columns + c;
      FULLTILT_UNROLL
      for (int i = 0; i < kLanes; ++i) parts[i] += load(from, lanes), advance(from, columns);
    });
    store(sums + row, sum_each(parts));
  }
  for (; row < rows; ++row) sums[row] = sum_lanes(sum_run(matrix + row * columns, columns));
}

}  // namespace fulltilt::FULLTILT_ISA
