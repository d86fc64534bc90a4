// Winograd convolution, for a stride of 1. A task transforms one block of filters, then takes a few tiles at a time
// through transform, product and inverse transform, so that nothing in between leaves its core's cache.
//
// A filter longer than the transform's is cut into segments, which are summed like further input channels. Under
// dilation, a tile's pixels lie that far apart.
#include "kernels/correlation.h"
#include "kernels/multipliers.h"
#include "kernels/winograd_tiles.h"
#include "runtime/grid.h"
#include "runtime/scratch.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

constexpr Index kTileFloats = 90'000;  // of the transformed tiles in flight
// Tiles summed before the inverse transform, which magnifies the rounding error of a long sum.
constexpr Index kLongestSum = 2048;
// Tiles that a product in integers takes at once: as the depth of a weight's gradient, and otherwise at least.
constexpr Index kRoundedDepth = 64, kFewestRoundedRows = 24;
constexpr Index kTilesInPytorch = 96;  // fewer would not pay for its calls
// In cycles per transformed float.
constexpr double kTransformCost = 5.0 / kLanes;

struct TiledAxis {
  Sweep sweep;
  Index points, taps, outputs, segments, tiles;

  TiledAxis(const Sweep& sweep, Tile tile)
      : sweep(sweep),
        points(tile.points),
        taps(tile.taps),
        outputs(points - taps + 1),
        segments(ceil_div(sweep.taps, taps)),
        tiles(sweep.count / span() * sweep.dilation + std::min(sweep.count % span(), sweep.dilation)) {}

  Index span() const { return outputs * sweep.dilation; }
  Index target(Index tile) const {
    return sweep.dilation == 1 ? tile * outputs : tile / sweep.dilation * span() + tile % sweep.dilation;
  }
  Index source(Index tile, Index segment) const { return sweep.source(target(tile)) + segment * taps * sweep.dilation; }
};

struct Tiling {
  const Correlation& c;
  const TileTransforms& transform;
  TiledAxis y, x;
  Index points, segments, tiles;

  Tiling(const Correlation& c, Tile tile_y, Tile tile_x)
      : c(c),
        transform(tile_transforms(tile_y, tile_x)),
        y(c.phases[0].y, tile_y),
        x(c.phases[0].x, tile_x),
        points(y.points * x.points),
        segments(y.segments * x.segments),
        tiles(c.batch * y.tiles * x.tiles) {}

  // Points at `channel` of each pixel in a window, and at `outside` for those beyond the image.
  void locate(const Images& images, Index sample, Index top, Index left, Index height, Index width, Index channel,
              float* outside, float** pixels) const {
    const Range rows = steps_inside(top, y.sweep.dilation, height, images.height);
    const Range columns = steps_inside(left, x.sweep.dilation, width, images.width);
    if (rows.size() < height || columns.size() < width) std::fill_n(pixels, height * width, outside);
    const Index step = x.sweep.dilation * images.channels;
    for (Index i = rows.begin; i < rows.end && columns.size() > 0; ++i) {
      float* pixel =
          images.pixel(sample, top + i * y.sweep.dilation, left + columns.begin * x.sweep.dilation) + channel;
      for (Index j = columns.begin; j < columns.end; ++j, pixel += step) pixels[i * width + j] = pixel;
    }
  }

  // Calls visit(index within `range`, its target pixels) for each tile.
  template <class Visit>
  void for_each_target(Range range, Index channel, float* outside, Visit visit) const {
    float* pixels[kMostPoints];
    Position at(range.begin, y.tiles, x.tiles);
    for (Index tile = 0; tile < range.size(); ++tile, at.advance()) {
      locate(c.target, at.sample, y.target(at.y), x.target(at.x), y.outputs, x.outputs, channel, outside, pixels);
      visit(tile, pixels);
    }
  }

  // Writes out[point * point_stride + tile * tile_stride + segment * channels + channel].
  void transform_sources(Range range, Range channels, float* zeros, float* out, Index point_stride,
                         Index tile_stride) const {
    float* pixels[kMostPoints];
    Position at(range.begin, y.tiles, x.tiles);
    for (Index tile = 0; tile < range.size(); ++tile, at.advance()) {
      float* to = out + tile * tile_stride;
      for (Index i = 0; i < y.segments; ++i) {
        for (Index j = 0; j < x.segments; ++j, to += channels.size()) {
          locate(c.source, at.sample, y.source(at.y, i), x.source(at.x, j), y.points, x.points, channels.begin, zeros,
                 pixels);
          transform.input(pixels, channels.size(), to, point_stride);
        }
      }
    }
  }

  // Fetches the target pixels of some tiles or, near enough, their source pixels.
  void fetch(const Images& images, Range range, Range channels, Lookahead& lookahead) const {
    Position at(range.begin, y.tiles, x.tiles);
    for (Index left = range.size(); left > 0; --left, at.advance()) {
      const Index top = y.target(at.y), first = x.target(at.x);
      const Index rows = steps_inside(top, y.sweep.dilation, y.outputs, images.height).size();
      const Index columns = steps_inside(first, x.sweep.dilation, x.outputs, images.width).size();
      for (Index i = 0; i < rows && columns > 0; ++i) {
        lookahead.add(images.pixel(at.sample, top + i * y.sweep.dilation, first) + channels.begin, columns,
                      x.sweep.dilation * images.channels, channels.size());
      }
    }
  }

  // Points at the taps of a segment, given filter[slot * slot_stride]; at `outside` for those past the filter's end.
  void locate_taps(Index segment, float* filter, Index slot_stride, float* outside, float** taps) const {
    const Index top = segment / x.segments * y.taps, left = segment % x.segments * x.taps;
    for (Index i = top; i < top + y.taps; ++i) {
      for (Index j = left; j < left + x.taps; ++j) {
        *taps++ = i < y.sweep.taps && j < x.sweep.taps ? filter + (i * x.sweep.taps + j) * slot_stride : outside;
      }
    }
  }

  // The other multipliers are chosen where they shorten the products but not the transforms, so they take twice the
  // channels of each kind and transform them half as often. A longer sum rounds worse, which the largest tiles cannot
  // afford.
  Index growth() const { return c.multiplier != Multiplier::floats && points < kMostPoints ? 2 : 1; }

  // The most channels of each kind whose transformed filters stay in cache.
  Index widest_target_block() const { return growth() * (points <= 8 ? 128 : 64); }
  Index source_block() const {
    const Index targets = std::min(round_up(c.target_channels(), kLanes), widest_target_block());
    const Index limit = std::min<Index>(256, growth() * growth() * c.cached_floats / (points * targets)) / segments;
    return std::min(c.source_channels(), even_block(c.source_channels(), limit, 16));
  }
};

// A matrix for each point, set apart so that one tile's points fall into different cache sets.
struct Stack {
  Index row_stride, point_stride;

  Stack(Index rows, Index columns)
      : row_stride(padded_stride(columns)), point_stride((ceil_div(rows * row_stride + kLanes, 16) | 1) * 16) {}
};

}  // namespace

void winograd_target(const Correlation& c, Tile tile_y, Tile tile_x) {
  const Tiling t(c, tile_y, tile_x);
  const Index block = t.source_block(), depth = block * t.segments;
  const double work = t.points * t.segments * c.source_channels();
  const Grid grid = plan_grid(c.groups, t.tiles, c.target_channels(), t.widest_target_block(), kLanes,
                              {work * kTransformCost, work * 2 * kTransformCost, work * kMultiplyCost});
  const Index width = grid.channel_block;
  const Index most = c.in_pytorch() ? kTilesInPytorch
                                    : std::clamp<Index>(kTileFloats / (t.points * (depth + width)) / 6 * 6,
                                                        c.in_integers() ? kFewestRoundedRows : 12, 48);
  const Index share_size = ceil_div(t.tiles, grid.parts), chunk = share_size < 2 * most ? share_size : most;
  const Stack filter_stack(depth, width), source_stack(chunk, depth), target_stack(chunk, width);
  const Index slot_stride = 16 * width + 16;  // filters are transformed 16 source channels at a time
  const Index point_room = PreparedRight::room(c.multiplier, depth, width);

  run_tasks(grid.tasks(), [&](Index index) {
    const Grid::Task task = grid.task(index);
    const Range targets = task.channels.shifted(task.layer * c.target_channels());
    const Range share = Range{0, t.tiles}.part(task.part, grid.parts);
    const auto [filters, inputs, outputs, packed, zeros, ignored, integers] =
        scratch(t.points * filter_stack.point_stride, t.points * source_stack.point_stride,
                t.points * target_stack.point_stride, c.filters.taps * slot_stride, std::max(block, 16 * width), width,
                t.points * point_room);
    std::fill_n(zeros, std::max(block, 16 * width), 0.f);
    std::fill_n(ignored, width, 0.f);
    Lookahead lookahead;
    for (Index first = 0; first < c.source_channels(); first += block) {
      const Range in_group = Range{0, c.source_channels()}.block(first, block);
      const Range sources = in_group.shifted(task.layer * c.source_channels());
      for (Index start = 0; start < sources.size(); start += 16) {
        const Range rows = in_group.block(first + start, 16);
        pack_filters(c.filters.of_group(task.layer), rows, task.channels, c.slots, packed, slot_stride, width);
        for (Index segment = 0; segment < t.segments; ++segment) {
          float* taps[kMostPoints];
          t.locate_taps(segment, packed, slot_stride, zeros, taps);
          float* to = filters + (segment * sources.size() + start) * filter_stack.row_stride;
          for (Index row = 0; row < rows.size(); ++row, to += filter_stack.row_stride) {
            t.transform.filter(taps, targets.size(), to, filter_stack.point_stride);
            for (Index tap = 0; tap < t.y.taps * t.x.taps; ++tap) taps[tap] += width;
          }
        }
      }
      PreparedRight prepared[kMostPoints];
      for (Index point = 0; point < t.points; ++point) {
        prepared[point] =
            prepare(c.multiplier, filters + point * filter_stack.point_stride, filter_stack.row_stride,
                    t.segments * sources.size(), round_up(targets.size(), kLanes), integers + point * point_room);
      }
      for (Index start = share.begin; start < share.end; start += chunk) {
        const Range tiles = share.block(start, chunk);
        t.transform_sources(tiles, sources, zeros, inputs, source_stack.point_stride, source_stack.row_stride);
        lookahead.clear();
        t.fetch(c.target, tiles, targets, lookahead);
        t.fetch(c.source, share.block(tiles.end, chunk), sources, lookahead);
        if (tiles.end == share.end) {
          fetch_filters(c.filters.of_group(task.layer), Range{0, c.source_channels()}.block(in_group.end, block),
                        task.channels, lookahead);
        }
        lookahead.spread_over(t.points * tiles.size() * targets.size() * t.segments * sources.size());
        for (Index point = 0; point < t.points; ++point) {
          multiply({.rows = tiles.size(),
                    .columns = round_up(targets.size(), kLanes),
                    .depth = t.segments * sources.size(),
                    .left = inputs + point * source_stack.point_stride,
                    .left_row_stride = source_stack.row_stride,
                    .left_depth_stride = 1,
                    .right = filters + point * filter_stack.point_stride,
                    .right_stride = filter_stack.row_stride,
                    .out = outputs + point * target_stack.point_stride,
                    .out_stride = target_stack.row_stride,
                    .out_is_cached = true},
                   prepared[point], lookahead);
        }
        const float *results = outputs, *bias = c.bias ? c.bias + targets.begin : nullptr;
        t.for_each_target(tiles, targets.begin, ignored, [&](Index tile, float* const* pixels) {
          t.transform.output(results + tile * target_stack.row_stride, target_stack.point_stride, targets.size(),
                             pixels, bias, first > 0);
        });
      }
    }
  });
}

// The transpose of the above: transformed upstream gradients times transformed sources, summed over the tiles.
void winograd_filters(const Correlation& c, Tile tile_y, Tile tile_x) {
  const Tiling t(c, tile_y, tile_x);
  const Index block = t.source_block(), blocks = ceil_div(c.source_channels(), block), columns = block * t.segments;
  const double work = t.points * columns;
  const Grid grid =
      plan_grid(c.groups * blocks, t.tiles, c.target_channels(), t.widest_target_block(), kLanes,
                {work * kTransformCost, work * 2 * kTransformCost, work * kMultiplyCost, c.weights() * kAddCost});
  const Index height = grid.channel_block;
  const Index chunk = c.in_pytorch()    ? kTilesInPytorch
                      : c.in_integers() ? kRoundedDepth
                                        : std::clamp<Index>(kTileFloats / (t.points * (columns + height)), 16, 64);
  const Stack sum_stack(height, columns), source_stack(chunk, columns), target_stack(chunk, height);
  const Index padded_block = round_up(block, kLanes);

  sum_filter_parts(c.filters, c.weights(), grid.parts, grid.tasks(), [&](Index index, std::span<const Filters> parts) {
    const Grid::Task task = grid.task(index);
    const Index group = task.layer / blocks;
    const Filters result = parts[task.part].of_group(group);
    const Range in_group = Range{0, c.source_channels()}.block(task.layer % blocks * block, block);
    const Range sources = in_group.shifted(group * c.source_channels());
    const Range targets = task.channels.shifted(group * c.target_channels());
    const Range share = Range{0, t.tiles}.part(task.part, grid.parts);
    const auto [sums, inputs, upstream, filter, zeros, ignored, integers] =
        scratch(t.points * sum_stack.point_stride, t.points * source_stack.point_stride,
                t.points * target_stack.point_stride, c.filters.taps * padded_block, std::max(block, height), block,
                PreparedRight::room(c.multiplier, chunk, columns));
    std::fill_n(zeros, std::max(block, height), 0.f);
    std::vector<float*> taps(t.segments * kMostPoints);
    for (Index segment = 0; segment < t.segments; ++segment) {
      t.locate_taps(segment, filter, padded_block, ignored, &taps[segment * kMostPoints]);
    }
    Lookahead lookahead;
    for (Index first = share.begin; first < share.end; first += kLongestSum) {
      const Range summed = share.block(first, kLongestSum);
      for (Index start = summed.begin; start < summed.end; start += chunk) {
        const Range tiles = summed.block(start, chunk), next = share.block(tiles.end, chunk);
        t.transform_sources(tiles, sources, zeros, inputs, source_stack.point_stride, source_stack.row_stride);
        float* transformed = upstream;
        t.for_each_target(tiles, targets.begin, zeros, [&](Index tile, float* const* pixels) {
          t.transform.output_gradient(pixels, targets.size(), transformed + tile * target_stack.row_stride,
                                      target_stack.point_stride);
        });
        lookahead.clear();
        t.fetch(c.source, next, sources, lookahead);
        t.fetch(c.target, next, targets, lookahead);
        if (next.size() == 0) fetch_filters(result, in_group, task.channels, lookahead);
        lookahead.spread_over(t.points * tiles.size() * targets.size() * t.segments * sources.size());
        for (Index point = 0; point < t.points; ++point) {
          const float* const right = inputs + point * source_stack.point_stride;
          const PreparedRight prepared = prepare(c.multiplier, right, source_stack.row_stride, tiles.size(),
                                                 t.segments * sources.size(), integers);
          multiply({.rows = targets.size(),
                    .columns = t.segments * sources.size(),
                    .depth = tiles.size(),
                    .left = upstream + point * target_stack.point_stride,
                    .left_row_stride = 1,
                    .left_depth_stride = target_stack.row_stride,
                    .right = right,
                    .right_stride = source_stack.row_stride,
                    .out = sums + point * sum_stack.point_stride,
                    .out_stride = sum_stack.row_stride,
                    .accumulate = start > summed.begin},
                   prepared, lookahead);
        }
      }
      for (Index row = 0; row < targets.size(); ++row) {
        for (Index segment = 0; segment < t.segments; ++segment) {
          t.transform.filter_gradient(sums + row * sum_stack.row_stride + segment * sources.size(),
                                      sum_stack.point_stride, sources.size(), &taps[segment * kMostPoints], nullptr,
                                      false);
        }
        unpack_filter(result, in_group, task.channels.begin + row, filter, padded_block, first > share.begin);
      }
    }
  });
}

}  // namespace fulltilt::FULLTILT_ISA
