#include "check.h"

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

void test_dropout(const Kernels& kernels) {
  const Floats input(between(20'000, 21'000), 3.f);
  Floats output = unwritten(input.size());
  kernels.dropout({1, 1, std::ssize(input), 0, 0, 0.25, generator()}, input.data(), output.data());
  double dropped = 0;
  for (const float value : output) {
    if (value != 0 && value != 4) require(false, "dropout keeps or drops");
    dropped += value == 0;
  }
  require(std::abs(dropped / input.size() - 0.25) < 0.02, "the share dropped");
}

void test_optimizers(const Kernels& kernels) {
  const Index size = between(1, 20'000);
  const Floats gradient = random_floats(size);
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

}  // namespace

void test_elementwise(const Kernels& kernels) {
  test_transpose_and_sum(kernels);
  test_dropout(kernels);
  test_optimizers(kernels);
}

}  // namespace fulltilt
