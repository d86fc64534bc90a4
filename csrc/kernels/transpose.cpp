// Moves activations between PyTorch's default layout and channels-last.
#include "kernels/transpose.h"

#include "kernels/operators.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {

void transpose_batch(Index batch, Index rows, Index columns, const float* source, float* target) {
  // Blocks small enough that both their sides stay in the first-level cache.
  const Index height = std::min<Index>(rows, 64), width = std::min(columns, round_up(4096 / height, kLanes));
  const Index down = ceil_div(rows, height), across = ceil_div(columns, width);
  parallel_rows(batch * down * across, height * width, [=](Range blocks) {
    Position block(blocks.begin, down, across);
    for (Index left = blocks.size(); left > 0; --left, block.advance()) {
      const Range ys = Range{0, rows}.block(block.y * height, height);
      const Range xs = Range{0, columns}.block(block.x * width, width);
      const float* from = source + (block.sample * rows + ys.begin) * columns + xs.begin;
      float* to = target + (block.sample * columns + xs.begin) * rows + ys.begin;
      for_each_vector(ys.size(), [&](Index y, int lanes) {
        read_columns(from + y * columns, columns, lanes, xs.size(),
                     [&](Index x, Vec values) { store(to + x * rows + y, values, lanes); });
      });
    }
  });
}

}  // namespace fulltilt::FULLTILT_ISA
