// Depthwise convolution for the usual filter widths and strides. It reads the image where it lies, a few neighbouring
// pixels at a time, and uses each value that it loads for all the taps that need it.
#include <array>

#include "kernels/correlation.h"
#include "kernels/moments.h"
#include "runtime/scratch.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

constexpr int kPixels = 6, kMostTaps = 7, kMostColumns = 2 * (kPixels - 1) + kMostTaps;
constexpr Index kWidestBlock = 256;

// Up to kPixels targets in a row. Pixels beyond the image point to zeros, and rows beyond it are left out.
struct Strip {
  Index rows, channels, tap_stride;
  const float* sources[kMostTaps][kMostColumns];
  float* targets[kPixels];
  float* filters;  // or their gradients, from the first row that is inside
  const float* bias;
  // The first pixels of a later strip: in each source row that it is the first to read, and of its targets.
  const float *later_sources[2], *later_targets;
  Index source_step, target_step;
};

// A few lines for each vector of channels. The processor's own prefetcher does not follow a walk across the pixels, and
// it drops requests that come all at once.
template <int Stride>
FULLTILT_INLINE void fetch_later_strip(const Strip& s, Index c) {
  constexpr int kTurns = 16 / kLanes;  // vectors in a line
  const auto fetch = [=](const float* first, Index step, int pixels) FULLTILT_INLINE_LAMBDA {
    first += c / 16 * 16 + c / kLanes % kTurns * step;
    FULLTILT_UNROLL
    for (int pixel = 0; pixel < pixels; pixel += kTurns, advance(first, kTurns * step)) prefetch(first);
  };
  FULLTILT_UNROLL
  for (int row = 0; row < Stride; ++row) fetch(s.later_sources[row], s.source_step, Stride * kPixels);
  fetch(s.later_targets, s.target_step, kPixels);
}

template <int Taps, int Stride, class Use>
FULLTILT_INLINE void for_each_product(const float* const* sources, Index c, int lanes, Use use) {
  FULLTILT_UNROLL
  for (int column = 0; column < Stride * (kPixels - 1) + Taps; ++column) {
    const Vec value = load(sources[column] + c, lanes);
    FULLTILT_UNROLL
    for (int tap = 0; tap < Taps; ++tap) {
      const int start = column - tap;
      if (start >= 0 && start % Stride == 0 && start / Stride < kPixels) use(start / Stride, tap, value);
    }
  }
}

template <int Taps, int Stride>
void convolve_strip(const Strip& s) {
  const Index tap_stride = s.tap_stride, rows = s.rows;
  for_each_vector(s.channels, [&](Index c, int lanes) FULLTILT_INLINE_LAMBDA {
    fetch_later_strip<Stride>(s, c);
    Vec sums[kPixels], weights[Taps];
    FULLTILT_UNROLL
    for (Vec& sum : sums) sum = s.bias ? load(s.bias + c, lanes) : Vec{};
    const float* filter = s.filters + c;
    for (Index row = 0; row < rows; ++row) {
      FULLTILT_UNROLL
      for (Vec& weight : weights) weight = load(std::exchange(filter, filter + tap_stride));
      for_each_product<Taps, Stride>(s.sources[row], c, lanes,
                                     [&](int pixel, int tap, Vec value)
                                         FULLTILT_INLINE_LAMBDA { accumulate(sums[pixel], value, weights[tap]); });
    }
    FULLTILT_UNROLL
    for (int pixel = 0; pixel < kPixels; ++pixel) store(s.targets[pixel] + c, sums[pixel], lanes);
  });
}

template <int Taps, int Stride>
void differentiate_strip(const Strip& s) {
  const Index tap_stride = s.tap_stride, rows = s.rows;
  for_each_vector(s.channels, [&](Index c, int lanes) FULLTILT_INLINE_LAMBDA {
    fetch_later_strip<Stride>(s, c);
    Vec upstream[kPixels];
    FULLTILT_UNROLL
    for (int pixel = 0; pixel < kPixels; ++pixel) upstream[pixel] = load(s.targets[pixel] + c, lanes);
    float* filter = s.filters + c;
    for (Index row = 0; row < rows; ++row, filter += Taps * tap_stride) {
      Vec sums[Taps];
      FULLTILT_UNROLL
      for (int tap = 0; tap < Taps; ++tap) sums[tap] = load(filter + tap * tap_stride);
      for_each_product<Taps, Stride>(s.sources[row], c, lanes,
                                     [&](int pixel, int tap, Vec value)
                                         FULLTILT_INLINE_LAMBDA { accumulate(sums[tap], value, upstream[pixel]); });
      FULLTILT_UNROLL
      for (int tap = 0; tap < Taps; ++tap) store(filter + tap * tap_stride, sums[tap]);
    }
  });
}

struct StripKernels {
  Index taps, stride;
  void (*convolve)(const Strip&);
  void (*differentiate)(const Strip&);
};

template <int Taps, int Stride>
constexpr StripKernels kBoth{Taps, Stride, convolve_strip<Taps, Stride>, differentiate_strip<Taps, Stride>};
// These widths arise as the phases of a strided input gradient.
template <int Taps>
constexpr StripKernels kPhase{Taps, 1, convolve_strip<Taps, 1>, nullptr};

constexpr StripKernels kKernels[] = {kBoth<3, 1>, kBoth<3, 2>, kBoth<5, 1>, kBoth<5, 2>,
                                     kBoth<7, 1>, kPhase<1>,   kPhase<2>};

const StripKernels* kernels_for(const Phase& phase) {
  if (phase.x.dilation != 1 || phase.y.taps > kMostTaps) return nullptr;
  for (const StripKernels& kernels : kKernels) {
    if (kernels.taps == phase.x.taps && kernels.stride == phase.x.stride) return &kernels;
  }
  return nullptr;
}

// Tasks are blocks of channels by ranges of rows. A long row is cut up, as a signal has only one.
struct Split {
  Index block, blocks, width, across, lines, parts;

  explicit Split(const Correlation& c)
      : block(even_block(c.source.channels, kWidestBlock, 16)),
        blocks(ceil_div(c.source.channels, block)),
        width(even_block(c.phases[0].x.count, 40 * kPixels, kPixels)),
        across(ceil_div(c.phases[0].x.count, width)),
        lines(c.batch * c.phases[0].y.count * across) {
    const Index tasks = tasks_for_pass(c.pixels(c.phases[0]) * c.source.channels * c.filters.taps);
    parts = std::min(lines, blocks % tasks == 0 ? 1 : tasks);
  }

  Range channels(const Correlation& c, Index task) const {
    return Range{0, c.source.channels}.block(task % blocks * block, block);
  }
  Range share(Index task) const { return Range{0, lines}.part(task / blocks, parts); }
};

// Runs `member` of each phase's kernels along some lines. `spare` stands for the targets beyond the image.
void slide(const Correlation& c, const Split& split, Range lines, Range channels, float* filters, const float* zeros,
           float* spare, void (*StripKernels::*member)(const Strip&)) {
  Strip s;
  s.channels = channels.size(), s.tap_stride = split.block, s.bias = c.bias ? c.bias + channels.begin : nullptr;
  const Index step = s.source_step = c.source.channels, ahead = std::max<Index>(kPixels, 512 / step);
  Position at(lines.begin, c.phases[0].y.count, split.across);
  for (Index left = lines.size(); left > 0; --left, at.advance()) {
    for (const Phase& phase : c.phases) {
      const Sweep &y = phase.y, &x = phase.x;
      if (at.y >= y.count) continue;
      const auto kernel = kernels_for(phase)->*member;
      const Range rows = steps_inside(y.source(at.y), y.dilation, y.taps, c.source.height);
      const Range xs = Range{0, x.count}.block(at.x * split.width, split.width);
      const Index columns = x.stride * (kPixels - 1) + x.taps;
      s.target_step = x.step * step;
      s.rows = rows.size(), s.filters = filters + (phase.first_slot + rows.begin * x.taps) * split.block;
      for (Index first = xs.begin; first < xs.end; first += kPixels) {
        const Index count = std::min<Index>(kPixels, xs.end - first);
        const Index start = x.source(first), end = std::min(c.source.width, start + x.stride * (count - 1) + x.taps);
        for (Index row = 0; row < s.rows; ++row) {
          const float* line =
              c.source.pixel(at.sample, y.source(at.y) + (rows.begin + row) * y.dilation, 0) + channels.begin;
          for (Index i = start; i < start + columns; ++i)
            s.sources[row][i - start] = i >= 0 && i < end ? line + i * step : zeros;
        }
        for (Index i = 0; i < kPixels; ++i) {
          s.targets[i] =
              i < count ? c.target.pixel(at.sample, y.target(at.y), x.target(first + i)) + channels.begin : spare;
        }
        for (Index row = 0; row < x.stride; ++row) {
          const float* line = c.source.pixel(at.sample, y.source(at.y) + (y.taps - 1 - row) * y.dilation, 0);
          s.later_sources[row] = line + (start + x.taps - 1 + x.stride * ahead) * step + channels.begin;
        }
        s.later_targets = s.targets[0] + ahead * s.target_step;
        kernel(s);
      }
    }
  }
}

}  // namespace

bool can_slide(const Correlation& c, bool for_filters) {
  return c.source_channels() == 1 && std::ranges::all_of(c.phases, [=](const Phase& phase) {
           const StripKernels* kernels = kernels_for(phase);
           return kernels && (kernels->differentiate || !for_filters);
         });
}

void sliding_target(const Correlation& c) {
  const Split split(c);
  const Moments moments(c.moments, split.parts, c.target.channels);
  const Index lines_at_once = c.moments ? ceil_div(kRun, std::min(split.width, c.target.width)) : split.lines;
  const auto first_pixel = [&](Index line) {
    return line / split.across * c.target.width + line % split.across * split.width;
  };
  run_tasks(split.blocks * split.parts, [&](Index task) {
    const Range channels = split.channels(c, task);
    const auto [filters, zeros, ignored] = scratch(c.filters.taps * split.block, split.block, split.block);
    zero_padded(zeros, split.block);
    pack_filters(c.filters.by_channel(), {0, 1}, channels, c.slots, filters, split.block, 0);
    const Range share = split.share(task);
    moments.start(task / split.blocks, channels);
    for (Index first = share.begin; first < share.end; first += lines_at_once) {
      const Range lines = share.block(first, lines_at_once);
      slide(c, split, lines, channels, filters, zeros, ignored, &StripKernels::convolve);
      moments.add(task / split.blocks, channels, c.target.data, {first_pixel(lines.begin), first_pixel(lines.end)});
    }
  });
  moments.add_up();
}

void sliding_filters(const Correlation& c) {
  const Split split(c);
  const Index size = c.filters.taps * split.block, lines_per_sum = ceil_div(2048, split.width);
  const auto compute = [&](Index task, std::span<const Filters> parts) {
    const Range channels = split.channels(c, task), share = split.share(task);
    const auto [totals, sums, zeros] = scratch(size, size, split.block);
    zero_padded(zeros, split.block);
    zero_padded(totals, size);
    // Summing in two levels keeps the rounding error small.
    for (Index first = share.begin; first < share.end; first += lines_per_sum) {
      zero_padded(sums, size);
      slide(c, split, share.block(first, lines_per_sum), channels, sums, zeros, zeros, &StripKernels::differentiate);
      for (Index at = 0; at < size; at += kLanes) store(totals + at, load(totals + at) + load(sums + at));
    }
    unpack_filter(parts[task / split.blocks].by_channel(), channels, 0, totals, split.block, false);
  };
  sum_filter_parts(c.filters, c.weights(), split.parts, split.blocks * split.parts, compute);
}

}  // namespace fulltilt::FULLTILT_ISA
