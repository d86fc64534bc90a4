// Matrix products, extremes, softmax and indexing.
#include "guarded.h"

namespace fulltilt {
namespace {

// A batch of matrices in some layout, with NaN in its gaps.
struct RandomMatrices {
  Index outer_stride, inner_stride, row_stride, column_stride;
  Guarded<float> values;

  RandomMatrices(Index outer, Index inner, Index rows, Index columns) : values(lay_out(outer, inner, rows, columns)) {}

  Matrices view() const { return {values.data(), outer_stride, inner_stride, row_stride, column_stride}; }
  Index place(Index o, Index i, Index row, Index column) const {
    return o * outer_stride + i * inner_stride + row * row_stride + column * column_stride;
  }

  Floats lay_out(Index outer, Index inner, Index rows, Index columns) {
    std::vector<std::pair<Index*, Index>> dims{
        {&column_stride, columns}, {&row_stride, rows}, {&inner_stride, inner}, {&outer_stride, outer}};
    if (between(0, 1)) std::swap(dims[0], dims[1]);
    if (between(0, 5) == 0) std::ranges::shuffle(dims, generator);
    Index size = 1;
    for (const auto& [stride, length] : dims) {
      const bool repeats = between(0, stride == &row_stride || stride == &column_stride ? 15 : 2) == 0;
      *stride = repeats ? 0 : size + (between(0, 7) == 0);
      size = std::max(size, *stride * length);
    }
    Floats stored = unwritten(place(outer - 1, inner - 1, rows - 1, columns - 1) + 1);
    const Floats drawn = random_floats(outer * inner * rows * columns);
    for (Index n = 0; n < std::ssize(drawn); ++n) {
      stored[place(n / columns / rows / inner, n / columns / rows % inner, n / columns % rows, n % columns)] = drawn[n];
    }
    return stored;
  }
};

void test_products(const Kernels& kernels) {
  Index sizes[3], room = one_of({20'000, 200'000, 1'500'000});
  const Index outer = one_of({1, 1, 1, 3}), inner = one_of({1, 1, 2, 5});
  room /= outer * inner;
  for (Index& size : sizes) {
    size = std::min(room, one_of({1, 1, 2, 4, 10, 16, 32, 64, 256, between(1, 70), between(1, 700), between(1, 9000)}));
    room /= size;
  }
  std::ranges::shuffle(sizes, generator);
  const auto [rows, columns, depth] = sizes;
  const RandomMatrices left(outer, inner, rows, depth), right(outer, inner, depth, columns);
  const Guarded bias(random_floats(columns)), out(unwritten(outer * inner * rows * columns));
  const bool has_bias = between(0, 1);
  kernels.multiply_matrices(
      {outer, inner, rows, columns, depth, left.view(), right.view(), has_bias ? bias.data() : nullptr}, out.data());
  for (Index n = 0; n < outer * inner; ++n) {
    for (Index cell = 0; cell < rows * columns; ++cell) {
      const float* a = &left.values[left.place(n / inner, n % inner, cell / columns, 0)];
      const float* b = &right.values[right.place(n / inner, n % inner, 0, cell % columns)];
      double sum = has_bias ? bias[cell % columns] : 0, scale = std::abs(sum);
      for (Index k = 0; k < depth; ++k) {
        const double product = double{a[k * left.column_stride]} * b[k * right.row_stride];
        sum += product, scale += std::abs(product);
      }
      if (std::abs(out[n * rows * columns + cell] - sum) <= 1e-5 * scale) continue;
      require(false, "product " + std::to_string(rows) + "x" + std::to_string(depth) + "x" + std::to_string(columns));
    }
  }
}

Along random_along() {
  const Index length = one_of({1, 4, 10, 16, 17, 64, between(1, 300), between(1, 3000), between(1, 70'000)});
  const Index inner = std::min(one_of({1, 1, 1, 3, 16, between(1, 600)}), 100'000 / length);
  return {std::min(one_of({1, 2, between(1, 70)}), 100'000 / length / inner), length, inner};
}

// Few values, so that there are ties.
Floats with_special_values(Index size, Index run) {
  Floats values(size);
  const Index range = one_of({0, 3, 1000});
  const float scale = one_of({1, 30}) / (range + 1.f), common = between(0, 7) ? 0 : one_of({-1, -1, 1}) * INFINITY;
  for (float& value : values) value = between(-range, range) * scale + common;
  for (Index left = one_of({0, 1, 2}) * size / run; left > 0; --left) {
    values[between(0, size - 1)] = between(0, 3) ? one_of({-1, -1, 1}) * INFINITY : NAN;
  }
  return values;
}

void test_extreme(const Kernels& kernels) {
  const Along along = random_along();
  const auto [outer, length, inner] = along;
  const Guarded source(with_special_values(outer * length * inner, length)), values(Floats(outer * inner, 77));
  const Guarded places(std::vector<Index>(outer * inner, -1));
  const bool largest = between(0, 1), wants_places = between(0, 3);
  kernels.extreme(along, largest, source.data(), values.data(), wants_places ? places.data() : nullptr);
  for (Index n = 0; n < outer * inner; ++n) {
    const float* run = &source[n / inner * length * inner + n % inner];
    Index best = 0;
    for (Index i = 1; i < length && !std::isnan(run[best * inner]); ++i) {
      if (!(largest ? run[i * inner] <= run[best * inner] : run[i * inner] >= run[best * inner])) best = i;
    }
    if (!is_same(values[n], run[best * inner]) || (wants_places && places[n] != best)) require(false, "extreme");
  }
}

void test_softmax(const Kernels& kernels) {
  const auto [rows, columns, unused] = random_along();
  const Guarded source(with_special_values(rows * columns, 2 * columns)), result(Floats(rows * columns, 77));
  const bool takes_log = between(0, 1);
  kernels.softmax(rows, columns, takes_log, source.data(), result.data());
  for (Index row = 0; row < rows; ++row) {
    const std::span<float> x = source.subspan(row * columns, columns);
    const double largest = *std::ranges::max_element(x);
    double sum = 0;
    for (const float value : x) sum += std::exp(value - largest);
    for (Index c = 0; c < columns; ++c) {
      const double logarithm = x[c] - largest - std::log(sum), exact = takes_log ? logarithm : std::exp(logarithm);
      const double found = result[row * columns + c],
                   tolerance = (2e-6 - 2e-7 * logarithm * !takes_log) * std::abs(exact) + 1e-6 * takes_log;
      if (!is_same(found, exact) && !(std::abs(found - exact) <= tolerance && std::isfinite(exact))) {
        require(false, "softmax of " + std::to_string(columns));
      }
    }
  }
}

void test_indexing(const Kernels& kernels) {
  const Along along = random_along();
  const auto [outer, length, inner] = along;
  const Index picks = std::min(one_of({0, 1, between(1, 40), between(1, 3000)}), 100'000 / outer / inner);
  const Index inner_stride = one_of({0, 0, 1}), pick_stride = (inner_stride ? inner : 1) * one_of({0, 1, 1, 1, 2});
  const Index outer_stride = between(0, 1) * (picks * pick_stride + inner), ignored = one_of({0, -1, INT64_MIN});
  std::vector<Index> drawn(
      picks ? (outer - 1) * outer_stride + (picks - 1) * pick_stride + (inner - 1) * inner_stride + 1 : 0);
  for (Index& index : drawn) index = between(0, 50) ? between(-length - 1, length) : one_of({INT64_MIN, INT64_MAX});
  const Guarded indices(drawn);
  const Indexing indexing{along, picks, ignored, indices.data(), outer_stride, pick_stride, inner_stride};
  const Guarded source(random_floats(outer * length * inner)), addends(random_floats(outer * picks * inner));
  const bool has_base = between(0, 1), is_in_place = has_base && between(0, 1);
  const Guarded picked(unwritten(addends.size())), sum(is_in_place ? source.copy() : unwritten(source.size()));
  Floats exact_picked(picked.size()), exact_sum = has_base ? source.copy() : Floats(source.size());
  for (Index n = 0; n < std::ssize(picked); ++n) {
    const Index o = n / inner / picks, i = n % inner;
    const Index index = indices[o * outer_stride + n / inner % picks * pick_stride + i * inner_stride];
    if (index == ignored || index < -length || index >= length) continue;
    const Index place = (o * length + (index + length) % length) * inner + i;
    exact_picked[n] = source[place], exact_sum[place] += addends[n];
  }
  kernels.gather(indexing, source.data(), picked.data());
  require(picked.copy() == exact_picked, "gather");
  kernels.scatter_add(indexing,
                      is_in_place ? sum.data()
                      : has_base  ? source.data()
                                  : nullptr,
                      addends.data(), sum.data());
  require(sum.copy() == exact_sum, "scatter, with the bits of adding in order");
}

}  // namespace

void test_primitives(const Kernels& kernels) {
  for (int i = 0; i < 3; ++i) test_products(kernels);
  test_extreme(kernels);
  test_softmax(kernels);
  test_indexing(kernels);
}

}  // namespace fulltilt
