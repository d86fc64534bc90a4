#include <bit>

#include "check.h"

namespace fulltilt {
namespace {

std::vector<Method> possible_methods(const Convolution& c) {
  const auto width = static_cast<unsigned>(c.in_channels / c.groups);
  if (c.in_channels == c.out_channels && c.groups > 1 && std::has_single_bit(width)) return {{Algorithm::depthwise}};
  std::vector<Method> methods{{Algorithm::direct}};
  if (c.y.stride > 1 || c.x.stride > 1) return methods;
  for (const Tile tile : {Tile{4, 3}, {6, 3}, {6, 5}, {8, 5}})
    methods.push_back({Algorithm::winograd, tile, tile, true});
  for (const Tile tile : {Tile{6, 3}, {8, 3}, {8, 4}, {8, 5}}) methods.push_back({Algorithm::winograd, {}, tile});
  return methods;
}

struct Tensors {
  Floats input, weight, bias, upstream;

  explicit Tensors(const Convolution& c)
      : input(random_floats(c.batch * c.y.input * c.x.input * c.in_channels)),
        weight(random_floats(c.out_channels * c.in_channels / c.groups * c.y.taps * c.x.taps)),
        bias(random_floats(c.out_channels)),
        upstream(random_floats(c.batch * c.y.output * c.x.output * c.out_channels)) {}
};

// Calls visit(output index, input index, weight index) for each product of the convolution.
template <class Visit>
void for_each_product(const Convolution& c, Visit visit) {
  const Index inputs = c.in_channels / c.groups, outputs = c.out_channels / c.groups, taps = c.y.taps * c.x.taps;
  for (Index pixel = 0; pixel < c.batch * c.y.output * c.x.output; ++pixel) {
    for (Index tap = 0; tap < taps; ++tap) {
      const Index y = pixel / c.x.output % c.y.output * c.y.stride - c.y.padding + tap / c.x.taps * c.y.dilation;
      const Index x = pixel % c.x.output * c.x.stride - c.x.padding + tap % c.x.taps * c.x.dilation;
      if (y < 0 || y >= c.y.input || x < 0 || x >= c.x.input) continue;
      const Index source = (pixel / c.x.output / c.y.output * c.y.input + y) * c.x.input + x;
      for (Index o = 0; o < c.out_channels; ++o) {
        const Index first = source * c.in_channels + o / outputs * inputs;
        for (Index i = 0; i < inputs; ++i) {
          visit(pixel * c.out_channels + o, first + i,
                o * inputs * taps + (c.weights_channels_last ? tap * inputs + i : i * taps + tap));
        }
      }
    }
  }
}

void check(const Kernels& kernels, const Convolution& c) {
  Tensors t(c);
  std::fill_n(t.input.begin(), t.input.size() / 3, 0.f);  // for the pass that restores exact zeros
  Exact output(t.upstream.size()), of_input(t.input.size()), of_weight(t.weight.size());
  for (std::size_t i = 0; i < output.size(); ++i) output[i] = t.bias[i % c.out_channels];
  for_each_product(c, [&](Index out, Index in, Index w) {
    output[out] += double{t.input[in]} * t.weight[w];
    of_input[in] += double{t.upstream[out]} * t.weight[w];
    of_weight[w] += double{t.upstream[out]} * t.input[in];
  });
  Floats product = unwritten(output.size()), activated = product;
  kernels.convolve_and_activate(c, {Algorithm::direct}, {ActivationKind::leaky_relu, -1, 0}, t.input.data(),
                                t.weight.data(), t.bias.data(), product.data(), activated.data());
  require(std::ranges::equal(product, activated, [](float a, float b) { return std::abs(a) == b; }),
          "activated product");
  for (Method method : possible_methods(c)) {
    method.multiplier = between(0, 2) ? Multiplier::floats : Multiplier::pytorch;
    method.cached_floats = one_of({kUsualCachedFloats, kUsualCachedFloats / 2, 2 * kUsualCachedFloats});
    Floats found = unwritten(output.size());
    Exact moments(2 * c.out_channels, NAN), sums(moments.size());
    kernels.convolve(c, method, t.input.data(), t.weight.data(), t.bias.data(), found.data(), moments.data());
    require_close(found, output, "convolution");
    for (std::size_t i = 0; i < output.size(); ++i) {
      sums[i % c.out_channels * 2] += output[i], sums[i % c.out_channels * 2 + 1] += output[i] * output[i];
    }
    require_close(Floats(moments.begin(), moments.end()), sums, "moments");
    found = unwritten(of_input.size());
    kernels.input_gradient(c, method, t.upstream.data(), t.weight.data(), nullptr, found.data());
    require_close(found, of_input, "input gradient");
    found = unwritten(of_weight.size());
    kernels.weight_gradient(c, method, t.upstream.data(), t.input.data(), found.data());
    require_close(found, of_weight, "weight gradient");
  }
  for (Method method : possible_methods(c)) {
    method.multiplier = Multiplier::integers;
    const double tolerance = method.algorithm == Algorithm::winograd ? 3e-3 : 5e-4;
    Floats found = unwritten(output.size());
    kernels.convolve(c, method, t.input.data(), t.weight.data(), t.bias.data(), found.data(), nullptr);
    require_near(found, output, tolerance, "convolution");
    found = unwritten(of_input.size());
    kernels.input_gradient(c, method, t.upstream.data(), t.weight.data(), nullptr, found.data());
    require_near(found, of_input, tolerance, "input gradient");
    found = unwritten(of_weight.size());
    kernels.weight_gradient(c, method, t.upstream.data(), t.input.data(), found.data());
    require_near(found, of_weight, tolerance, "weight gradient");
  }
}

}  // namespace

void test_convolution(const Kernels& kernels) {
  const auto channels = [] { return one_of({1, 2, 3, 5, 8, 16, 19, 36, 67}); };
  const bool depthwise = between(0, 3) == 0, flat = between(0, 2) == 0;
  const Index width = one_of({1, 1, 1, 4, 16});
  const Index groups = depthwise ? (width > 1 ? between(2, 5) : channels()) : one_of({1, 1, 1, 2}),
              most_stride = one_of({1, 3});
  check(kernels, {.batch = between(1, 2),
                  .in_channels = groups * (depthwise ? width : channels()),
                  .out_channels = groups * (depthwise ? width : channels()),
                  .groups = groups,
                  .y = flat ? Axis{} : random_axis(6, 4, most_stride, 2),
                  .x = random_axis(flat ? 40 : 8, flat ? 11 : 5, most_stride, one_of({1, 3})),
                  .weights_channels_last = between(0, 1) == 1});
}

// Shapes that span several blocks of channels, chunks of pixels and pieces of an image.
void test_large_convolutions(const Kernels& kernels) {
  for (const Index threads : {1, 64}) {
    pool_size = threads;
    for (const Convolution& shape : {square(1, 140, 70, 5, 3), square(1, 130, 150, 7, 3, 2), square(3, 5, 6, 40, 3),
                                     square(30, 1300, 70, 1, 1), square(1, 300, 300, 30, 3, 2, 300)}) {
      check(kernels, shape);
    }
  }
}

}  // namespace fulltilt
