#include "runtime/grid.h"

#include <limits>
#include <utility>

#include "runtime/threads.h"

namespace fulltilt {

Grid plan_grid(Index layers, Index pixels, Index channels, Index widest, Index multiple, TaskCost cost) {
  constexpr double kCyclesToShare = 3000, kCyclesPerTask = 1500;
  const Index threads = thread_count();
  const double lag = expected_lag();
  Grid best{};
  double least = std::numeric_limits<double>::infinity();
  for (Index limit = widest;;) {
    const Index block = even_block(channels, limit, multiple), columns = layers * ceil_div(channels, block);
    // Planning must stay cheap beside a small product. Narrower blocks only add to this bound.
    const double work = columns * (kCyclesPerTask + cost.per_pixel * pixels) +
                        layers * channels * (cost.per_channel + cost.per_pair * pixels);
    if (work / threads >= least) return best;
    Index last_parts = 0;
    const auto consider = [&](Index parts) {
      if (parts == std::exchange(last_parts, parts)) return;
      const double share = ceil_div(pixels, parts), width = std::min(block, channels);
      const double task = kCyclesPerTask + cost.per_pixel * share + (cost.per_channel + cost.per_pair * share) * width;
      const bool is_shared = threads > 1 && columns * parts > 1;
      const double time = ceil_div(columns * parts, threads) * task + is_shared * (kCyclesToShare + lag * task) +
                          (parts > 1) * (kCyclesToShare + parts * cost.per_part / threads);
      if (time >= least) return;
      least = time;
      best = {layers, pixels, channels, parts, block};
    };
    consider(1);
    if (work / threads + (threads > 1) * kCyclesToShare >= least) return best;
    for (Index rounds = 1; rounds <= 8; ++rounds) consider(std::clamp<Index>(rounds * threads / columns, 1, pixels));
    consider(std::min(threads, pixels));
    if (block <= multiple) return best;
    limit = block - multiple;
  }
}

}  // namespace fulltilt
