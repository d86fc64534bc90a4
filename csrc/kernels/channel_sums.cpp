#include "kernels/channel_sums.h"

#include "kernels/operators.h"
#include "kernels/parts.h"

namespace fulltilt::FULLTILT_ISA {

void add_parts(const SumPair* parts, Index count, Index stride, std::span<SumPair> sums) {
  parallel_rows(std::ssize(sums), 4 * count, [=](Range some) {
    std::copy(parts + some.begin, parts + some.end, &sums[some.begin]);
    for (const SumPair* part = parts + stride; part < parts + count * stride; part += stride) {
      for (Index i = some.begin; i < some.end; ++i) sums[i].first += part[i].first, sums[i].second += part[i].second;
    }
  });
}

// Summing in two levels keeps the rounding error small.
void sum_rows(Index rows, Index columns, const float* matrix, float* sums) {
  const Index count = std::min(tasks_for_pass(rows * columns), ceil_div(rows, 4 * kBundle));
  const Index longest = round_up(std::max<Index>(kRun, std::sqrt(rows)), kBundle);
  const Parts parts(sums, columns, count);
  run_tasks(count, [&](Index part) {
    float *const total = parts[part], *const sum = scratch(round_up(columns, kLanes))[0];
    const Range share = share_of(rows, part, count);
    share.for_each_block(longest, [=](Range run) {
      zero_padded(sum, columns);
      for_each_bundle(run, columns, [=]<int Count>(Index first, Index c, int lanes) FULLTILT_INLINE_LAMBDA {
        Vec bundle{};
        fetch_later_bundle<Count>(matrix, first, columns, c);
        FULLTILT_UNROLL
        for (int i = 0; i < Count; ++i) bundle += load(matrix + (first + i) * columns + c, lanes);
        add_to(sum + c, bundle);
      });
      for_each_vector(columns, [=](Index c, int lanes) {
        store(total + c, load(sum + c) + (run.begin > share.begin ? load(total + c, lanes) : Vec{}), lanes);
      });
    });
  });
  parts.add_up();
}

}  // namespace fulltilt::FULLTILT_ISA
