// Layer norm and RMS norm, with the residual sum and dropout before them. A row stays in cache, so each direction is
// one pass through memory.
#include "kernels/channel_sums.h"
#include "kernels/operators.h"
#include "kernels/random.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

// The mean of term(offset, lanes) over a row. Long runs are added in double precision.
template <class Term>
FULLTILT_INLINE float mean_of(Index size, Term term) {
  double total = 0;
  Range{0, size}.for_each_block(1024, [&](Range run) FULLTILT_INLINE_LAMBDA {
    Vec sums[2] = {};
    for_each_vector(run.size(), [&](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
      const Vec value = term(run.begin + at, lanes);
      sums[0] = std::exchange(sums[1], sums[0] + (lanes == kLanes ? value : lane_numbers() < lanes ? value : Vec{}));
    });
    total += sum_lanes(sums[0] + sums[1]);
  });
  return static_cast<float>(total / size);
}

FULLTILT_INLINE Vec weighted(Vec value, const float* weight, Index at, int lanes) {
  return weight ? value * load(weight + at, lanes) : value;
}

// Calls visit(offset, lanes, dropout's factors) along a row.
template <class Visit>
FULLTILT_INLINE void for_each_factor(const RowDropout& dropout, Index row, Index size, Visit visit) {
  const DropoutFactor factor(dropout.probability);
  const Index place = dropout.first_place + row / dropout.run_rows * dropout.run_stride + row % dropout.run_rows * size;
  for_each_vector(size, [=, seed = dropout.seed](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
    visit(at, lanes, factor(random_bits(seed, lane_places() + static_cast<std::uint32_t>(place + at))));
  });
}

void add_branch(const RowDropout& dropout, const RowNormTensors& t, Index row, Index size) {
  const float *input = t.input + row * size, *branch = t.branch + row * size;
  const auto add = [=, sum = t.sum + row * size](Index at, int lanes, Vec factor) FULLTILT_INLINE_LAMBDA {
    store(sum + at, load(input + at, lanes) + factor * load(branch + at, lanes), lanes);
  };
  if (dropout.probability > 0) return for_each_factor(dropout, row, size, add);
  for_each_vector(size, [=](Index at, int lanes) { add(at, lanes, splat(1)); });
}

}  // namespace

void row_norm_forward(const RowNorm& norm, const RowDropout& dropout, const RowNormTensors& t) {
  parallel_rows(norm.rows, norm.columns, [&](Range rows) {
    const Index size = norm.columns;
    const float *const weight = t.weight, *const bias = t.bias;
    for (Index row = rows.begin; row < rows.end; ++row) {
      if (t.branch) add_branch(dropout, t, row, size);
      const float* x = t.sum + row * size;
      float* y = t.output + row * size;
      const float mean = norm.centres ? mean_of(size, [=](Index at, int lanes) { return load(x + at, lanes); }) : 0;
      const float variance = mean_of(size, [=](Index at, int lanes) {
        const Vec distance = load(x + at, lanes) - mean;
        return distance * distance;
      });
      const float inverse = 1 / std::sqrt(variance + norm.epsilon);
      t.statistics[2 * row] = mean, t.statistics[2 * row + 1] = inverse;
      for_each_vector(size, [=](Index at, int lanes) {
        const Vec scaled = weighted((load(x + at, lanes) - mean) * inverse, weight, at, lanes);
        store(y + at, bias ? scaled + load(bias + at, lanes) : scaled, lanes);
      });
    }
  });
}

void row_norm_backward(const RowNorm& norm, const RowDropout& dropout, const RowNormTensors& t,
                       const RowNormGradients& g) {
  const Index size = norm.columns;
  const auto add_run = [&, size, weight = t.weight](Index, Range rows, float* of_biases, float* of_weights, SumPair*) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const float *x = t.sum + row * size, *upstream = g.output + row * size;
      const float mean = t.statistics[2 * row], inverse = t.statistics[2 * row + 1];
      const auto normalised = [=](Index at, int lanes) { return (load(x + at, lanes) - mean) * inverse; };
      const auto slope = [=](Index at, int lanes) { return weighted(load(upstream + at, lanes), weight, at, lanes); };
      const float variance_term = mean_of(size, [=](Index at, int lanes) {
        const Vec gradient = load(upstream + at, lanes), product = gradient * normalised(at, lanes);
        add_to(of_biases + at, gradient);
        add_to(of_weights + at, product);
        return weighted(product, weight, at, lanes);
      });
      if (!g.input) continue;
      const float offset = norm.centres ? mean_of(size, slope) : 0;
      const float* const of_sum = g.sum ? g.sum + row * size : nullptr;
      float* const of_input = g.input + row * size;
      for_each_vector(size, [=](Index at, int lanes) {
        const Vec own = (slope(at, lanes) - offset - variance_term * normalised(at, lanes)) * inverse;
        store(of_input + at, of_sum ? own + load(of_sum + at, lanes) : own, lanes);
      });
      if (!g.dropped_branch) continue;
      float* const of_branch = g.dropped_branch + row * size;
      for_each_factor(dropout, row, size, [=](Index at, int lanes, Vec factor) {
        store(of_branch + at, factor * load(of_input + at, lanes), lanes);
      });
    }
  };
  const auto sums = sum_channels(1, norm.rows, size, add_run);
  if (g.bias) std::ranges::transform(sums, g.bias, &SumPair::first);
  if (g.weight) std::ranges::transform(sums, g.weight, &SumPair::second);
}

}  // namespace fulltilt::FULLTILT_ISA
