#include "kernels/winograd_tiles.h"

#include <stdexcept>

#include "kernels/winograd_transform.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

template <class Y, class X, Side S>
void to_points(const float* const* pixels, Index channels, float* points, Index stride) {
  constexpr int width = X::length(S);
  for_each_vector(channels, [&](Index c, int lanes) FULLTILT_INLINE_LAMBDA {
    Vec half[Y::kPoints][width];
    for (int x = 0; x < width; ++x) {
      Y::template to_points<S>([&](int y) FULLTILT_INLINE_LAMBDA { return load(pixels[y * width + x] + c, lanes); },
                               [&](int y, Vec value) FULLTILT_INLINE_LAMBDA { half[y][x] = value; });
    }
    float* row = points + c;
    for (int y = 0; y < Y::kPoints; ++y, row += X::kPoints * stride) {
      X::template to_points<S>([&](int x) FULLTILT_INLINE_LAMBDA { return half[y][x]; },
                               [&](int x, Vec value) FULLTILT_INLINE_LAMBDA { store(row + x * stride, value); });
    }
  });
}

template <class Y, class X, Side S>
void from_points(const float* points, Index stride, Index channels, float* const* pixels, const float* bias,
                 bool accumulate) {
  constexpr int width = X::length(S);
  for_each_vector(channels, [&](Index c, int lanes) FULLTILT_INLINE_LAMBDA {
    Vec half[Y::kPoints][width];
    const float* row = points + c;
    for (int y = 0; y < Y::kPoints; ++y, row += X::kPoints * stride) {
      X::template from_points<S>([&](int x) FULLTILT_INLINE_LAMBDA { return load(row + x * stride); },
                                 [&](int x, Vec value) FULLTILT_INLINE_LAMBDA { half[y][x] = value; });
    }
    const Vec base = bias ? load(bias + c, lanes) : Vec{};
    for (int x = 0; x < width; ++x) {
      Y::template from_points<S>([&](int y) FULLTILT_INLINE_LAMBDA { return half[y][x]; },
                                 [&](int y, Vec value) FULLTILT_INLINE_LAMBDA {
                                   float* to = pixels[y * width + x] + c;
                                   store(to, value + (accumulate ? load(to, lanes) : base), lanes);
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
