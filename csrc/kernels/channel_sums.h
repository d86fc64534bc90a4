// Two sums per channel over many pixels, in a fixed order: short runs in float32, the runs together in float64.
#pragma once

#include <vector>

#include "kernels/simd.h"
#include "runtime/scratch.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {

struct SumPair {
  double first = 0, second = 0;
};

// The pixels form `sets` equal, consecutive sets; the result is indexed by set * channels + channel.
// add_run(set, pixels, first, second, totals) adds a run of pixels to two zeroed rows of whole vectors, which are then
// added to `totals`.
template <class AddRun>
std::vector<SumPair> sum_channels(Index sets, Index pixels_per_set, Index channels, const AddRun& add_run) {
  constexpr Index kRun = 128;
  const Index parts = std::min(pixels_per_set, ceil_div(tasks_for_pass(sets * pixels_per_set * channels), sets));
  const Index padded = round_up(channels, kLanes);
  std::vector<SumPair> sums(parts * sets * channels);
  run_tasks(sets * parts, [&](Index task) {
    const Index set = task / parts, part = task % parts;
    const auto rows = scratch(padded, padded);
    std::vector<SumPair> totals(channels);
    Range{0, pixels_per_set}.part(part, parts).shifted(set * pixels_per_set).for_each_block(kRun, [&](Range run) {
      for (float* row : rows) zero_padded(row, padded);
      add_run(set, run, rows[0], rows[1], totals.data());
      for (Index c = 0; c < channels; ++c) totals[c].first += rows[0][c], totals[c].second += rows[1][c];
    });
    std::ranges::copy(totals, &sums[(part * sets + set) * channels]);
  });
  for (Index part = 1; part < parts; ++part) {
    for (Index i = 0; i < sets * channels; ++i) {
      sums[i].first += sums[part * sets * channels + i].first;
      sums[i].second += sums[part * sets * channels + i].second;
    }
  }
  sums.resize(sets * channels);
  return sums;
}

FULLTILT_INLINE void add_to(float* sum, Vec value) { store(sum, load(sum) + value); }

// The sums of the values and of their squares.
std::vector<SumPair> sum_powers(Index sets, Index pixels_per_set, Index channels, const float* values);

}  // namespace fulltilt::FULLTILT_ISA
