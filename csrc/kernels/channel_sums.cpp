#include "kernels/channel_sums.h"

#include "kernels/operators.h"

namespace fulltilt::FULLTILT_ISA {

// A run is summed as distances from its first pixel, so a large mean does not swamp the variance.
std::vector<SumPair> sum_powers(Index sets, Index pixels_per_set, Index channels, const float* values) {
  const auto add_run = [=](Index, Range run, float* sums, float* squares, SumPair* totals) {
    const Index width = channels;
    const float* pivot = values + run.begin * width;
    for (Index first = 1; first < run.size(); first += 4) {
      const Index count = std::min<Index>(4, run.size() - first);
      for_each_vector(width, [&](Index c, int lanes) {
        const Vec origin = load(pivot + c, lanes);
        Vec sum{}, square{};
        for (Index pixel = first; pixel < first + count; ++pixel) {
          const Vec distance = load(pivot + pixel * width + c, lanes) - origin;
          sum += distance;
          square += distance * distance;
        }
        add_to(sums + c, sum);
        add_to(squares + c, square);
      });
    }
    for (Index c = 0; c < width; ++c) {
      const double origin = pivot[c];
      totals[c].first += run.size() * origin;
      totals[c].second += (run.size() * origin + 2.0 * sums[c]) * origin;
    }
  };
  return sum_channels(sets, pixels_per_set, channels, add_run);
}

void sum_rows(Index rows, Index columns, const float* matrix, float* sums) {
  const auto totals = sum_channels(1, rows, columns, [=](Index, Range run, float* sum, float*, SumPair*) {
    for (Index row = run.begin; row < run.end; ++row) {
      for_each_vector(columns, [=](Index c, int lanes) { add_to(sum + c, load(matrix + row * columns + c, lanes)); });
    }
  });
  for (Index c = 0; c < columns; ++c) sums[c] = static_cast<float>(totals[c].first);
}

}  // namespace fulltilt::FULLTILT_ISA
