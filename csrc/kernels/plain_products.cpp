// Linear layers and 1x1 convolutions by PyTorch's product, which packs its operands itself. So it gets them where they
// lie, in blocks as large as the threads allow.
#include "kernels/activation.h"
#include "kernels/correlation.h"
#include "kernels/multipliers.h"
#include "runtime/grid.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

constexpr Index kLongestSum = 4096;  // of pixels, which bounds the rounding error

}  // namespace

void plain_target(const Correlation& c) {
  const Index depth = c.source_channels();
  const Grid grid = plan_grid(c.groups, c.pixels(c.phases[0]), c.target_channels(), c.target_channels(), kLanes,
                              {depth * kPackCost, depth * kPackCost, depth * kMultiplyCost});
  // A block is activated while it is in cache, unless it would be too short to pay for packing the weights.
  const Index tallest = c.activated ? std::max<Index>(512, c.cached_floats / grid.channel_block) : grid.pixels;
  run_tasks(grid.tasks(), [&](Index index) {
    const Grid::Task task = grid.task(index);
    const Filters own = c.filters.of_group(task.layer);
    const Range targets = task.channels.shifted(task.layer * c.target_channels());
    const Range share = Range{0, grid.pixels}.part(task.part, grid.parts);
    share.for_each_block(even_block(share.size(), tallest), [&](Range pixels) {
      const Index corner = pixels.begin * c.target.channels + targets.begin;
      multiply_in_pytorch({.rows = pixels.size(),
                           .columns = targets.size(),
                           .depth = depth,
                           .left = c.source.data + pixels.begin * c.source.channels + task.layer * depth,
                           .left_row_stride = c.source.channels,
                           .left_depth_stride = 1,
                           .right = own.data + task.channels.begin * own.target_stride,
                           .right_stride = own.source_stride,
                           .out = c.target.data + corner,
                           .out_stride = c.target.channels,
                           .bias = c.bias ? c.bias + targets.begin : nullptr},
                          own.target_stride);
      for (Index row = 0, at = corner; c.activated && row < pixels.size(); ++row, at += c.target.channels) {
        activate(c.activation, c.target.data + at, c.activated + at, targets.size());
      }
    });
  });
}

void plain_filters(const Correlation& c) {
  const Index width = c.source_channels();
  const Grid grid = plan_grid(c.groups, c.pixels(c.phases[0]), c.target_channels(), c.target_channels(), 8,
                              {width * kPackCost, width * kPackCost, width * kMultiplyCost, c.weights() * kAddCost});
  sum_filter_parts(c.filters, c.weights(), grid.parts, grid.tasks(), [&](Index index, std::span<const Filters> parts) {
    const Grid::Task task = grid.task(index);
    const Filters result = parts[task.part].of_group(task.layer);
    const Range targets = task.channels.shifted(task.layer * c.target_channels());
    const Range share = Range{0, grid.pixels}.part(task.part, grid.parts);
    share.for_each_block(even_block(share.size(), kLongestSum), [&](Range pixels) {
      multiply_in_pytorch({.rows = targets.size(),
                           .columns = width,
                           .depth = pixels.size(),
                           .left = c.target.data + pixels.begin * c.target.channels + targets.begin,
                           .left_row_stride = 1,
                           .left_depth_stride = c.target.channels,
                           .right = c.source.data + pixels.begin * c.source.channels + task.layer * width,
                           .right_stride = c.source.channels,
                           .out = result.data + task.channels.begin * result.target_stride,
                           .out_stride = result.target_stride,
                           .accumulate = pixels.begin > share.begin});
    });
  });
}

}  // namespace fulltilt::FULLTILT_ISA
