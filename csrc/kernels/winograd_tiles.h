// Winograd transforms of whole tiles, for a run of channels at a time.
#pragma once

#include "kernels/simd.h"

namespace fulltilt::FULLTILT_ISA {

constexpr int kMostPoints = 64;

// `pixels` has a pointer for each place in the tile, row by row. Point p of channel c is points[p * stride + c], and
// can be touched up to a whole number of vectors.
using ToPoints = void (*)(const float* const* pixels, Index channels, float* points, Index stride);
// Stores the result on top of `bias` if there is one or, with `accumulate`, on top of what the pixels hold.
using FromPoints = void (*)(const float* points, Index stride, Index channels, float* const* pixels, const float* bias,
                            bool accumulate);

struct TileTransforms {
  Tile y, x;
  ToPoints input, filter, output_gradient;
  FromPoints output, filter_gradient;
};

// Throws std::invalid_argument for tiles that were not compiled in.
const TileTransforms& tile_transforms(Tile y, Tile x);

}  // namespace fulltilt::FULLTILT_ISA
