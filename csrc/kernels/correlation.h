// The one problem that a convolution and its input gradient both reduce to: each target pixel is a weighted sum of a
// window of source pixels. The input gradient swaps the two images and mirrors the filters.
#pragma once

#include <vector>

#include "kernels/filters.h"

namespace fulltilt::FULLTILT_ISA {

struct Images {
  float* data;
  Index height, width, channels;

  float* pixel(Index sample, Index y, Index x) const { return data + ((sample * height + y) * width + x) * channels; }
};

// Along one axis, for t < count and j < taps:
// target[first + t * step] += source[origin + t * stride + j * dilation] * filter[first_tap + j * tap_step].
struct Sweep {
  Index count, first, step;
  Index origin, stride, dilation;
  Index taps, first_tap, tap_step;

  Index target(Index t) const { return first + t * step; }
  Index source(Index t) const { return origin + t * stride; }
  Index tap(Index j) const { return first_tap + j * tap_step; }
};

// Target pixels that use the same taps. The input gradient of a strided convolution has several phases, so that it
// multiplies no inserted zeros; all else has one. A phase may have no taps, or no pixels.
struct Phase {
  Sweep y, x;
  Index first_slot;

  Index taps() const { return y.taps * x.taps; }
};

struct Correlation {
  Images source, target;
  Index batch, groups;
  Filters filters;
  const float* bias;
  std::vector<Phase> phases;
  std::vector<Index> slots;  // each tap's place when taps are ordered by phase, then as its sweeps visit them
  Multiplier multiplier;
  Index cached_floats;
  // With one phase, `direct_target` can also write the activated target.
  Activation activation = {};
  float* activated = nullptr;
  double* moments = nullptr;  // of the target, which `direct_target` and `sliding_target` can take

  bool in_integers() const { return multiplier == Multiplier::integers; }
  bool in_pytorch() const { return multiplier == Multiplier::pytorch; }
  Index source_channels() const { return source.channels / groups; }
  Index target_channels() const { return target.channels / groups; }
  Index pixels(const Phase& phase) const { return batch * phase.y.count * phase.x.count; }
  Index weights() const { return source_channels() * target.channels * filters.taps; }
};

// Each algorithm has two halves: one computes the target, the other the filters' gradient from the target's.
void direct_target(const Correlation&);
void direct_filters(const Correlation&);
void plain_target(const Correlation&);
void plain_filters(const Correlation&);
void depthwise_target(const Correlation&);
void depthwise_filters(const Correlation&);
bool can_slide(const Correlation&, bool for_filters);
void sliding_target(const Correlation&);
void sliding_filters(const Correlation&);
void winograd_target(const Correlation&, Tile y, Tile x);
void winograd_filters(const Correlation&, Tile y, Tile x);

}  // namespace fulltilt::FULLTILT_ISA
