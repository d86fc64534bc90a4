// Softmax and its logarithm along dense rows. A few rows go together, so that they share the work across lanes.
#include "kernels/activation.h"
#include "kernels/elementary.h"
#include "kernels/operators.h"
#include "kernels/reducing.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

// Rows that fit a vector get a lane each. A bound on their length lets the compiler drop shuffles.
template <int Longest>
void softmax_short_rows(int rows, int columns, bool takes_log, const float* source, float* result) {
  Vec square[kLanes];
  const bool is_cut = kLanes == 16 || columns < kLanes;  // AVX-512's masks are cheaper than a branch
  FULLTILT_UNROLL
  for (int r = 0; r < kLanes; ++r) {
    square[r] = is_cut ? load_part(source, columns) : load(source);
    advance(source, r + 1 < rows ? columns : 0);
  }
  transpose(square);
  Vec largest = square[0], sum{};
  FULLTILT_UNROLL
  for (int c = 1; c < Longest; ++c) {
    if (c < columns) largest = maximum(largest, square[c]);
  }
  FULLTILT_UNROLL
  for (int c = 0; c < Longest; ++c) {
    if (c >= columns) continue;
    const Vec shifted = square[c] - largest, weight = exp_of_negative(shifted);
    sum += weight;
    square[c] = takes_log ? shifted : weight;
  }
  const Vec factor = takes_log ? splat(1) : 1.f / sum, addend = takes_log ? -log(sum) : Vec{};
  FULLTILT_UNROLL
  for (int c = 0; c < kLanes; ++c) square[c] = c < Longest ? square[c] * factor + addend : square[c % Longest];
  transpose(square);
  FULLTILT_UNROLL
  for (int r = 0; r < kLanes; ++r) {
    if (r < rows) is_cut ? store_part(result, square[r], columns) : store(result, square[r]), result += columns;
  }
}

FULLTILT_INLINE Vec largest_lanes(const float* row, Index columns) {
  Vec even = load(row + columns - kLanes), odd = even;
  Index at = 0;
  for (; at + 2 * kLanes < columns; at += 2 * kLanes) {
    even = maximum(even, load(row + at)), odd = maximum(odd, load(row + at + kLanes));
  }
  return maximum(at + kLanes < columns ? maximum(even, load(row + at)) : even, odd);
}

template <bool TakesLog>
void softmax_long_rows(int rows, Index columns, const float* source, float* result) {
  Vec parts[kLanes];
  float largest[kLanes], scales[kLanes];
  for (int r = 0; r < kLanes; ++r) parts[r] = r < rows ? largest_lanes(source + r * columns, columns) : Vec{};
  store(largest, reduce_each(parts, maximum));
  for (int r = 0; r < rows; ++r) {
    const float shift = largest[r];
    Vec total{};
    Range{r * columns, (r + 1) * columns}.for_each_block(64 * kLanes, [&](Range run) FULLTILT_INLINE_LAMBDA {
      Vec sum{};  // of a short run, which bounds the rounding error
      for_each_vector(run.size(), [&](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
        const Vec weight = exp_of_negative(load(source + run.begin + at, lanes) - shift);
        if (!TakesLog) store(result + run.begin + at, weight, lanes);
        sum += lanes == kLanes ? weight : lane_numbers() < lanes ? weight : Vec{};
      });
      total += sum;
    });
    parts[r] = total;
  }
  const Vec sums = sum_each(parts);
  store(scales, TakesLog ? log(sums) : 1.f / sums);
  for (int r = 0; r < rows; ++r, source += columns, result += columns) {
    const float shift = largest[r], scale = scales[r];
    for_each_vector(columns, [=](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
      store(result + at, TakesLog ? load(source + at, lanes) - shift - scale : load(result + at, lanes) * scale, lanes);
    });
  }
}

}  // namespace

void softmax(Index rows, Index columns, bool takes_log, const float* source, float* result) {
  if (columns == 0) return;
  const Index together = columns <= 256 ? kLanes : columns <= 1024 ? 4 : 1;  // as stay in the first-level cache
  parallel_rows(rows, 2 * columns, [=](Range share) {
    share.for_each_block(together, [=](Range group) {
      const Index at = group.begin * columns;
      const int count = static_cast<int>(group.size());
      if (columns <= kLanes) {
        (columns <= 4 ? softmax_short_rows<4> : softmax_short_rows<kLanes>)(count, static_cast<int>(columns), takes_log,
                                                                            source + at, result + at);
      } else {
        (takes_log ? softmax_long_rows<true> : softmax_long_rows<false>)(count, columns, source + at, result + at);
      }
    });
  });
}

}  // namespace fulltilt::FULLTILT_ISA
