// The input gradient of a convolution with few input channels, which is also a generator's last layer. Those channels
// would not fill a vector, so one product gives each pixel's whole window, and the windows are then added up.
#include "kernels/spreading.h"
#include "kernels/multipliers.h"
#include "runtime/arena.h"
#include "runtime/scratch.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

constexpr Index kWidest = 96;  // windows in a row of one task's tile

Index reach(const Axis& axis) { return (axis.taps - 1) * axis.dilation + 1; }

// Along one axis: a tile of the result, and the windows that touch it.
struct Stretch {
  Range results, windows;
  Index origin, length;  // of all that either covers

  Stretch(const Axis& axis, Index tile, Index size) : results(Range{0, axis.input}.block(tile * size, size)) {
    const Index first = ceil_div(std::max<Index>(results.begin + axis.padding - reach(axis) + 1, 0), axis.stride);
    const Index end = std::min(ceil_div(results.end + axis.padding, axis.stride), axis.output);
    windows = {std::min(first, end), end};
    origin = std::min(results.begin, windows.begin * axis.stride - axis.padding);
    length = std::max(results.end, (end - 1) * axis.stride - axis.padding + reach(axis)) - origin;
  }
};

}  // namespace

bool can_spread(const Convolution& c) {
  return c.groups == 1 && c.in_channels <= std::max(4, kLanes / 2) && c.y.taps * c.x.taps > 1;
}

void spread(const Convolution& c, Multiplier multiplier, const float* upstream, const float* weight, const float* bias,
            float* result) {
  // A window is made of lines, which each lie in one piece in the result.
  const Index channels = c.in_channels, taps = c.y.taps * c.x.taps, line_taps = c.x.dilation == 1 ? c.x.taps : 1;
  const Index line = round_up(line_taps * channels, kLanes), lines = taps / line_taps, width = lines * line;
  const Buffer filters = allocate_floats(c.out_channels * width);
  parallel_rows(c.out_channels, 8 * width, [&](Range some) {
    for (Index out = some.begin; out < some.end; ++out) {
      zero_padded(&filters[out * width], width);
      for (Index tap = 0; tap < taps; ++tap) {
        float* const to = &filters[out * width + tap / line_taps * line + tap % line_taps * channels];
        for (Index in = 0; in < channels; ++in) {
          to[in] = weight[out * channels * taps + (c.weights_channels_last ? tap * channels + in : in * taps + tap)];
        }
      }
    }
  });
  // Tiles are tall enough that few windows are computed for two of them.
  const Index columns = even_block(c.x.input, kWidest * c.x.stride), across = ceil_div(c.x.input, columns);
  const Index wanted = ceil_div(tasks_for_balance(), c.batch * across);
  const Index rows = even_block(c.y.input, std::clamp(c.y.input / wanted, 3 * reach(c.y), 32 * reach(c.y)));
  const Index down = ceil_div(c.y.input, rows);
  run_tasks(c.batch * down * across, [&](Index task) {
    const Position tile(task, down, across);
    const Stretch y(c.y, tile.y, rows), x(c.x, tile.x, columns);
    const Index stride = round_up(x.length * channels + kLanes, kLanes), step = c.x.stride * channels;
    const auto [sums, windows] = scratch(y.length * stride, x.windows.size() * width);
    zero_padded(sums, y.length * stride);
    for (Index row = y.windows.begin; row < y.windows.end && x.windows.size() > 0; ++row) {
      const float* left = upstream + ((tile.sample * c.y.output + row) * c.x.output + x.windows.begin) * c.out_channels;
      multiply({x.windows.size(), width, c.out_channels, left, c.out_channels, 1, filters.get(), width, windows, width,
                false, nullptr, true},
               PreparedRight{multiplier});
      float* const corner = sums + (row * c.y.stride - c.y.padding - y.origin) * stride +
                            (x.windows.begin * c.x.stride - c.x.padding - x.origin) * channels;
      // A load that straddles a recent store has to wait for it, so each round takes only windows that do not overlap.
      const Index rounds = ceil_div(line, step);
      for (Index number = 0, tap = 0; number < lines; ++number, tap += line_taps) {
        float* const first = corner + tap / c.x.taps * c.y.dilation * stride + tap % c.x.taps * c.x.dilation * channels;
        for (Index round = 0; round < rounds; ++round) {
          for (Index at = 0; at < line; at += kLanes) {
            // The lanes beyond the line hold an infinite gradient's product with zero.
            const Ints counts = lane_numbers() < static_cast<int>(line_taps * channels - at);
            for (Index window = round; window < x.windows.size(); window += rounds) {
              float* const to = first + window * step + at;
              store(to, load(to) + (counts ? load(windows + window * width + number * line + at) : Vec{}));
            }
          }
        }
      }
    }
    for (Index row = y.results.begin; row < y.results.end; ++row) {
      float* const from = sums + (row - y.origin) * stride + (x.results.begin - x.origin) * channels;
      float* const to = result + ((tile.sample * c.y.input + row) * c.x.input + x.results.begin) * channels;
      const Index floats = x.results.size() * channels;
      for (Index in = 0; bias && in < channels; ++in) {
        for (Index at = in; at < floats; at += channels) from[at] += bias[in];
      }
      for_each_vector(floats, [=](Index at, int lanes) { store(to + at, load(from + at, lanes), lanes); });
    }
  });
}

}  // namespace fulltilt::FULLTILT_ISA
