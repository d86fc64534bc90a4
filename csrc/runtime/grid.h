// Cuts a convolution's work into tasks: blocks of channels by ranges of pixels.
#pragma once

#include "runtime/range.h"

namespace fulltilt {

// A task's time in cycles. Preparing a pixel or a channel's filters is repeated by every task that needs it, so
// square-ish tasks are the cheapest, and the best shape depends on the layer and on the number of threads.
struct TaskCost {
  double per_pixel, per_channel, per_pair;
  double per_part = 0;  // for all threads together, where the ranges of pixels give parts of a sum to add up
};

struct Grid {
  Index layers;  // independent problems of the same size, such as a convolution's groups
  Index pixels, channels;
  Index parts, channel_block;

  struct Task {
    Index layer, part;
    Range channels;
  };

  Index blocks() const { return ceil_div(channels, channel_block); }
  Index tasks() const { return layers * blocks() * parts; }
  Task task(Index index) const {
    const Index block = index % blocks(), rest = index / blocks();
    return {rest % layers, rest / layers, Range{0, channels}.block(block * channel_block, channel_block)};
  }
};

// The quickest grid whose channel blocks are multiples of `multiple`, and at most `widest` if that allows.
Grid plan_grid(Index layers, Index pixels, Index channels, Index widest, Index multiple, TaskCost cost);

}  // namespace fulltilt
