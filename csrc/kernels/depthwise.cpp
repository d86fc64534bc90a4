// Convolution in which every channel has a filter of its own, or every few channels. A piece of the source is first
// copied into cache with its padding, so the inner loops need no bounds checks, and run over channels with any filter
// size.
#include "kernels/correlation.h"
#include "runtime/scratch.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

constexpr int kPixels = 8;  // computed together, to share each weight
constexpr Index kWidestBlock = 256, kPieceFloats = 24'576;

Index reach(const Sweep& sweep, Index targets) {
  return (targets - 1) * sweep.stride + std::max<Index>(sweep.taps - 1, 0) * sweep.dilation + 1;
}

// Cuts the images into pieces, and shares pieces and channel blocks among tasks.
struct Pieces {
  Index block, blocks;  // of channels
  Index rows, columns;  // of the target pixels of one phase in a piece
  Index down, across, count, parts;
  Index window_floats = 0;

  explicit Pieces(const Correlation& c)
      : block(even_block(c.source.channels, c.source_channels() > 1 ? kWidestBlock / 4 : kWidestBlock,
                         std::max<Index>(kLanes, c.source_channels()))),
        blocks(ceil_div(c.source.channels, block)) {
    const Sweep &y = c.phases[0].y, &x = c.phases[0].x;
    const Index wanted =
        ceil_div(tasks_for_pass(c.pixels(c.phases[0]) * c.weights()) * (c.source_channels() > 1 ? 4 : 1), blocks);
    const Index pixels = std::max<Index>(
        kPixels, std::min(kPieceFloats / (block * y.stride * x.stride), c.pixels(c.phases[0]) / wanted));
    // Tall and wide enough that copying the overlap with the neighbours does not dominate.
    columns = even_block(x.count, std::max(pixels / std::min(y.count, reach(y, 1)), 2 * reach(x, 1)));
    rows = even_block(y.count, std::max(pixels / columns, reach(y, 1)));
    down = ceil_div(y.count, rows);
    across = ceil_div(x.count, columns);
    count = c.batch * down * across;
    parts = std::min(count, wanted);
    for (const Phase& phase : c.phases) {
      window_floats = std::max(window_floats, reach(phase.y, rows) * reach(phase.x, columns) * block);
    }
  }
};

// Up to kPixels target pixels, with the start of each one's window. Unused places repeat the last window.
struct Bundle {
  int size;
  const float* windows[kPixels];
  float* targets[kPixels];
};

void copy_window(const Images& source, Index sample, Index top, Index left, Index height, Index width, Range channels,
                 Index block, float* window) {
  const Range columns = steps_inside(left, 1, width, source.width);
  for (Index y = top; y < top + height; ++y, window += width * block) {
    if (y < 0 || y >= source.height || columns.size() == 0) {
      zero_padded(window, width * block);
      continue;
    }
    zero_padded(window, columns.begin * block);
    const float* from = source.pixel(sample, y, left + columns.begin) + channels.begin;
    if (block == source.channels) {
      copy_padded(from, window + columns.begin * block, columns.size() * block);
    } else {
      for (Index x = 0; x < columns.size(); ++x) {
        copy_padded(from + x * source.channels, window + (columns.begin + x) * block, channels.size());
      }
    }
    zero_padded(window + columns.end * block, (width - columns.end) * block);
  }
}

// Fetches the source rows of a piece, which would otherwise be waited for with nothing else to do.
void fetch_piece(const Correlation& c, const Pieces& pieces, Index piece, Range channels, Lookahead& lookahead) {
  const Sweep &y = c.phases[0].y, &x = c.phases[0].x;
  const Position place(piece, pieces.down, pieces.across);
  const Index top = y.source(place.y * pieces.rows), left = x.source(place.x * pieces.columns);
  const Range rows = steps_inside(top, 1, reach(y, pieces.rows), c.source.height);
  const Range columns = steps_inside(left, 1, reach(x, pieces.columns), c.source.width);
  for (Index row = rows.begin; row < rows.end && columns.size() > 0; ++row) {
    lookahead.add(c.source.pixel(place.sample, top + row, left + columns.begin) + channels.begin, columns.size(),
                  c.source.channels, channels.size());
  }
}

// Calls visit(bundle, first slot, each tap's offset within a window) for all pixels of one piece.
template <class Visit>
void for_each_bundle(const Correlation& c, const Pieces& pieces, Index piece, Range channels, float* window,
                     std::span<Index> offsets, Visit visit) {
  const Position place(piece, pieces.down, pieces.across);
  Lookahead lookahead;
  if (piece + 1 < pieces.count) fetch_piece(c, pieces, piece + 1, channels, lookahead);
  const Index lines_per_bundle = ceil_div(kPixels * channels.size() * c.phases[0].y.stride * c.phases[0].x.stride, 12);
  for (const Phase& phase : c.phases) {
    const Sweep y = phase.y, x = phase.x;
    const Range ys = Range{0, y.count}.block(place.y * pieces.rows, pieces.rows);
    const Range xs = Range{0, x.count}.block(place.x * pieces.columns, pieces.columns);
    if (ys.size() == 0 || xs.size() == 0) continue;
    const Index width = reach(x, xs.size());
    copy_window(c.source, place.sample, y.source(ys.begin), x.source(xs.begin), reach(y, ys.size()), width, channels,
                pieces.block, window);
    for (Index i = 0; i < y.taps; ++i) {
      for (Index j = 0; j < x.taps; ++j) {
        offsets[i * x.taps + j] = (i * y.dilation * width + j * x.dilation) * pieces.block;
      }
    }
    const Index window_step = x.stride * pieces.block, target_step = x.step * c.target.channels;
    Bundle bundle;
    bundle.size = 0;
    for (Index row = 0; row < ys.size(); ++row) {
      const float* from = window + row * y.stride * width * pieces.block;
      float* to = c.target.pixel(place.sample, y.target(ys.begin + row), x.target(xs.begin)) + channels.begin;
      for (Index column = 0; column < xs.size(); ++column) {
        bundle.windows[bundle.size] = from + column * window_step;
        bundle.targets[bundle.size++] = to + column * target_step;
        if (bundle.size < kPixels && (row + 1 < ys.size() || column + 1 < xs.size())) continue;
        std::fill(bundle.windows + bundle.size, bundle.windows + kPixels, bundle.windows[bundle.size - 1]);
        for (const float* line : lookahead.take(lines_per_bundle)) prefetch(line);
        for (int p = kPixels; p < 2 * kPixels; ++p) {  // likely the next bundle's targets
          for (Index at = 0; at < channels.size(); at += 16) prefetch(bundle.targets[0] + p * target_step + at);
        }
        visit(bundle, phase.first_slot, offsets.first(phase.taps()));
        bundle.size = 0;
      }
    }
  }
}

// How a vector of targets meets its groups' sources in turn `j`, of which there are as many as a group is wide.
// Within a vector, each source meets the target whose lane differs from its own by `j`, so no source is shuffled.
struct WithinVector {
  Index width;

  FULLTILT_INLINE Index member(Index target, Index j) const { return (target ^ j) % width; }
  FULLTILT_INLINE Index lane(Index target, Index j) const { return (target ^ j) % kLanes; }
  FULLTILT_INLINE Index first_source(Index channel, Index) const { return channel; }
  FULLTILT_INLINE Vec read(const float* from) const { return load(from); }
  // From the targets' lanes to the sources', or back.
  FULLTILT_INLINE Vec moved(Vec values, Index j) const {
    return pick_lanes(values, lane_numbers() ^ static_cast<int>(j));
  }
};

struct WholeVectors {
  Index width;

  FULLTILT_INLINE Index member(Index, Index j) const { return j; }
  FULLTILT_INLINE Index lane(Index target, Index) const { return target % kLanes; }
  FULLTILT_INLINE Index first_source(Index channel, Index j) const { return channel / width * width + j; }
  FULLTILT_INLINE Vec read(const float* from) const { return splat(*from); }
  FULLTILT_INLINE Vec moved(Vec values, Index) const { return values; }
};

template <class Use>
void with_grouping(const Correlation& c, Use use) {
  c.source_channels() < kLanes ? use(WithinVector{c.source_channels()}) : use(WholeVectors{c.source_channels()});
}

// Calls visit(weight, its place) for the filters of some channels, packed as [vector of targets][slot][source][lane].
template <class Visit>
void for_each_weight(const Correlation& c, const Filters& f, Range channels, Visit visit) {
  const Index width = c.source_channels();
  with_grouping(c, [&](auto grouping) {
    for (Index channel = 0; channel < channels.size(); ++channel) {
      const Index target = channels.begin + channel;
      float* filter = f.data + target / width * f.group_stride + target % width * f.target_stride;
      for (Index j = 0; j < width; ++j) {
        float* const weights = filter + grouping.member(channel, j) * f.source_stride;
        const Index first = channel / kLanes * kLanes * f.taps * width + j * kLanes + grouping.lane(channel, j);
        for (Index tap = 0; tap < f.taps; ++tap)
          visit(weights[tap * f.tap_stride], first + c.slots[tap] * width * kLanes);
      }
    }
  });
}

template <class Grouping>
void convolve_bundle(Grouping grouping, const Bundle& bundle, std::span<const Index> taps, Index channels,
                     const float* filters, Index filter_size, const float* bias) {
  for_each_vector(channels, [&](Index channel, int lanes) {
    Vec sums[kPixels];
    const float* windows[kPixels];
    FULLTILT_UNROLL
    for (int p = 0; p < kPixels; ++p) {
      sums[p] = bias ? load(bias + channel, lanes) : Vec{};
      windows[p] = bundle.windows[p];
    }
    // One move takes the sums from each turn's lanes to the next's, and at last back to the targets'.
    Index j = 0;
    for (Index turn = 1;; ++turn) {
      const float* weights = filters + channel * filter_size + j * kLanes;
      const Index first = grouping.first_source(channel, j);
      for (const Index offset : taps) {
        const Vec weight = load(std::exchange(weights, weights + grouping.width * kLanes));
        FULLTILT_UNROLL
        for (int p = 0; p < kPixels; ++p) accumulate(sums[p], grouping.read(windows[p] + first + offset), weight);
      }
      const Index next = turn < grouping.width ? turn : 0;
      FULLTILT_UNROLL
      for (int p = 0; p < kPixels; ++p) sums[p] = grouping.moved(sums[p], j ^ next);
      if ((j = next) == 0) break;
    }
    FULLTILT_UNROLL
    for (int p = 0; p < kPixels; ++p) {
      if (p < bundle.size) store(bundle.targets[p] + channel, sums[p], lanes);
    }
  });
}

template <class Grouping>
void differentiate_bundle(Grouping grouping, const Bundle& bundle, std::span<const Index> taps, Index channels,
                          float* sums) {
  for_each_vector(channels, [&](Index channel, int lanes) {
    Vec upstream[kPixels];
    const float* windows[kPixels];
    FULLTILT_UNROLL
    for (int p = 0; p < kPixels; ++p) {
      upstream[p] = p < bundle.size ? load(bundle.targets[p] + channel, lanes) : Vec{};
      windows[p] = bundle.windows[p];
    }
    for (Index j = 0; j < grouping.width; ++j) {
      float* at = sums + (channel * std::ssize(taps) * grouping.width + j * kLanes);
      const Index first = grouping.first_source(channel, j);
      for (const Index offset : taps) {
        Vec halves[2] = {load(at), Vec{}};
        FULLTILT_UNROLL
        for (int p = 0; p < kPixels; ++p)
          accumulate(halves[p % 2], grouping.read(windows[p] + first + offset), upstream[p]);
        store(std::exchange(at, at + grouping.width * kLanes), halves[0] + halves[1]);
      }
      FULLTILT_UNROLL
      for (int p = 0; p < kPixels; ++p) upstream[p] = grouping.moved(upstream[p], j ^ ((j + 1) & (grouping.width - 1)));
    }
  });
}

}  // namespace

void depthwise_target(const Correlation& c) {
  const Pieces pieces(c);
  const Index block = pieces.block, filter_size = c.filters.taps * c.source_channels();
  run_tasks(pieces.blocks * pieces.parts, [&](Index task) {
    const Range channels = Range{0, c.source.channels}.block(task % pieces.blocks * block, block);
    const Range share = Range{0, pieces.count}.part(task / pieces.blocks, pieces.parts);
    const auto [packed, window] = scratch(filter_size * block, pieces.window_floats);
    float* const filters = packed;
    const float* bias = c.bias ? c.bias + channels.begin : nullptr;
    zero_padded(filters, filter_size * block);
    for_each_weight(c, c.filters, channels, [=](float weight, Index place) { filters[place] = weight; });
    std::vector<Index> offsets(c.filters.taps);
    const auto convolve = [&](const Bundle& bundle, Index first_slot, std::span<const Index> taps) {
      with_grouping(c, [&](auto grouping) {
        const float* first = filters + first_slot * grouping.width * kLanes;
        convolve_bundle(grouping, bundle, taps, channels.size(), first, filter_size, bias);
      });
    };
    for (Index piece = share.begin; piece < share.end; ++piece) {
      for_each_bundle(c, pieces, piece, channels, window, offsets, convolve);
    }
  });
}

void depthwise_filters(const Correlation& c) {
  const Pieces pieces(c);
  const Index block = pieces.block, size = c.filters.taps * c.source_channels() * block;
  const auto compute = [&](Index task, std::span<const Filters> parts) {
    const Range channels = Range{0, c.source.channels}.block(task % pieces.blocks * block, block);
    const Index part = task / pieces.blocks;
    const Range share = Range{0, pieces.count}.part(part, pieces.parts);
    const auto [totals, piece_sums, window] = scratch(size, size, pieces.window_floats);
    float* const sums = piece_sums;
    std::vector<Index> offsets(c.filters.taps);
    const auto differentiate = [&](const Bundle& bundle, Index, std::span<const Index> taps) {
      with_grouping(c, [&](auto grouping) { differentiate_bundle(grouping, bundle, taps, channels.size(), sums); });
    };
    zero_padded(totals, size);
    // Summing in two levels keeps the rounding error small.
    for (Index first = share.begin; first < share.end; first += 16) {
      zero_padded(sums, size);
      for (Index piece = first; piece < share.block(first, 16).end; ++piece) {
        for_each_bundle(c, pieces, piece, channels, window, offsets, differentiate);
      }
      for (Index at = 0; at < size; at += kLanes) store(totals + at, load(totals + at) + load(sums + at));
    }
    for_each_weight(c, parts[part], channels, [from = totals](float& weight, Index place) { weight = from[place]; });
  };
  sum_filter_parts(c.filters, c.weights(), pieces.parts, pieces.blocks * pieces.parts, compute);
}

}  // namespace fulltilt::FULLTILT_ISA
