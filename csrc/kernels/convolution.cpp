// States a convolution's three products as correlations, and hands them to the chosen algorithm.
#include <numeric>

#include "kernels/correlation.h"
#include "kernels/magnitudes.h"
#include "kernels/moments.h"
#include "kernels/operators.h"
#include "kernels/spreading.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

std::vector<Sweep> forward_sweeps(const Axis& axis) {
  return {{axis.output, 0, 1, -axis.padding, axis.stride, axis.dilation, axis.taps, 0, 1}};
}

// Tap k reaches input position p if p + padding - k * dilation is a multiple of the stride.
std::vector<Sweep> backward_sweeps(const Axis& axis) {
  const Index common = std::gcd(axis.stride, axis.dilation), tap_step = axis.stride / common;
  std::vector<Sweep> sweeps;
  for (Index first = 0; first < axis.stride; ++first) {
    const auto reach = [&](Index tap) { return first + axis.padding - tap * axis.dilation; };
    Index last_tap = axis.taps - 1;
    while (last_tap >= 0 && reach(last_tap) % axis.stride != 0) --last_tap;
    sweeps.push_back({.count = ceil_div(axis.input - first, axis.stride),
                      .first = first,
                      .step = axis.stride,
                      .origin = reach(last_tap) / axis.stride,
                      .stride = 1,
                      .dilation = axis.dilation / common,
                      .taps = ceil_div(last_tap + 1, tap_step),
                      .first_tap = last_tap,
                      .tap_step = -tap_step});
  }
  return sweeps;
}

enum class Direction { forward, backward };

// Which of the three tensors is written depends on the caller, so all are held as writable.
Correlation correlation(const Convolution& c, const Method& method, Direction direction, const float* input,
                        const float* weight, const float* bias, const float* output) {
  const Index taps = c.y.taps * c.x.taps, inputs = c.in_channels / c.groups;
  Correlation result{.source = {const_cast<float*>(input), c.y.input, c.x.input, c.in_channels},
                     .target = {const_cast<float*>(output), c.y.output, c.x.output, c.out_channels},
                     .batch = c.batch,
                     .groups = c.groups,
                     .filters = {.data = const_cast<float*>(weight),
                                 .taps = taps,
                                 .source_stride = c.weights_channels_last ? 1 : taps,
                                 .target_stride = inputs * taps,
                                 .tap_stride = c.weights_channels_last ? inputs : 1,
                                 .group_stride = c.out_channels / c.groups * inputs * taps},
                     .bias = bias,
                     .phases = {},
                     .slots = std::vector<Index>(taps),
                     .multiplier = method.multiplier,
                     .cached_floats = method.cached_floats};
  if (direction == Direction::backward) {
    std::swap(result.source, result.target);
    std::swap(result.filters.source_stride, result.filters.target_stride);
  }
  const auto sweeps = direction == Direction::forward ? forward_sweeps : backward_sweeps;
  Index slot = 0;
  for (const Sweep& y : sweeps(c.y)) {
    for (const Sweep& x : sweeps(c.x)) {
      result.phases.push_back({y, x, slot});
      for (Index i = 0; i < y.taps; ++i) {
        for (Index j = 0; j < x.taps; ++j) result.slots[y.tap(i) * c.x.taps + x.tap(j)] = slot++;
      }
    }
  }
  return result;
}

bool checked_winograd_target(const Correlation& problem, const Method& method) {
  const Magnitudes magnitudes(problem);
  if (magnitudes.span_a_huge_range()) {
    direct_target(problem);
    return true;
  }
  winograd_target(problem, method.y, method.x);
  magnitudes.restore_exact_zeros();
  return false;
}

bool compute_target(const Correlation& problem, const Method& method) {
  switch (method.algorithm) {
    case Algorithm::direct:
      direct_target(problem);
      break;
    case Algorithm::depthwise:
      can_slide(problem, false) ? sliding_target(problem) : depthwise_target(problem);
      break;
    case Algorithm::winograd:
      if (method.checks_magnitudes) return checked_winograd_target(problem, method);
      winograd_target(problem, method.y, method.x);
  }
  return false;
}

}  // namespace

bool convolve(const Convolution& shape, const Method& method, const float* input, const float* weight,
              const float* bias, float* output, double* moments) {
  Correlation problem = correlation(shape, method, Direction::forward, input, weight, bias, output);
  const bool takes_them = method.algorithm == Algorithm::direct
                              ? !problem.in_pytorch()
                              : method.algorithm == Algorithm::depthwise && can_slide(problem, false);
  problem.moments = takes_them ? moments : nullptr;
  const bool went_direct = compute_target(problem, method);
  if (moments && !takes_them) {
    const auto sums = sum_powers(1, problem.pixels(problem.phases[0]), shape.out_channels, output);
    std::ranges::copy(sums, reinterpret_cast<SumPair*>(moments));
  }
  return went_direct;
}

void convolve_and_activate(const Convolution& shape, const Method& method, const Activation& activation,
                           const float* input, const float* weight, const float* bias, float* output,
                           float* activated) {
  Correlation problem = correlation(shape, method, Direction::forward, input, weight, bias, output);
  problem.activation = activation;
  problem.activated = activated;
  direct_target(problem);
}

bool input_gradient(const Convolution& shape, const Method& method, const float* upstream, const float* weight,
                    const float* bias, float* result) {
  if (method.algorithm == Algorithm::direct && can_spread(shape)) {
    spread(shape, method.multiplier, upstream, weight, bias, result);
    return false;
  }
  return compute_target(correlation(shape, method, Direction::backward, result, weight, bias, upstream), method);
}

void weight_gradient(const Convolution& shape, const Method& method, const float* upstream, const float* input,
                     float* result) {
  const Correlation problem = correlation(shape, method, Direction::forward, input, result, nullptr, upstream);
  switch (method.algorithm) {
    case Algorithm::direct:
      return direct_filters(problem);
    case Algorithm::depthwise:
      return can_slide(problem, true) ? sliding_filters(problem) : depthwise_filters(problem);
    case Algorithm::winograd:
      return winograd_filters(problem, method.y, method.x);
  }
}

}  // namespace fulltilt::FULLTILT_ISA
