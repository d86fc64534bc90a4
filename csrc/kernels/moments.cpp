#include "kernels/moments.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

// A run is summed as distances from its first pixel, the pivot, so that a large mean does not swamp the variance.
// It adds to two rows of whole vectors what `totals` still lacks.
template <bool IsCached>
void add_run(const float* pivot, Index stride, Index pixels, Index channels, float* sums, float* squares,
             SumPair* totals) {
  for_each_bundle({0, pixels}, channels, [=]<int Count>(Index first, Index c, int lanes) FULLTILT_INLINE_LAMBDA {
    const Vec origin = load(pivot + c, lanes);
    Vec sum{}, square{};
    if (!IsCached) fetch_later_bundle<Count>(pivot, first, stride, c);
    FULLTILT_UNROLL
    for (int i = 0; i < Count; ++i) {
      const Vec distance = load(pivot + (first + i) * stride + c, lanes) - origin;
      sum += distance, square += distance * distance;
    }
    add_to(sums + c, sum), add_to(squares + c, square);
  });
  for (Index c = 0; c < channels; ++c) {
    const double origin = pivot[c], all_origins = static_cast<double>(pixels) * origin;
    totals[c].first += all_origins, totals[c].second += (all_origins + 2.0 * sums[c]) * origin;
  }
}

}  // namespace

Moments::Moments(double* result, Index parts, Index channels)
    : result_(reinterpret_cast<SumPair*>(result)), by_part_(result_), parts_(parts), channels_(channels) {
  if (!result || parts == 1) return;
  memory_ = allocate_floats(parts * channels * sizeof(SumPair) / sizeof(float));
  by_part_ = reinterpret_cast<SumPair*>(memory_.get());
}

void Moments::start(Index part, Range channels) const {
  if (result_) std::uninitialized_fill_n(by_part_ + part * channels_ + channels.begin, channels.size(), SumPair{});
}

void Moments::add(Index part, Range channels, const float* images, Range pixels) const {
  if (!result_) return;
  constexpr Index kWidest = 256;
  alignas(64) float sums[kWidest], squares[kWidest];
  channels.for_each_block(kWidest, [&](Range some) {
    SumPair* const totals = by_part_ + part * channels_ + some.begin;
    pixels.for_each_block(even_block(pixels.size(), 2 * kRun), [&](Range run) {
      zero_padded(sums, some.size()), zero_padded(squares, some.size());
      add_run<true>(images + run.begin * channels_ + some.begin, channels_, run.size(), some.size(), sums, squares,
                    totals);
      for (Index c = 0; c < some.size(); ++c) totals[c].first += sums[c], totals[c].second += squares[c];
    });
  });
}

void Moments::add_up() const {
  if (result_ && parts_ > 1) add_parts(by_part_, parts_, channels_, {result_, result_ + channels_});
}

std::vector<SumPair> sum_powers(Index sets, Index pixels_per_set, Index channels, const float* values) {
  return sum_channels(
      sets, pixels_per_set, channels, [=](Index, Range run, float* sums, float* squares, SumPair* totals) {
        add_run<false>(values + run.begin * channels, channels, run.size(), channels, sums, squares, totals);
      });
}

}  // namespace fulltilt::FULLTILT_ISA
