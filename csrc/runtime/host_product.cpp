#include "runtime/host_product.h"

#include "runtime/grid.h"
#include "runtime/threads.h"

namespace fulltilt {
namespace {

HostMatrix block_of(const HostMatrix& m, Range rows, Range columns) {
  const auto* first =
      static_cast<const std::uint16_t*>(m.data) + rows.begin * m.strides[0] + columns.begin * m.strides[1];
  return {first, {rows.size(), columns.size()}, {m.strides[0], m.strides[1]}};
}

}  // namespace

void multiply_halves(Element element, const HostMatrix& left, const HostMatrix& right, const HostMatrix& out) {
  constexpr double kPackCost = 0.25, kMultiplyCost = 0.005;  // in cycles, for a matrix unit
  const Range depth{0, left.shape[1]};
  const Grid grid = plan_grid(1, out.shape[0], out.shape[1], out.shape[1], 32,
                              {depth.size() * kPackCost, depth.size() * kPackCost, depth.size() * kMultiplyCost});
  run_tasks(grid.tasks(), [&](Index index) {
    const Grid::Task task = grid.task(index);
    const Range rows = Range{0, grid.pixels}.part(task.part, grid.parts), columns = task.channels;
    host_product(element, block_of(left, rows, depth), block_of(right, depth, columns), block_of(out, rows, columns),
                 false);
  });
}

}  // namespace fulltilt
