#include "runtime/grid.h"

#include <limits>

#include "runtime/threads.h"

namespace fulltilt {

Grid plan_grid(Index layers, Index pixels, Index channels, Index widest, Index multiple, TaskCost cost) {
  constexpr double kCyclesToWakeThreads = 6000, kCyclesPerTask = 500;
  const Index threads = thread_count();
  Grid best{};
  double least = std::numeric_limits<double>::infinity();
  for (Index limit = widest;;) {
    const Index block = even_block(channels, limit, multiple), columns = layers * ceil_div(channels, block);
    const auto consider = [&](Index parts) {
      const double share = ceil_div(pixels, parts), width = std::min(block, channels);
      const double task = kCyclesPerTask + cost.per_pixel * share + (cost.per_channel + cost.per_pair * share) * width;
      const double time = ceil_div(columns * parts, threads) * task + (columns * parts > 1) * kCyclesToWakeThreads;
      if (time >= least) return;
      least = time;
      best = {layers, pixels, channels, parts, block};
    };
    consider(1);
    for (Index rounds = 1; rounds <= 8; ++rounds) consider(std::clamp<Index>(rounds * threads / columns, 1, pixels));
    consider(std::min(threads, pixels));
    if (block <= multiple) return best;
    limit = block - multiple;
  }
}

}  // namespace fulltilt
