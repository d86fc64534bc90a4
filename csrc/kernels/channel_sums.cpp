#include "kernels/channel_sums.h"

#include "kernels/operators.h"

namespace fulltilt::FULLTILT_ISA {

void add_parts(const SumPair* parts, Index count, Index stride, std::span<SumPair> sums) {
  parallel_rows(std::ssize(sums), 4 * count, [=](Range some) {
    std::copy(parts + some.begin, parts + some.end, &sums[some.begin]);
    for (const SumPair* part = parts + stride; part < parts + count * stride; part += stride) {
      for (Index i = some.begin; i < some.end; ++i) sums[i].first += part[i].first, sums[i].second += part[i].second;
    }
  });
}

void sum_rows(Index rows, Index columns, const float* matrix, float* sums) {
  const auto totals = sum_channels(1, rows, columns, [=](Index, Range run, float* sum, float*, SumPair*) {
    for_each_bundle(run, columns, [=]<int Count>(Index first, Index c, int lanes) FULLTILT_INLINE_LAMBDA {
      Vec total{};
      fetch_later_bundle<Count>(matrix, first, columns, c);
      FULLTILT_UNROLL
      for (int i = 0; i < Count; ++i) total += load(matrix + (first + i) * columns + c, lanes);
      add_to(sum + c, total);
    });
  });
  for (Index c = 0; c < columns; ++c) sums[c] = static_cast<float>(totals[c].first);
}

}  // namespace fulltilt::FULLTILT_ISA
