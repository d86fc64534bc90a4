// Winograd leaves rounding noise where a window holds only zeros, as on a black background. Without a bias, that noise
// would open half of the ReLUs that PyTorch keeps shut.
#include <bit>

#include "kernels/correlation.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

bool is_blank(const float* pixel, Index channels) {
  for (Index at = 0; at < channels; at += 16) {
    std::uint32_t bits = 0;
    for (Index c = at; c < std::min(at + 16, channels); ++c) bits |= std::bit_cast<std::uint32_t>(pixel[c]);
    if (bits << 1) return false;  // without the sign
  }
  return true;
}

}  // namespace

void restore_exact_zeros(const Correlation& c) {
  if (c.bias && std::ranges::count(std::span(c.bias, c.target.channels), 0.f) == 0) return;
  const Images &source = c.source, &target = c.target;
  std::vector<char> blank(c.batch * source.height * source.width);
  parallel_rows(blank.size(), 16, [&](Range pixels) {
    for (Index p = pixels.begin; p < pixels.end; ++p)
      blank[p] = is_blank(source.data + p * source.channels, source.channels);
  });
  if (std::ranges::find(blank, true) == blank.end()) return;
  const Sweep &y = c.phases[0].y, &x = c.phases[0].x;
  const auto window_is_blank = [&](const Position& at) {
    const Range rows = steps_inside(y.source(at.y), y.dilation, y.taps, source.height);
    const Range columns = steps_inside(x.source(at.x), x.dilation, x.taps, source.width);
    for (Index i = rows.begin; i < rows.end; ++i) {
      const Index first = (at.sample * source.height + y.source(at.y) + i * y.dilation) * source.width + x.source(at.x);
      for (Index j = columns.begin; j < columns.end; ++j) {
        if (!blank[first + j * x.dilation]) return false;
      }
    }
    return true;
  };
  parallel_rows(c.pixels(c.phases[0]), target.channels, [&](Range pixels) {
    Position at(pixels.begin, y.count, x.count);
    for (Index left = pixels.size(); left > 0; --left, at.advance()) {
      if (!window_is_blank(at)) continue;
      float* pixel = target.pixel(at.sample, at.y, at.x);
      for_each_vector(target.channels, [&](Index channel, int lanes) {
        // A product, so that a NaN from the filters stays.
        store(pixel + channel, load(pixel + channel, lanes) * 0.f + (c.bias ? load(c.bias + channel, lanes) : Vec{}),
              lanes);
      });
    }
  });
}

}  // namespace fulltilt::FULLTILT_ISA
