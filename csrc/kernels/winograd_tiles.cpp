#include "kernels/winograd_tiles.h"

#include <stdexcept>

#include "kernels/winograd_transform.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

// Each half of a transform runs along this many channels before moving on, so that it touches memory in runs.
constexpr Index kRun = 64;

// Calls visit(first channel, length of the run). A single vector gets code of its own, without the loops.
template <class Visit>
FULLTILT_INLINE void for_each_run(Index channels, Visit visit) {
  if (channels == kLanes) return visit(0, kLanes);
  for (Index first = 0; first < channels; first += kRun) visit(first, std::min(kRun, channels - first));
}

template <class Y, class X, Side S>
void to_points(const float* const* pixels, Index channels, float* points, Index stride) {
  constexpr int height = Y::length(S), width = X::length(S);
  if constexpr (Y::kPoints == 1) {
    for_each_vector(channels, [&](Index c, int lanes) FULLTILT_INLINE_LAMBDA {
      X::template to_points<S>([&](int x) FULLTILT_INLINE_LAMBDA { return load(pixels[x] + c, lanes); },
                               [&](int x, Vec value) FULLTILT_INLINE_LAMBDA { store(points + x * stride + c, value); });
    });
    return;
  }
  for_each_run(channels, [&](Index first, Index run) FULLTILT_INLINE_LAMBDA {
    alignas(64) float half[Y::kPoints][width][kRun];
    for (int x = 0; x < width; ++x) {
      const float* column[height];
      for (int y = 0; y < height; ++y) column[y] = pixels[y * width + x] + first;
      for_each_vector(run, [&](Index c, int lanes) FULLTILT_INLINE_LAMBDA {
        Y::template to_points<S>([&](int y) FULLTILT_INLINE_LAMBDA { return load(column[y] + c, lanes); },
                                 [&](int y, Vec value) FULLTILT_INLINE_LAMBDA { store(half[y][x] + c, value); });
      });
    }
    float* row = points + first;
    for (int y = 0; y < Y::kPoints; ++y, row += X::kPoints * stride) {
      for (Index c = 0; c < run; c += kLanes) {
        X::template to_points<S>([&](int x) FULLTILT_INLINE_LAMBDA { return load(half[y][x] + c); },
                                 [&](int x, Vec value) FULLTILT_INLINE_LAMBDA { store(row + x * stride + c, value); });
      }
    }
  });
}

template <class Y, class X, Side S>
void from_points(const float* points, Index stride, Index channels, float* const* pixels, const float* bias,
                 bool accumulate) {
  constexpr int height = Y::length(S), width = X::length(S);
  for_each_run(channels, [&](Index first, Index run) FULLTILT_INLINE_LAMBDA {
    alignas(64) float half[Y::kPoints][width][kRun];
    const float* row = points + first;
    for (int y = 0; y < Y::kPoints; ++y, row += X::kPoints * stride) {
      for (Index c = 0; c < run; c += kLanes) {
        X::template from_points<S>([&](int x) FULLTILT_INLINE_LAMBDA { return load(row + x * stride + c); },
                                   [&](int x, Vec value) FULLTILT_INLINE_LAMBDA { store(half[y][x] + c, value); });
      }
    }
    for (int x = 0; x < width; ++x) {
      float* column[height];
      for (int y = 0; y < height; ++y) column[y] = pixels[y * width + x] + first;
      for_each_vector(run, [&](Index c, int lanes) FULLTILT_INLINE_LAMBDA {
        const Vec base = bias ? load(bias + first + c, lanes) : Vec{};
        Y::template from_points<S>([&](int y) FULLTILT_INLINE_LAMBDA { return load(half[y][x] + c); },
                                   [&](int y, Vec value) FULLTILT_INLINE_LAMBDA {
                                     store(column[y] + c, value + (accumulate ? load(column[y] + c, lanes) : base),
                                           lanes);
                                   });
      });
    }
  });
}

template <class Y, class X>
constexpr TileTransforms transforms() {
  static_assert(Y::kPoints * X::kPoints <= kMostPoints);
  return {{Y::kPoints, Y::kTaps},         {X::kPoints, X::kTaps},        to_points<Y, X, Side::input>,
          to_points<Y, X, Side::filter>,  to_points<Y, X, Side::output>, from_points<Y, X, Side::output>,
          from_points<Y, X, Side::filter>};
}

template <int Points, int Taps>
constexpr TileTransforms kSquare = transforms<Transform<Points, Taps>, Transform<Points, Taps>>();
template <int Points, int Taps>
constexpr TileTransforms kRow = transforms<Transform<1, 1>, Transform<Points, Taps>>();

constexpr TileTransforms kAll[] = {kSquare<4, 3>, kSquare<6, 3>, kSquare<6, 5>, kSquare<8, 5>,
                                   kRow<6, 3>,    kRow<8, 3>,    kRow<8, 4>,    kRow<8, 5>};

}  // namespace

const TileTransforms& tile_transforms(Tile y, Tile x) {
  for (const TileTransforms& candidate : kAll) {
    if (candidate.y == y && candidate.x == x) return candidate;
  }
  throw std::invalid_argument("no Winograd transform of this size");
}

}  // namespace fulltilt::FULLTILT_ISA
