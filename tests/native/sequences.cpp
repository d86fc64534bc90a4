// Attention, recurrence, row norms and cross-entropy. A gradient is held to the slope of the plain definition.
#include <algorithm>
#include <functional>
#include <numeric>

#include "check.h"

namespace fulltilt {
namespace {

using Function = std::function<Exact(const Exact&)>;

Exact exactly(const Floats& values) { return {values.begin(), values.end()}; }

// Along one random direction.
void require_gradient(const Function& function, const Floats& x, const Floats& upstream, const Floats& gradient,
                      const std::string& what) {
  constexpr double kStep = 1e-6;
  const Floats direction = random_floats(x.size());
  Exact above = exactly(x), below = above;
  double found = 0, size = 1, slope = 0;
  for (std::size_t i = 0; i < x.size(); ++i) {
    above[i] += kStep * direction[i], below[i] -= kStep * direction[i];
    found += double{gradient[i]} * direction[i], size += std::abs(gradient[i] * direction[i]);
  }
  above = function(above), below = function(below);
  for (std::size_t i = 0; i < upstream.size(); ++i) slope += upstream[i] * (above[i] - below[i]) / (2 * kStep);
  require(std::abs(found - slope) <= 1e-4 * size, what);
}

void test_attention(const Kernels& kernels) {
  const Index heads = between(1, 2), queries = one_of({1, 7, 50}), keys = one_of({1, 19, 270}), depth = one_of({3, 16});
  Attention a{1, heads, 1, queries, keys, depth, depth, 0.2f, -30.f, between(0, 1) == 1, true, true, 0, 0, 0};
  // The queries, then the keys, then the values.
  const Index key_at = heads * queries * depth, value_at = key_at + keys * depth;
  const Floats x = random_floats(value_at + keys * depth), upstream = random_floats(key_at);
  std::vector<std::uint8_t> mask(keys);
  for (Index key = 1; key < keys; ++key) mask[key] = between(0, 3) == 0;
  const Function plain = [&](const Exact& v) {
    Exact output(key_at);
    for (Index row = 0; row < heads * queries; ++row) {
      Exact weights(a.causal ? std::min(keys, row % queries + 1) : keys);
      for (Index key = 0; key < std::ssize(weights); ++key) {
        const double score =
            std::inner_product(&v[row * depth], &v[row * depth] + depth, &v[key_at + key * depth], 0.0);
        weights[key] = std::exp(mask[key] ? a.fill : a.scale * score);
      }
      const double total = std::reduce(weights.begin(), weights.end());
      for (Index i = 0; i < std::ssize(weights) * depth; ++i)
        output[row * depth + i % depth] += weights[i / depth] / total * v[value_at + i];
    }
    return output;
  };
  Floats output = unwritten(key_at), statistics = unwritten(2 * heads * queries), gradient = unwritten(x.size());
  const auto rows = [&]<class Value>(Value* data) { return Rows<Value>{data, 0, queries * depth, depth}; };
  const AttentionTensors t{rows(&x[0]),      rows(&x[key_at]), rows(&x[value_at]), {}, {mask.data(), 0, 0, 0},
                           rows(&output[0]), &statistics[0]};
  a.multiplier = between(0, 1) ? Multiplier::floats : Multiplier::pytorch;
  kernels.attention_forward(a, t);
  require_close(output, plain(exactly(x)), "attention");
  const AttentionGradients g{
      rows(&upstream[0]), rows(&gradient[0]), rows(&gradient[key_at]), rows(&gradient[value_at]), {}};
  kernels.attention_backward(a, t, g);
  require_gradient(plain, x, upstream, gradient, "attention's gradient");

  const Floats in_floats = gradient;
  a.multiplier = Multiplier::integers;
  kernels.attention_forward(a, t);
  require_near(output, plain(exactly(x)), 3e-3, "attention");
  kernels.attention_backward(a, t, g);
  require_near(gradient, in_floats, 3e-3, "attention's gradient");
}

void test_recurrence(const Kernels& kernels) {
  const auto cell = static_cast<Cell>(one_of({0, 2, 3}));
  const Index size = one_of({1, 5, 19, 147}), width = size * (cell == Cell::lstm ? 4 : cell == Cell::gru ? 3 : 1);
  std::vector<Index> batch_sizes(between(1, 4));
  for (Index& count : batch_sizes) count = between(1, 10);
  std::ranges::sort(batch_sizes, std::greater{});
  const Index rows = std::reduce(batch_sizes.begin(), batch_sizes.end()), states = batch_sizes[0] * size;
  const Floats x = random_floats(rows * width), upstream = random_floats(rows * size);
  Floats weight = random_floats(width * size);
  for (float& value : weight) value /= size;
  const Function plain = [&](const Exact& in) {
    const auto sigmoid = [](double value) { return 1 / (1 + std::exp(-value)); };
    Exact output, hidden(states), memory(states), product(width);
    for (const Index count : batch_sizes) {
      for (Index sample = 0; sample < count; ++sample) {
        double *h = &hidden[sample * size], *c = &memory[sample * size];
        const double* given = &in[output.size() / size * width];
        for (Index i = 0; i < width; ++i) product[i] = std::inner_product(h, h + size, &weight[i * size], 0.0);
        for (Index i = 0; i < size; ++i) {
          const auto gate = [&](int k) { return given[k * size + i] + product[k * size + i]; };
          if (cell == Cell::lstm) {
            c[i] = sigmoid(gate(1)) * c[i] + sigmoid(gate(0)) * std::tanh(gate(2));
            h[i] = sigmoid(gate(3)) * std::tanh(c[i]);
          } else if (cell == Cell::gru) {
            h[i] = std::lerp(std::tanh(given[2 * size + i] + sigmoid(gate(0)) * product[2 * size + i]), h[i],
                             sigmoid(gate(1)));
          } else {
            h[i] = std::tanh(gate(0));
          }
          output.push_back(h[i]);
        }
      }
    }
    return output;
  };
  Floats gates = x, kept = unwritten(rows * size), previous = kept, output = kept, hidden(states), memory(states);
  Recurrence r{
      cell, size, 1, batch_sizes, between(0, 1) ? Multiplier::floats : Multiplier::pytorch, one_of({100, 100'000})};
  const RecurrenceTensors t{&gates[0], &kept[0], &previous[0], &hidden[0], &memory[0], &weight[0], nullptr};
  kernels.recurrence_forward(r, {&t, 1}, &output[0]);
  require_close(output, plain(exactly(x)), "recurrence");
  Floats of_gates = unwritten(x.size()), of_products = of_gates, of_hidden(states), of_memory(states);
  const RecurrenceGradients g{&of_gates[0], cell == Cell::gru ? &of_products[0] : &of_gates[0], &of_hidden[0],
                              &of_memory[0]};
  kernels.recurrence_backward(r, {&t, 1}, {&g, 1}, &upstream[0]);
  require_gradient(plain, x, upstream, of_gates, "recurrence's gradient");

  const Floats in_floats = of_gates;
  r.multiplier = Multiplier::integers;
  std::ranges::copy(x, gates.begin());
  for (Floats* state : {&hidden, &memory, &of_hidden, &of_memory}) std::ranges::fill(*state, 0.f);
  kernels.recurrence_forward(r, {&t, 1}, &output[0]);
  require_near(output, plain(exactly(x)), 3e-3, "recurrence");
  kernels.recurrence_backward(r, {&t, 1}, {&g, 1}, &upstream[0]);
  require_near(of_gates, in_floats, 3e-3, "recurrence's gradient");
}

void test_rows(const Kernels& kernels) {
  const Index rows = between(1, 9), size = one_of({3, 21, 1100});
  const RowNorm norm{rows, size, 0.1f, between(0, 1) == 1};
  const Floats x = random_floats(rows * size), weight = random_floats(size), upstream = random_floats(rows * size);
  const Function normalise = [&](Exact v) {
    for (double* row = v.data(); row < v.data() + v.size(); row += size) {
      const double mean = norm.centres ? std::reduce(row, row + size) / size : 0;
      const double variance = std::inner_product(row, row + size, row, 0.0) / size - mean * mean;
      for (Index i = 0; i < size; ++i) row[i] = (row[i] - mean) / std::sqrt(variance + norm.epsilon) * weight[i];
    }
    return v;
  };
  Floats output = unwritten(x.size()), statistics = unwritten(2 * rows), gradient = output, of_weight = unwritten(size);
  const Floats zeros(x.size());
  Floats sum = output, of_branch = output;
  const RowDropout dropout{0.5, 1, 0, rows, 0};
  const RowNormTensors tensors{&x[0], &zeros[0], &weight[0], nullptr, &sum[0], &output[0], &statistics[0]};
  kernels.row_norm_forward(norm, dropout, tensors);
  require_close(output, normalise(exactly(x)), "row norm");
  kernels.row_norm_backward(norm, dropout, tensors,
                            {&upstream[0], &zeros[0], &gradient[0], &of_weight[0], nullptr, &of_branch[0]});
  require(std::ranges::equal(gradient, of_branch, [](float a, float b) { return b == 0 || b == 2 * a; }),
          "a branch's gradient is neither dropped nor scaled up");
  require_gradient(normalise, x, upstream, gradient, "row norm's gradient");

  std::vector<Index> targets(rows);
  for (Index& target : targets) target = between(0, size - 1);
  const Function lose = [&](const Exact& v) {
    Exact losses(rows);
    for (Index i = 0; i < rows * size; ++i) losses[i / size] += std::exp(v[i]);
    for (Index row = 0; row < rows; ++row) losses[row] = std::log(losses[row]) - v[row * size + targets[row]];
    return losses;
  };
  const Floats of_losses = random_floats(rows);
  Floats losses = unwritten(rows);
  kernels.cross_entropy_forward({rows, size, -100, 0}, &x[0], &targets[0], &losses[0], &statistics[0]);
  require_close(losses, lose(exactly(x)), "cross-entropy");
  kernels.cross_entropy_backward({rows, size, -100, 0}, &x[0], &targets[0], &statistics[0], &of_losses[0],
                                 &gradient[0]);
  require_gradient(lose, x, of_losses, gradient, "cross-entropy's gradient");
}

}  // namespace

void test_sequences(const Kernels& kernels) {
  test_attention(kernels);
  test_recurrence(kernels);
  test_rows(kernels);
}

}  // namespace fulltilt
