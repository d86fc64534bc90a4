#include <algorithm>
#include <deque>

#include "guarded.h"

namespace fulltilt {
namespace {

void test_transpose_and_sum(const Kernels& kernels) {
  const Index batch = between(1, 3), rows = between(1, 150), columns = between(1, 150);
  const Floats source = random_floats(batch * rows * columns);
  Exact transposed(source.size()), sums(columns);
  for (Index i = 0; i < std::ssize(source); ++i) {
    transposed[(i / (rows * columns) * columns + i % columns) * rows + i / columns % rows] = source[i];
    sums[i % columns] += source[i];
  }
  Floats found = unwritten(source.size());
  kernels.transpose(batch, rows, columns, source.data(), found.data());
  require_close(found, transposed, "transpose");
  found = unwritten(columns);
  kernels.sum_rows(batch * rows, columns, source.data(), found.data());
  require_close(found, sums, "sum of rows");
}

void test_optimizers(const Kernels& kernels) {
  const Index size = between(1, 20'000);
  Floats gradient = random_floats(size);
  Floats values = random_floats(size), momentum = random_floats(size), variance(size, 0.5f), largest(size, 0.6f);
  float steps = 1;
  const Parameter parameter{size,           values.data(), gradient.data(), momentum.data(), variance.data(),
                            largest.data(), &steps};
  Exact exact(size);
  for (Index i = 0; i < size; ++i) {
    const double mean = 0.8 * momentum[i] + 0.2 * gradient[i], square = 0.9 * 0.5 + 0.1 * gradient[i] * gradient[i];
    exact[i] = 0.95 * values[i] - 0.1 * mean / (1 - 0.64) / (std::sqrt(std::max(square, 0.6) / (1 - 0.81)) + 1e-3);
  }
  kernels.adam({0.1, 0.8, 0.9, 1e-3, 0.5, true, false}, {&parameter, 1});
  require_close(values, exact, "AdamW");
  for (Index i = 0; i < size; ++i) exact[i] = values[i] - 0.1 * (0.9 * momentum[i] + gradient[i] + 0.5 * values[i]);
  kernels.sgd({0.1, 0.9, 0, 0.5, false, false}, {&parameter, 1});
  require_close(values, exact, "SGD");
}

// Clips their gradients, and takes a step of Adam for which they have different counts.
void test_several_parameters(const Kernels& kernels) {
  std::deque<Guarded<float>> tensors;
  const auto tensor = [&](const Floats& values) { return tensors.emplace_back(values).data(); };
  const auto copy = [](const float* values, Index size) { return Floats(values, values + size); };
  std::vector<Parameter> parameters;
  std::vector<Floats> gradients;
  double squares = 0;
  for (Index left = between(1, 8); left > 0; --left) {
    const Index size = one_of({0, 1, 10, 64, between(1, 20'000)});
    for (const double value : gradients.emplace_back(random_floats(size))) squares += value * value;
    parameters.push_back({size, tensor(Floats(size)), tensor(gradients.back()), tensor(Floats(size)),
                          tensor(Floats(size)), nullptr, tensor(Floats(1, one_of({0, 0, 5})))});
  }
  const double largest = one_of({1, 1000}), factor = std::min(1., largest / (std::sqrt(squares) + 1e-6));
  kernels.clip(largest, parameters);
  kernels.adam({0.1, 0.8, 0.9, 1e-3, 0, false, false}, parameters);
  for (std::size_t n = 0; n < parameters.size(); ++n) {
    const Parameter& p = parameters[n];
    Exact clipped, stepped;
    for (const float value : gradients[n]) {
      const double g = clipped.emplace_back(factor * value);
      stepped.push_back(-0.1 * 0.2 * g / (1 - std::pow(0.8, *p.steps)) /
                        (std::sqrt(0.1 * g * g / (1 - std::pow(0.9, *p.steps))) + 1e-3));
    }
    require_close(copy(p.gradient, p.size), clipped, "clipping");
    require_close(copy(p.values, p.size), stepped, "Adam");
  }
  parameters.push_back({.size = 1, .gradient = tensor({NAN})});
  kernels.clip(largest, parameters);
  for (const Parameter& p : parameters) require(p.size == 0 || std::isnan(p.gradient[p.size - 1]), "clipping NaN");
}

}  // namespace

void test_elementwise(const Kernels& kernels) {
  test_transpose_and_sum(kernels);
  test_optimizers(kernels);
  test_several_parameters(kernels);
}

}  // namespace fulltilt
