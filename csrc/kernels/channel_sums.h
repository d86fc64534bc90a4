// Two sums per channel over many pixels, in a fixed order: short runs in float32, the runs together in float64.
#pragma once

#include <vector>

#include "kernels/simd.h"
#include "runtime/arena.h"
#include "runtime/scratch.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {

constexpr int kBundle = 4;  // pixels
constexpr Index kRun = 128;

// Calls visit.operator()<Count>(first pixel, channel, lanes) for a few pixels at a time, which then share their
// coefficients and sums.
template <class Visit>
FULLTILT_INLINE void for_each_bundle(Range pixels, Index channels, Visit visit) {
  const auto across = [&]<int Count>(Index first) FULLTILT_INLINE_LAMBDA {
    for_each_vector(channels, [&](Index c, int lanes)
                                  FULLTILT_INLINE_LAMBDA { visit.template operator()<Count>(first, c, lanes); });
  };
  for (; pixels.size() >= kBundle; pixels.begin += kBundle) across.template operator()<kBundle>(pixels.begin);
  for (; pixels.size() > 0; ++pixels.begin) across.template operator()<1>(pixels.begin);
}

// The processor's prefetcher loses track of a walk across several pixels. This fetches a later bundle in memory order.
template <int Count>
FULLTILT_INLINE void fetch_later_bundle(const float* tensor, Index first, Index channels, Index c) {
  const float* const later = tensor + (first + Count) * channels + 512 + c * Count;
  FULLTILT_UNROLL
  for (int at = 0; at < Count * kLanes; at += 16) __builtin_prefetch(later + at);
}

struct SumPair {
  double first = 0, second = 0;
};

void add_parts(const SumPair* parts, Index count, Index stride, std::span<SumPair> sums);

// The pixels form `sets` equal, consecutive sets; the result is indexed by set * channels + channel.
// add_run(set, pixels, first, second, totals) adds a run of pixels to two zeroed rows of whole vectors, which are then
// added to `totals`.
template <class AddRun>
std::vector<SumPair> sum_channels(Index sets, Index pixels_per_set, Index channels, const AddRun& add_run) {
  constexpr Index kFewestPixels = 4, kEnoughPixels = 48;  // of a part, which costs as much as a few more
  const Index wanted = tasks_for_pass(sets * pixels_per_set * channels);
  const Index tasks = std::min(wanted, std::max(thread_count(), sets * pixels_per_set / kEnoughPixels));
  const Index parts = std::min(ceil_div(pixels_per_set, kFewestPixels), ceil_div(tasks, sets));
  const Index padded = round_up(channels, kLanes), size = sets * channels, stride = round_up(size, 4);
  std::vector<SumPair> sums(size);
  const Buffer memory = parts > 1 ? allocate_floats(parts * stride * sizeof(SumPair) / sizeof(float)) : nullptr;
  SumPair* const by_part = parts > 1 ? reinterpret_cast<SumPair*>(memory.get()) : sums.data();
  run_tasks(sets * parts, [&](Index task) {
    const Index set = task / parts, part = task % parts;
    const auto rows = scratch(padded, padded);
    SumPair* const totals = by_part + part * stride + set * channels;
    std::uninitialized_fill_n(totals, channels, SumPair{});
    Range{0, pixels_per_set}.part(part, parts).shifted(set * pixels_per_set).for_each_block(kRun, [&](Range run) {
      for (float* row : rows) zero_padded(row, padded);
      add_run(set, run, rows[0], rows[1], totals);
      for (Index c = 0; c < channels; ++c) totals[c].first += rows[0][c], totals[c].second += rows[1][c];
    });
  });
  if (parts == 1) return sums;
  add_parts(by_part, parts, stride, sums);
  return sums;
}

FULLTILT_INLINE void add_to(float* sum, Vec value) { store(sum, load(sum) + value); }

}  // namespace fulltilt::FULLTILT_ISA
