// A gather and a scatter in one, as a graph network passes messages. The rows of the edges are never stored.
//
// The edges are first sorted by the task that owns their target, in their own order. So no thread count changes the
// bits.
#include <bit>
#include <vector>

#include "kernels/copying.h"
#include "kernels/operators.h"
#include "runtime/arena.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

constexpr Index kAhead = 12;            // edges, whose rows are fetched early
constexpr Index kTargetFloats = 32768;  // of a task, which then stay in its cache

struct Edge {
  std::int32_t from, to;
  float weight;
};

FULLTILT_INLINE std::int32_t place_of(Index index, Index length) {
  return static_cast<std::int32_t>(index < 0 ? index + length : index);
}

}  // namespace

void propagate(const Edges& edges, const float* base, const float* source, float* sum) {
  const Edges e = edges;
  const Index wanted =
      std::max(tasks_for_pass(e.count * e.columns), std::min<Index>(e.targets * e.columns / kTargetFloats, 256));
  const int shift = std::bit_width<std::uint64_t>(ceil_div(e.targets, wanted)) - 1;
  const Index owners = ceil_div(e.targets, Index{1} << shift),
              parts = std::min(thread_count(), tasks_for_pass(4 * e.count));
  const Index stride = round_up(owners, 8);
  std::vector<Index> starts(parts * stride), ends(owners + 1);
  run_tasks(parts, [&, e, shift](Index part) {
    Index* const counts = &starts[part * stride];
    const Range some = share_of(e.count, part, parts);
    for (Index edge = some.begin; edge < some.end; ++edge) ++counts[place_of(e.to[edge], e.targets) >> shift];
  });
  for (Index owner = 0, total = 0; owner < owners; ends[++owner] = total) {
    for (Index part = 0; part < parts; ++part) total += std::exchange(starts[part * stride + owner], total);
  }
  const Buffer memory = allocate_floats(e.count * sizeof(Edge) / sizeof(float));
  Edge* const sorted = reinterpret_cast<Edge*>(memory.get());
  run_tasks(parts, [&, e, shift, sorted](Index part) {
    Index* const next = &starts[part * stride];
    const Range some = share_of(e.count, part, parts);
    for (Index edge = some.begin; edge < some.end; ++edge) {
      const std::int32_t to = place_of(e.to[edge], e.targets);
      sorted[next[to >> shift]++] = {place_of(e.from[edge], e.sources), to, e.weights ? e.weights[edge] : 1};
    }
  });
  run_tasks(owners, [&, sorted, source, sum](Index owner) {
    const Index columns = e.columns;
    const Range rows = Range{0, e.targets}.block(owner << shift, Index{1} << shift);
    base ? copy_row(base + rows.begin * columns, sum + rows.begin * columns, rows.size() * columns)
         : fill_row(Vec{}, sum + rows.begin * columns, rows.size() * columns);
    for (const Edge *edge = sorted + ends[owner], *end = sorted + ends[owner + 1]; edge < end; ++edge) {
      const float* const later = source + edge[edge + kAhead < end ? kAhead : 0].from * columns;
      for (Index at = 0; at < std::min<Index>(columns, 128); at += 16) prefetch(later + at);
      const float* const from = source + edge->from * columns;
      float* const to = sum + edge->to * columns;
      for_each_vector(columns, [=, weight = splat(edge->weight)](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
        store(to + at, fma(weight, load(from + at, lanes), load(to + at, lanes)), lanes);
      });
    }
  });
}

}  // namespace fulltilt::FULLTILT_ISA
