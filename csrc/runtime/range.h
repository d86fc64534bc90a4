// Integer ranges and the arithmetic of cutting them up.
#pragma once

#include <algorithm>

#include "api.h"

namespace fulltilt {

constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index multiple) { return ceil_div(value, multiple) * multiple; }

// The size of the fewest equal blocks that cover `total`: a multiple of `multiple`, at most `limit` if that allows.
constexpr Index even_block(Index total, Index limit, Index multiple = 1) {
  const Index largest = std::max(multiple, limit / multiple * multiple);
  return round_up(ceil_div(total, ceil_div(total, largest)), multiple);
}

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  Range shifted(Index by) const { return {begin + by, end + by}; }
  Range part(Index index, Index parts) const {
    return {begin + size() * index / parts, begin + size() * (index + 1) / parts};
  }
  // The block that starts at `start`, cut short at this range's end.
  Range block(Index start, Index length) const { return {std::min(start, end), std::min(start + length, end)}; }

  template <class Visit>
  void for_each_block(Index length, Visit visit) const {
    for (Index start = begin; start < end; start += length) visit(block(start, length));
  }
};

// Those j in [0, count) for which start + j * step lies in [0, limit).
inline Range steps_inside(Index start, Index step, Index count, Index limit) {
  if (start >= 0 && start + (count - 1) * step < limit) return {0, count};
  const Index begin = std::min(count, start < 0 ? ceil_div(-start, step) : 0);
  return {begin, std::clamp(start < limit ? ceil_div(limit - start, step) : 0, begin, count)};
}

// A pixel's place in a batch of images, counted on in memory order without dividing.
struct Position {
  Index height, width, sample, y, x;

  Position(Index pixel, Index height, Index width)
      : height(height), width(width), sample(pixel / (height * width)), y(pixel / width % height), x(pixel % width) {}

  void advance() {
    if (++x < width) return;
    x = 0;
    if (++y < height) return;
    y = 0;
    ++sample;
  }
};

}  // namespace fulltilt
