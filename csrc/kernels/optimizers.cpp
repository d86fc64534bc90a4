// Adam, SGD and gradient clipping as PyTorch defines them, for all parameters of a group in one pass.
#include "kernels/operators.h"
#include "kernels/simd.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

constexpr Index kLine = 16, kShardBlock = 16 * kLine;

// Shares the parameters evenly among tasks, as if they lay end to end.
class Shares {
 public:
  explicit Shares(std::span<const Parameter> parameters) : parameters_(parameters) {
    for (const Parameter& parameter : parameters) lines_ += ceil_div(parameter.size, kLine);
    count = tasks_for_pass(lines_ * kLine);
  }

  // Calls visit(parameter, range of its floats) for one task's share.
  template <class Visit>
  void for_each(Index part, Visit visit) const {
    Range share = share_of(lines_, part, count);
    for (const Parameter& parameter : parameters_) {
      const Range floats{std::max<Index>(share.begin, 0) * kLine, std::min(share.end * kLine, parameter.size)};
      if (floats.size() > 0) visit(parameter, floats);
      share = share.shifted(-ceil_div(parameter.size, kLine));
    }
  }

  Index count;

 private:
  std::span<const Parameter> parameters_;
  Index lines_ = 0;
};

template <class Update>
void for_each_share(std::span<const Parameter> parameters, const Update& update) {
  const Shares shares(parameters);
  run_tasks(shares.count, [&](Index part) { shares.for_each(part, update); });
}

// A shard is added up, updated and passed on in blocks that stay in the cache, so that memory is crossed only once.
template <class Update>
void update_each_share(std::span<const Parameter> parameters, const Update& update) {
  for_each_share(parameters, [&](const Parameter& p, const Range floats) {
    if (!p.shared_values) return update(p, floats);
    floats.for_each_block(kShardBlock, [&](const Range block) {
      float* const total = p.gradient + block.begin;
      for (const float* const other : p.other_gradients) {
        for_each_vector(block.size(), [&](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
          store(total + at, load(total + at, lanes) + load(other + block.begin + at, lanes), lanes);
        });
      }
      update(p, block);
      for_each_vector(block.size(), [&](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
        store(p.shared_values + block.begin + at, load(p.values + block.begin + at, lanes), lanes);
      });
    });
  });
}

// Adam's corrections for its averages' start at zero.
struct Corrections {
  float steps, step_size, unbias;

  Corrections(const Adam& s, float steps)
      : steps(steps),
        step_size(static_cast<float>(s.rate / (1 - std::pow(s.beta1, double{steps})))),
        unbias(static_cast<float>(1 / std::sqrt(1 - std::pow(s.beta2, double{steps})))) {}
};

double sum_of_squares(const float* values, Index size) {
  double total = 0;
  Range{0, size}.for_each_block(256 * kLanes, [&](Range run) {
    Vec sums[4]{};
    for (; run.size() >= 4 * kLanes; run.begin += 4 * kLanes) {
      FULLTILT_UNROLL
      for (int v = 0; v < 4; ++v) {
        const Vec value = load(values + run.begin + v * kLanes);
        sums[v] += value * value;
      }
    }
    for_each_vector(run.size(), [&](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
      const Vec value = load(values + run.begin + at, lanes);
      sums[0] += value * value;
    });
    total += sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
  });
  return total;
}

// Not simply a product: zero times a weight of minus infinity, as in a mask, would be NaN.
FULLTILT_INLINE Vec decayed(Vec gradient, float decay, Vec value) {
  return decay == 0 ? gradient : gradient + decay * value;
}

}  // namespace

void adam(const Adam& settings, std::span<const Parameter> parameters) {
  for (const Parameter& parameter : parameters) *parameter.steps += 1;
  if (parameters.empty()) return;
  const Corrections usual(settings, *parameters[0].steps);  // nearly always, all have taken as many steps
  update_each_share(parameters, [&](const Parameter p, const Range floats) {
    const Adam s = settings;
    const Corrections own = *p.steps == usual.steps ? usual : Corrections(s, *p.steps);
    const float step_size = own.step_size, unbias = own.unbias;
    const auto shrink = static_cast<float>(s.decoupled_decay ? 1 - s.rate * s.weight_decay : 1);
    const auto decay = static_cast<float>(s.decoupled_decay ? 0 : s.weight_decay);
    const auto fresh1 = static_cast<float>(1 - s.beta1), fresh2 = static_cast<float>(1 - s.beta2);
    const auto beta2 = static_cast<float>(s.beta2), epsilon = static_cast<float>(s.epsilon);
    const float sign = s.maximize ? -1 : 1;
    for_each_vector(floats.size(), [&](Index offset, int lanes) {
      const Index at = floats.begin + offset;
      const Vec value = load(p.values + at, lanes), old_momentum = load(p.momentum + at, lanes);
      const Vec gradient = decayed(sign * load(p.gradient + at, lanes), decay, value);
      const Vec momentum = old_momentum + fresh1 * (gradient - old_momentum);
      Vec variance = beta2 * load(p.variance + at, lanes) + fresh2 * gradient * gradient;
      store(p.momentum + at, momentum, lanes);
      store(p.variance + at, variance, lanes);
      if (p.largest_variance) {
        const Vec largest = load(p.largest_variance + at, lanes);
        variance = largest > variance ? largest : variance;
        store(p.largest_variance + at, variance, lanes);
      }
      store(p.values + at, shrink * value - step_size * momentum / (sqrt(variance) * unbias + epsilon), lanes);
    });
  });
}

void sgd(const Sgd& settings, std::span<const Parameter> parameters) {
  update_each_share(parameters, [&](const Parameter p, const Range floats) {
    const auto rate = static_cast<float>(settings.rate), decay = static_cast<float>(settings.weight_decay);
    const auto kept = static_cast<float>(settings.momentum), fresh = static_cast<float>(1 - settings.dampening);
    const float sign = settings.maximize ? -1 : 1;
    const bool nesterov = settings.nesterov;
    for_each_vector(floats.size(), [&](Index offset, int lanes) {
      const Index at = floats.begin + offset;
      const Vec value = load(p.values + at, lanes);
      Vec step = decayed(sign * load(p.gradient + at, lanes), decay, value);
      if (p.momentum) {
        const Vec momentum = kept * load(p.momentum + at, lanes) + fresh * step;
        store(p.momentum + at, momentum, lanes);
        step = nesterov ? step + kept * momentum : momentum;
      }
      store(p.values + at, value - rate * step, lanes);
    });
  });
}

double clip(double largest_norm, std::span<const Parameter> parameters) {
  const Shares shares(parameters);
  double total = 0;
  std::vector<double> others(shares.count - 1);
  run_tasks(shares.count, [&](Index part) {
    double sum = 0;
    shares.for_each(part, [&](const Parameter& p, Range floats) {
      sum += sum_of_squares(p.gradient + floats.begin, floats.size());
    });
    (part == 0 ? total : others[part - 1]) = sum;
  });
  for (const double sum : others) total += sum;
  const auto factor = static_cast<float>(largest_norm / (std::sqrt(total) + 1e-6));
  if (factor >= 1) return std::sqrt(total);
  for_each_share(parameters, [=](const Parameter& p, Range floats) {
    float* const gradient = p.gradient + floats.begin;
    for_each_vector(floats.size(), [=](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
      store(gradient + at, factor * load(gradient + at, lanes), lanes);
    });
  });
  return std::sqrt(total);
}

}  // namespace fulltilt::FULLTILT_ISA
