#include <algorithm>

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

// output = dropout(mask ? x * scale : 0), with a scale for each column and a mask for each row. It also sums x's
// columns.
void test_pointwise(const Kernels& kernels) {
  const Index rows = between(1, 60), columns = one_of({1, 13, 64, 700});
  const Floats x = random_floats(rows * columns), scale = random_floats(columns);
  std::vector<std::uint8_t> mask(rows);
  for (auto& flag : mask) flag = between(0, 3) > 0;
  Floats output = unwritten(x.size()), factors = output, sums = unwritten(columns);
  using enum Opcode;
  const Pointwise p{{{load},
                     {.opcode = load, .operand = 1},
                     {.opcode = load_mask, .operand = 2},
                     {.opcode = dropout, .operand = 3, .first = 0.25},
                     {constant},
                     {multiply, 0, 1},
                     {select, 2, 5, 4},
                     {multiply, 6, 3},
                     {.opcode = store, .a = 7, .operand = 4},
                     {.opcode = store, .a = 3, .operand = 5},
                     {.opcode = sum, .operand = 6, .size = columns}},
                    {rows, columns},
                    {columns, 1, 0, 1, 1, 0, columns, 1, columns, 1, 1, rows, 0, 1},
                    std::vector<Index>(7)};
  const auto at = [](const auto& values) { return reinterpret_cast<std::uintptr_t>(values.data()); };
  const std::vector<std::uintptr_t> operands{at(x),      at(scale),   at(mask), generator(),
                                             at(output), at(factors), at(sums)};
  kernels.pointwise(p, operands);
  Exact exact(x.size()), exact_sums(columns);
  for (Index i = 0; i < rows * columns; ++i) {
    exact[i] = mask[i / columns] * x[i] * scale[i % columns] * factors[i % columns * rows + i / columns];
    exact_sums[i % columns] += x[i];
  }
  require_close(output, exact, "pointwise");
  require_close(sums, exact_sums, "pointwise sums");
  const double dropped = std::ranges::count(factors, 0.f), kept = std::ranges::count(factors, 4.f / 3);
  require(dropped + kept == x.size() && std::abs(dropped - 0.25 * x.size()) < 3 * std::sqrt(x.size()), "dropout");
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
  test_pointwise(kernels);
  test_optimizers(kernels);
}

}  // namespace fulltilt
