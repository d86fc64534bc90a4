// Adam and SGD as torch.optim defines them, for all parameters of a group in one pass.
#include "kernels/operators.h"
#include "kernels/simd.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

// Shares the parameters evenly, as if they lay end to end, and calls update(parameter, range of its floats).
template <class Update>
void for_each_share(std::span<const Parameter> parameters, const Update& update) {
  constexpr Index kLine = 16;
  Index lines = 0;
  for (const Parameter& parameter : parameters) lines += ceil_div(parameter.size, kLine);
  parallel_rows(lines, kLine, [&](Range share) {
    for (const Parameter& parameter : parameters) {
      const Range floats{std::max<Index>(share.begin, 0) * kLine, std::min(share.end * kLine, parameter.size)};
      if (floats.size() > 0) update(parameter, floats);
      share = share.shifted(-ceil_div(parameter.size, kLine));
    }
  });
}

// Not simply a product: zero times a weight of minus infinity, as in a mask, would be NaN.
FULLTILT_INLINE Vec decayed(Vec gradient, float decay, Vec value) {
  return decay == 0 ? gradient : gradient + decay * value;
}

}  // namespace

void adam(const Adam& settings, std::span<const Parameter> parameters) {
  for (const Parameter& parameter : parameters) *parameter.steps += 1;
  for_each_share(parameters, [&](const Parameter p, const Range floats) {
    const Adam s = settings;
    const double steps = *p.steps;
    const auto step_size = static_cast<float>(s.rate / (1 - std::pow(s.beta1, steps)));
    const auto unbias = static_cast<float>(1 / std::sqrt(1 - std::pow(s.beta2, steps)));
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
  for_each_share(parameters, [&](const Parameter p, const Range floats) {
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

}  // namespace fulltilt::FULLTILT_ISA
