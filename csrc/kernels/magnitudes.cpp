#include "kernels/magnitudes.h"

#include <atomic>
#include <bit>
#include <limits>

#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
// Within this ratio, the error stays near 1e-4 of the smallest window's own size. Healthy activations stay far below
// it.
constexpr float kHugeRatio = 256;

// Without their signs, floats are ordered as their bits are, and NaN comes last.
FULLTILT_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

FULLTILT_INLINE Ints largest_by_lane(const float* values, Index count) {
  Ints largest{};
  for_each_vector(count, [&](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
    largest = larger(largest, as_ints(load(values + at, lanes)) & 0x7fffffff);
  });
  return largest;
}

}  // namespace

Magnitudes::Magnitudes(const Correlation& problem)
    : c_(problem),
      of_pixels_(allocate_floats(c_.batch * c_.source.height * c_.source.width)),
      of_samples_(c_.batch, {0, kInfinity, false}) {
  const Index pixels = c_.source.height * c_.source.width, channels = c_.source.channels;
  const Index wanted = ceil_div(tasks_for_pass(c_.batch * pixels * channels), c_.batch);
  const Index length = round_up(ceil_div(pixels, wanted), kLanes), blocks = ceil_div(pixels, length);
  std::vector<Extremes> of_blocks(c_.batch * blocks);
  parallel_rows(c_.batch * blocks, length * channels, [&](Range some) {
    for (Index block = some.begin; block < some.end; ++block) {
      of_blocks[block] =
          measure(Range{0, pixels}.block(block % blocks * length, length).shifted(block / blocks * pixels));
    }
  });
  for (Index block = 0; const Extremes& found : of_blocks) {
    Extremes& all = of_samples_[block++ / blocks];
    all = {std::max(all.largest, found.largest), std::min(all.smallest, found.smallest),
           all.has_zero || found.has_zero};
  }
}

Magnitudes::Extremes Magnitudes::measure(Range pixels) {
  const Index channels = c_.source.channels;
  Vec most{}, least = splat(kInfinity), zeros{};
  for_each_vector(pixels.size(), [&](Index offset, int count) {
    const Index first = pixels.begin + offset;
    Vec square[kLanes] = {};
    for (int p = 0; p < count; ++p)
      square[p] = as_floats(largest_by_lane(c_.source.data + (first + p) * channels, channels));
    transpose(square);
    Ints largest{};
    for (const Vec& lane : square) largest = larger(largest, as_ints(lane));
    const Vec sizes = largest < std::bit_cast<std::int32_t>(kInfinity) ? as_floats(largest) : splat(kInfinity);
    store(&of_pixels_[first], sizes, count);
    most = maximum(most, sizes), least = minimum(least, sizes > 0 ? sizes : least);
    zeros = ((sizes == 0) & (lane_numbers() < count)) ? splat(1) : zeros;
  });
  return {largest_lane(most), reduce_lanes(least, minimum), largest_lane(zeros) > 0};
}

float Magnitudes::of_window(const Position& target) const {
  const Sweep &y = c_.phases[0].y, &x = c_.phases[0].x;
  const Range rows = steps_inside(y.source(target.y), y.dilation, y.taps, c_.source.height);
  const Range columns = steps_inside(x.source(target.x), x.dilation, x.taps, c_.source.width);
  float largest = 0;
  for (Index i = rows.begin; i < rows.end; ++i) {
    const Index row = target.sample * c_.source.height + y.source(target.y) + i * y.dilation;
    for (Index j = columns.begin; j < columns.end; ++j) {
      largest = std::max(largest, of_pixels_[row * c_.source.width + x.source(target.x) + j * x.dilation]);
    }
  }
  return largest;
}

bool Magnitudes::span_a_huge_range() const {
  const auto may_drown = [](const Extremes& sample) { return sample.smallest < sample.largest / kHugeRatio; };
  if (std::ranges::count(of_samples_, kInfinity, &Extremes::largest) > 0) return true;
  if (std::ranges::none_of(of_samples_, may_drown)) return false;
  std::atomic<bool> drowns = false;
  parallel_rows(c_.pixels(c_.phases[0]), 8 * c_.filters.taps, [&](Range pixels) {
    Position at(pixels.begin, c_.phases[0].y.count, c_.phases[0].x.count);
    for (Index left = pixels.size(); left > 0 && !drowns; --left, at.advance()) {
      const Extremes& sample = of_samples_[at.sample];
      const float size = may_drown(sample) ? of_window(at) : 0;
      if (size > 0 && size < sample.largest / kHugeRatio) drowns = true;
    }
  });
  return drowns;
}

void Magnitudes::restore_exact_zeros() const {
  if (std::ranges::none_of(of_samples_, &Extremes::has_zero)) return;
  const Images& target = c_.target;
  parallel_rows(c_.pixels(c_.phases[0]), target.channels, [&](Range pixels) {
    Position at(pixels.begin, c_.phases[0].y.count, c_.phases[0].x.count);
    for (Index left = pixels.size(); left > 0; --left, at.advance()) {
      if (of_window(at) > 0) continue;
      float* pixel = target.pixel(at.sample, at.y, at.x);
      for_each_vector(target.channels, [&](Index c, int lanes) {
        // A product, so that a NaN from the filters stays.
        store(pixel + c, load(pixel + c, lanes) * 0.f + (c_.bias ? load(c_.bias + c, lanes) : Vec{}), lanes);
      });
    }
  });
}

}  // namespace fulltilt::FULLTILT_ISA
