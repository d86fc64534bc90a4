// Convolution as a matrix product. The windows of a few dozen pixels at a time are copied into rows ("patches") that
// stay in cache; a 1x1 convolution or a linear layer is multiplied where it lies.
#include "kernels/activation.h"
#include "kernels/correlation.h"
#include "kernels/moments.h"
#include "kernels/multipliers.h"
#include "kernels/packing.h"
#include "runtime/grid.h"
#include "runtime/scratch.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

constexpr Index kPatchFloats = 36'000;  // of the patches in flight
constexpr Index kLongestPatch = 1024;
constexpr Index kStripChannels = 48;  // of the upstream gradient, packed together
// The block of the source that a large gradient passes by. It is well within the cache.
constexpr Index kStreamedDepth = 256, kStreamedWidth = 384;
// A narrow panel can stay in the first-level cache, so its layout matters there. A wide one only passes through.
constexpr bool kPanelStaysNear = kPanel < 64;
constexpr Index kCollidingStride = kPanelStaysNear ? 128 : 512;
// PyTorch's product packs both operands anew in each call, so it gets this many times the pixels.
constexpr Index kLongerInPytorch = 4;

// One pixel's window, which may overhang the image. Each write may spill zeros into what is written next.
void gather_clipped(const Images& source, const Phase& phase, const Position& at, Range channels, float* patch) {
  const Sweep &y = phase.y, &x = phase.x;
  const Index width = channels.size(), line = x.taps * width;
  const Range rows = steps_inside(y.source(at.y), y.dilation, y.taps, source.height);
  const Range taps = steps_inside(x.source(at.x), x.dilation, x.taps, source.width);
  if (taps.size() == 0) return zero_padded(patch, y.taps * line);
  const Index taps_per_run = width == source.channels && x.dilation == 1 ? taps.size() : 1;
  zero_padded(patch, rows.begin * line);
  for (Index i = rows.begin; i < rows.end; ++i) {
    float* to = patch + i * line;
    zero_padded(to, taps.begin * width);
    for (Index j = taps.begin; j < taps.end; j += taps_per_run) {
      const float* from = source.pixel(at.sample, y.source(at.y) + i * y.dilation, x.source(at.x) + j * x.dilation);
      copy_padded(from + channels.begin, to + j * width, taps_per_run * width);
    }
    zero_padded(to + taps.end * width, line - taps.end * width);
  }
  zero_padded(patch + rows.end * line, (y.taps - rows.end) * line);
}

// The windows of `count` neighbouring pixels, each made of `lines` runs of `line` floats.
void gather_lines(const float* from, Index pixel_step, Index line_step, Index lines, Index line, Index count, float* to,
                  Index stride) {
  for (; count > 0; --count, from += pixel_step, to += stride) {
    for (Index i = 0; i < lines; ++i) copy_padded(from + i * line_step, to + i * line, line);
  }
}

// For a first layer, whose windows are so narrow that copying them the general way takes longer than the product.
// The source rows are laid out with their padding, after which each line of a window is one vector.
bool gather_short_lines(const Images& source, const Phase& phase, Range pixels, float* patches, Index stride) {
  constexpr Index kRoom = 4096;
  const Sweep y = phase.y, x = phase.x;
  const Index channels = source.channels, line = x.taps * channels, step = x.stride * channels;
  const Index row_floats = round_up((x.count - 1) * step, kLanes) + 2 * kLanes;
  if (line > kLanes || x.dilation > 1 || y.taps * row_floats > kRoom) return false;
  float rows[kRoom];
  const Range inside = steps_inside(x.origin, 1, (x.count - 1) * x.stride + x.taps, source.width);
  zero_padded(rows, y.taps * row_floats);
  Position at(pixels.begin, y.count, x.count);
  for (Index left = pixels.size(), count; left > 0; left -= count, at.x += count - 1, at.advance()) {
    for (Index i = 0; i < y.taps && inside.size() > 0; ++i) {
      const Index row = y.source(at.y) + i * y.dilation;
      float* to = rows + i * row_floats + inside.begin * channels;
      row < 0 || row >= source.height
          ? zero_padded(to, inside.size() * channels)
          : copy_padded(source.pixel(at.sample, row, x.origin + inside.begin), to, inside.size() * channels);
    }
    count = std::min(left, x.count - at.x);
    for (const float *from = rows + at.x * step, *end = from + count * step; from < end; from += step) {
      for (Index i = 0; i < y.taps; ++i) store(patches + i * line, load(from + i * row_floats));
      patches += stride;
    }
  }
  return true;
}

// Writes a row of (tap, channel) for each of `pixels`.
void gather_patches(const Images& source, const Phase& phase, Range pixels, Range channels, float* patches,
                    Index stride) {
  if (channels.size() == source.channels && gather_short_lines(source, phase, pixels, patches, stride)) return;
  const Sweep &y = phase.y, &x = phase.x;
  const auto within = [](const Sweep& sweep, Index size) {
    const Index room = size - (sweep.taps - 1) * sweep.dilation;
    return sweep.taps && room > 0 ? steps_inside(sweep.origin, sweep.stride, sweep.count, room) : Range{0, 0};
  };
  const bool taps_adjoin = x.taps == 1 || (channels.size() == source.channels && x.dilation == 1);
  const Range ys = within(y, source.height), xs = taps_adjoin ? within(x, source.width) : Range{0, 0};
  Position at(pixels.begin, y.count, x.count);
  for (Index left = pixels.size(), count; left > 0; left -= count, patches += count * stride, at.advance()) {
    count = 1;
    if (at.y < ys.begin || at.y >= ys.end || at.x < xs.begin || at.x >= xs.end) {
      gather_clipped(source, phase, at, channels, patches);
      continue;
    }
    count = std::min(left, xs.end - at.x);
    gather_lines(source.pixel(at.sample, y.source(at.y), x.source(at.x)) + channels.begin, x.stride * source.channels,
                 y.dilation * source.width * source.channels, y.taps, x.taps * channels.size(), count, patches, stride);
    at.x += count - 1;
  }
}

bool is_pointwise(const Correlation& c) {
  const auto one_to_one = [](const Sweep& sweep, Index size) {
    return sweep.origin == 0 && sweep.stride == 1 && sweep.count == size;
  };
  return c.filters.taps == 1 && c.phases.size() == 1 && one_to_one(c.phases[0].y, c.source.height) &&
         one_to_one(c.phases[0].x, c.source.width);
}

void fetch_pixels(const Images& images, Range pixels, Range channels, Lookahead& lookahead) {
  const float* first = images.data + pixels.begin * images.channels + channels.begin;
  lookahead.add(first, pixels.size(), images.channels, channels.size());
}

// Fetches the source pixels that the windows of `pixels` reach and earlier ones did not, near enough.
void fetch_windows(const Correlation& c, const Phase& phase, Range pixels, Range channels, Lookahead& lookahead) {
  if (pixels.size() == 0) return;
  const auto window_end = [&](Index pixel) {
    const Position at(pixel, phase.y.count, phase.x.count);
    const auto last = [](const Sweep& sweep, Index t, Index size) {
      return std::clamp<Index>(sweep.source(t) + (sweep.taps - 1) * sweep.dilation, 0, size - 1);
    };
    return (at.sample * c.source.height + last(phase.y, at.y, c.source.height)) * c.source.width +
           last(phase.x, at.x, c.source.width);
  };
  const Index begin = window_end(pixels.begin);
  fetch_pixels(c.source, {begin, std::max(begin, window_end(pixels.end - 1) + 1)}, channels, lookahead);
}

// Stores or adds the rows of `results` at the target pixels of a phase, which lie apart.
void scatter(const Images& target, const Phase& phase, Range pixels, Range channels, const float* results, Index stride,
             bool accumulate) {
  Position at(pixels.begin, phase.y.count, phase.x.count);
  for (Index left = pixels.size(); left > 0; --left, at.advance(), results += stride) {
    float* to = target.pixel(at.sample, phase.y.target(at.y), phase.x.target(at.x)) + channels.begin;
    for_each_vector(channels.size(), [&](Index c, int lanes) {
      store(to + c, accumulate ? load(to + c, lanes) + load(results + c, lanes) : load(results + c, lanes), lanes);
    });
  }
}

Index source_block(const Correlation& c, Index longest_patch) {
  constexpr Index kColours = 4;  // taken together however large the window, or they would be copied float by float
  const Index limit = c.source_channels() <= kColours ? kColours : longest_patch / c.filters.taps;
  return std::min(c.source_channels(), even_block(c.source_channels(), limit, limit >= 16 ? 16 : 1));
}

}  // namespace

void direct_target(const Correlation& c) {
  if (c.in_pytorch() && is_pointwise(c)) return plain_target(c);
  // With few pixels the time goes into reading filters. Small blocks of them, long where they run through memory, can
  // be fetched ahead.
  const Index all_pixels = c.pixels(c.phases[0]);
  const bool few_pixels = all_pixels <= (c.filters.source_stride == 1 ? 256 : 1024) && c.filters.taps == 1;
  // With fewer still, a copy of filters that already lie the right way round is not read often enough to pay.
  const bool rows_collide = c.filters.source_stride % kCollidingStride == 0;
  const bool packs = !few_pixels || all_pixels > (rows_collide ? 12 : 128) || c.filters.target_stride != 1 ||
                     c.target_channels() % kLanes != 0 || c.in_integers();
  const Index block = source_block(c, !few_pixels ? kLongestPatch : c.filters.source_stride == 1 ? 576 : 256);
  const Index depth = block * c.filters.taps;
  const Index cached =
      (few_pixels ? c.cached_floats / 3 : c.cached_floats) * (c.in_integers() ? 2 : 1);  // half the bytes
  const Index widest = std::min<Index>(1024, cached / depth / kPanel * kPanel);
  const double whole_depth = c.source_channels() * c.filters.taps;
  const Grid grid = plan_grid(c.groups, all_pixels, c.target_channels(), widest, kLanes,
                              {whole_depth * kCopyCost, whole_depth * kPackCost, whole_depth * kMultiplyCost});
  const bool in_place = is_pointwise(c), scattered = c.phases.size() > 1;
  const Index filter_stride = padded_stride(grid.channel_block), patch_stride = padded_stride(depth);
  const Index chunk = std::clamp<Index>(kPatchFloats / std::max(depth, grid.channel_block) / 24, 1, 8) * 24 *
                      (c.in_pytorch() ? kLongerInPytorch : 1);
  const Phase& longest = *std::ranges::max_element(c.phases, {}, &Phase::taps);
  const Moments moments(c.moments, grid.parts, c.target.channels);

  run_tasks(grid.tasks(), [&](Index index) {
    const Grid::Task task = grid.task(index);
    const Filters own = c.filters.of_group(task.layer);
    const Range targets = task.channels.shifted(task.layer * c.target_channels());
    const auto buffers =
        scratch(depth * filter_stride, chunk * patch_stride + kLanes, scattered ? chunk * filter_stride : 0,
                PreparedRight::room(c.multiplier, depth, targets.size()));
    float *const filters = buffers[0], *const patches = buffers[1], *const results = buffers[2],
                 *const integers = buffers[3];
    // Calls visit(columns, their row stride) for each piece of the filters. A panel in one piece is read much faster
    // than one whose rows lie apart. The other multipliers make panels of their own.
    const auto for_each_piece = [&](auto visit) {
      if (!packs || c.multiplier != Multiplier::floats)
        return visit(Range{0, targets.size()}, packs ? filter_stride : own.source_stride);
      for_each_panel(targets.size(), [&](Range panel) { visit(panel, round_up(panel.size(), kLanes)); });
    };
    moments.start(task.part, targets);
    Lookahead lookahead;
    for (Index first = 0; first < c.source_channels(); first += block) {
      const Range in_group = Range{0, c.source_channels()}.block(first, block);
      const Range sources = in_group.shifted(task.layer * c.source_channels());
      const bool is_last = in_group.end == c.source_channels(), activates = c.activated && is_last;
      const float* const right = packs ? filters : own.data + first * own.source_stride + task.channels.begin;
      if (packs) {
        for_each_piece([&](Range columns, Index stride) {
          pack_filters(own, in_group, columns.shifted(task.channels.begin), c.slots, filters + columns.begin * depth,
                       sources.size() * stride, stride);
        });
      }
      for (const Phase& phase : c.phases) {
        if (phase.taps() == 0 && first > 0) continue;
        const Range share = Range{0, c.pixels(phase)}.part(task.part, grid.parts);
        const Index first_row = phase.first_slot * sources.size(), rows = phase.taps() * sources.size();
        const PreparedRight prepared =
            prepare(c.multiplier, filters + first_row * filter_stride, filter_stride, rows, targets.size(), integers);
        for (Index start = share.begin; start < share.end; start += chunk) {
          const Range pixels = share.block(start, chunk), next = share.block(start + chunk, chunk);
          const Index corner = start * c.target.channels + targets.begin;
          if (!in_place) gather_patches(c.source, phase, pixels, sources, patches, patch_stride);
          lookahead.clear();
          fetch_windows(c, phase, next, sources, lookahead);
          if (!scattered) fetch_pixels(c.target, next, targets, lookahead);
          if (activates && c.activated != c.target.data) {
            lookahead.add(c.activated + corner, pixels.size(), c.target.channels, targets.size());
          }
          if (next.size() == 0 && &phase == &longest) {
            fetch_filters(own, Range{0, c.source_channels()}.block(in_group.end, block), task.channels, lookahead);
          }
          lookahead.spread_over(pixels.size() * targets.size() * rows);
          for_each_piece([&](Range columns, Index stride) {
            multiply({.rows = pixels.size(),
                      .columns = columns.size(),
                      .depth = rows,
                      .left = in_place ? c.source.data + start * c.source.channels + sources.begin : patches,
                      .left_row_stride = in_place ? c.source.channels : patch_stride,
                      .left_depth_stride = 1,
                      .right = right + columns.begin * depth + first_row * stride,
                      .right_stride = stride,
                      .out = (scattered ? results : c.target.data + corner) + columns.begin,
                      .out_stride = scattered ? filter_stride : c.target.channels,
                      .accumulate = first > 0 && !scattered,
                      .bias = first == 0 && c.bias ? c.bias + targets.begin + columns.begin : nullptr,
                      .out_is_cached = scattered || start > share.begin},
                     prepared, lookahead);
          });
          if (scattered) scatter(c.target, phase, pixels, targets, results, filter_stride, first > 0);
          if (is_last) moments.add(task.part, targets, c.target.data, pixels);
          for (Index row = 0, at = corner; activates && row < pixels.size(); ++row, at += c.target.channels) {
            activate(c.activation, c.target.data + at, c.activated + at, targets.size());
          }
        }
      }
    }
  });
  moments.add_up();
}

// gradient[target channel][tap, source channel] = the sum over pixels of upstream * patch.
void direct_filters(const Correlation& c) {
  if (c.in_pytorch() && is_pointwise(c)) return plain_filters(c);
  const Phase& phase = c.phases[0];
  const bool in_place = c.filters.taps == 1;
  // Short sums into a gradient that fits the cache only in pieces would copy each operand many times over. A matrix
  // instead passes through the cache a strip at a time, against a deep block of the source.
  const bool in_floats = c.multiplier == Multiplier::floats;
  const bool may_stream = in_place && in_floats && c.source_channels() * c.target_channels() > c.cached_floats;
  const Index block = source_block(c, may_stream ? kStreamedWidth : kLongestPatch);
  const Index blocks = ceil_div(c.source_channels(), block);
  const Index width = block * c.filters.taps, stride = padded_stride(width);
  const Grid grid = plan_grid(
      c.groups * blocks, c.pixels(phase), c.target_channels(),
      may_stream ? c.target_channels() : c.cached_floats / stride, 8,
      {width * kCopyCost, width * 2 * kPackCost, round_up(width, kLanes) * kMultiplyCost, c.weights() * kAddCost});
  const bool streams = may_stream && grid.channel_block * width > c.cached_floats / 2;
  const Index deepest = streams
                            ? kStreamedDepth
                            : std::clamp<Index>(2 * kPatchFloats / stride, 16, 128) * (c.in_pytorch() ? kLongerInPytorch
                                                                                       : c.in_integers() ? 2
                                                                                                         : 1);
  const Index chunk = even_block(ceil_div(grid.pixels, grid.parts), deepest);
  // Both operands are read down their columns. Each is first copied together if it is used often enough to pay, or if
  // its rows collide in a few of the cache's sets. Rounding is such a copy.
  const auto rows_collide = [](const Images& images) { return images.channels % kCollidingStride == 0; };
  const bool packs_upstream =
      in_floats && c.target.channels > kStripChannels &&
      (streams || width > 4 * kPanel || (width >= kStripChannels && (kPanelStaysNear || rows_collide(c.target))));
  const bool packs_source = streams || (kPanelStaysNear && in_floats && c.target_channels() > kStripChannels);
  const bool gathers = !is_pointwise(c) || packs_source || c.source_channels() % kLanes != 0 || rows_collide(c.source);
  const Index strip_stride = padded_stride(chunk);

  sum_filter_parts(c.filters, c.weights(), grid.parts, grid.tasks(), [&](Index index, std::span<const Filters> parts) {
    const Grid::Task task = grid.task(index);
    const Index group = task.layer / blocks;
    const Filters result = parts[task.part].of_group(group);
    const Range in_group = Range{0, c.source_channels()}.block(task.layer % blocks * block, block);
    const Range sources = in_group.shifted(group * c.source_channels());
    const Range targets = task.channels.shifted(group * c.target_channels());
    const Range share = Range{0, grid.pixels}.part(task.part, grid.parts);
    const auto [patches, strip, sums, integers] =
        scratch(chunk * stride + kLanes, kStripChannels * strip_stride, in_place ? 0 : targets.size() * stride,
                PreparedRight::room(c.multiplier, chunk, width));
    float* const out = in_place ? result.data + task.channels.begin * result.target_stride + in_group.begin : sums;
    const Index out_stride = in_place ? result.target_stride : stride, columns = sources.size() * c.filters.taps;
    const Index height = packs_upstream ? kStripChannels : targets.size();
    Lookahead lookahead;
    for (Index start = share.begin; start < share.end; start += chunk) {
      const Range pixels = share.block(start, chunk), next = share.block(start + chunk, chunk);
      if (gathers) gather_patches(c.source, phase, pixels, sources, patches, stride);
      if (!streams) {
        lookahead.clear();
        fetch_windows(c, phase, next, sources, lookahead);
        fetch_pixels(c.target, next, targets, lookahead);
        lookahead.spread_over(pixels.size() * targets.size() * columns);
      }
      const float* const right = gathers ? patches : c.source.data + start * c.source.channels + sources.begin;
      const Index right_stride = gathers ? stride : c.source.channels;
      const PreparedRight prepared = prepare(c.multiplier, right, right_stride, pixels.size(), columns, integers);
      for (Index first = targets.begin; first < targets.end; first += height) {
        const Range rows = targets.block(first, height);
        const float* upstream = c.target.data + start * c.target.channels + rows.begin;
        float* const rows_out = out + (rows.begin - targets.begin) * out_stride;
        if (packs_upstream) pack_columns(upstream, c.target.channels, pixels.size(), rows.size(), strip, strip_stride);
        if (streams) {
          const Range following = targets.block(rows.end, height);
          lookahead.clear();
          fetch_pixels(c.target, pixels, following, lookahead);
          lookahead.add(rows_out + rows.size() * out_stride, following.size(), out_stride, columns);
          if (following.size() == 0) fetch_windows(c, phase, next, sources, lookahead);
          lookahead.spread_over(pixels.size() * rows.size() * columns);
        }
        multiply({.rows = rows.size(),
                  .columns = columns,
                  .depth = pixels.size(),
                  .left = packs_upstream ? strip : upstream,
                  .left_row_stride = packs_upstream ? strip_stride : 1,
                  .left_depth_stride = packs_upstream ? 1 : c.target.channels,
                  .right = right,
                  .right_stride = right_stride,
                  .out = rows_out,
                  .out_stride = out_stride,
                  .accumulate = start > share.begin,
                  .out_is_cached = streams ? rows.begin > targets.begin : start > share.begin},
                 prepared, lookahead);
      }
    }
    if (in_place) return;
    for (Index row = 0; row < targets.size(); ++row) {
      unpack_filter(result, in_group, task.channels.begin + row, sums + row * stride, sources.size(), false);
    }
  });
}

}  // namespace fulltilt::FULLTILT_ISA
