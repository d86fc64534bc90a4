// Activation functions and their slopes. NaN passes through as it does in PyTorch.
#pragma once

#include "kernels/simd.h"

namespace fulltilt::FULLTILT_ISA {

// A bound that is NaN has no effect.
FULLTILT_INLINE Vec clamp(Vec x, float low, float high) { return minimum(maximum(x, splat(low)), splat(high)); }

// exp(x) = power * (1 + fraction), kept apart so that exp(x) - 1 stays accurate near zero.
struct Exponential {
  Vec power, fraction;

  FULLTILT_INLINE explicit Exponential(Vec x) {
    constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves the biased exponent in the lowest bits
    x = clamp(x, -88.f, 88.f);
    const Vec rounded = x * 1.44269504f + kRounder, exponent = rounded - kRounder;
    const Vec r = x - exponent * 0.693359375f + exponent * 2.12194440e-4f;  // ln 2 in two parts
    power = as_floats((as_ints(rounded) & 0xff) << 23);
    fraction =
        r + r * r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040))))));
  }
  FULLTILT_INLINE Vec value() const { return power * fraction + power; }
  FULLTILT_INLINE Vec minus_one() const { return power * fraction + (power - 1.f); }
};

// 2 to the power x, for x up to 127. Minus infinity gives exactly zero. The error is below 3e-7.
FULLTILT_INLINE Vec exp2(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;
  x = maximum(x, splat(-127.f));
  const Vec rounded = x + kRounder, r = x - (rounded - kRounder);
  const Vec fraction = 0.69314698f + r * (0.24022242f + r * (0.05550734f + r * (0.00967151f + r * 0.00132647f)));
  return reinterpret_cast<Vec>(reinterpret_cast<Bits>(rounded) << 23) * (1.f + r * fraction);
}

constexpr float kLog2E = 1.44269504f;

// As in a softmax, where nothing is above zero.
FULLTILT_INLINE Vec exp_of_negative(Vec x) { return exp2(x * kLog2E); }

FULLTILT_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp2(minimum(x * -kLog2E, splat(127.f)))); }

FULLTILT_INLINE Vec tanh(Vec x) {
  const Vec grown = Exponential(2.f * clamp(x, -10.f, 10.f)).minus_one();
  return grown / (grown + 2.f);
}

// The standard normal distribution, by formula 26.2.17 of Abramowitz and Stegun (error below 7.5e-8).
struct Normal {
  Vec density, cumulative;

  FULLTILT_INLINE explicit Normal(Vec x) : density(0.39894228f * exp2(x * x * (-0.5f * kLog2E))) {
    const Vec t = 1.f / (1.f + 0.2316419f * (x < 0 ? -x : x));
    const Vec beyond =
        density * t * (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    cumulative = x < 0 ? beyond : 1.f - beyond;
  }
};

// GELU's tanh approximation is x * sigmoid(x * (kGeluLinear + kGeluCubic * x^2)).
constexpr float kGeluLinear = 1.59576912f, kGeluCubic = kGeluLinear * 0.044715f;

// Loops are compiled once for the clamps, which are nearly free, and once for all other kinds.
struct Clamp {
  float low, high;

  FULLTILT_INLINE Vec operator()(Vec x) const { return clamp(x, low, high); }
  FULLTILT_INLINE Vec backward(Vec x, Vec upstream) const {
    upstream = x <= low ? Vec{} : upstream;
    return x >= high ? Vec{} : upstream;
  }
  FULLTILT_INLINE Vec backward_from_output(Vec y, Vec upstream) const { return backward(y, upstream); }
};

struct AnyActivation {
  ActivationKind kind;
  float parameter;

  FULLTILT_INLINE Vec operator()(Vec x) const {
    switch (kind) {
      case ActivationKind::leaky_relu:
        return x > 0 ? x : parameter * x;
      case ActivationKind::elu:
        return x > 0 ? x : parameter * Exponential(x).minus_one();
      case ActivationKind::tanh:
        return tanh(x);
      case ActivationKind::sigmoid:
        return sigmoid(x);
      case ActivationKind::silu:
        return x * sigmoid(x);
      case ActivationKind::gelu:
        return x * Normal(x).cumulative;
      case ActivationKind::gelu_tanh:
        return x * sigmoid(x * (kGeluLinear + kGeluCubic * x * x));
      default:
        return x * clamp(x + 3.f, 0, 6) * (1.f / 6);
    }
  }

  FULLTILT_INLINE Vec backward(Vec x, Vec upstream) const {
    switch (kind) {
      case ActivationKind::leaky_relu:
        return x > 0 ? upstream : parameter * upstream;
      case ActivationKind::elu:
        return x > 0 ? upstream : parameter * Exponential(x).value() * upstream;
      case ActivationKind::tanh:
        return backward_from_output(tanh(x), upstream);
      case ActivationKind::sigmoid:
        return backward_from_output(sigmoid(x), upstream);
      case ActivationKind::silu: {
        const Vec gate = sigmoid(x);
        return gate * (1.f + x * (1.f - gate)) * upstream;
      }
      case ActivationKind::gelu: {
        const Normal normal(x);
        return (normal.cumulative + x * normal.density) * upstream;
      }
      case ActivationKind::gelu_tanh: {
        const Vec gate = sigmoid(x * (kGeluLinear + kGeluCubic * x * x));
        return gate * (1.f + x * (1.f - gate) * (kGeluLinear + 3 * kGeluCubic * x * x)) * upstream;
      }
      default:
        return x <= -3.f ? Vec{} : x >= 3.f ? upstream : (x * (1.f / 3) + 0.5f) * upstream;
    }
  }

  // Only for the kinds that rise throughout: leaky ReLU and ELU with a positive parameter, tanh and sigmoid.
  FULLTILT_INLINE Vec backward_from_output(Vec y, Vec upstream) const {
    switch (kind) {
      case ActivationKind::leaky_relu:
        return y > 0 ? upstream : parameter * upstream;
      case ActivationKind::elu:
        return y > 0 ? upstream : (y + parameter) * upstream;
      case ActivationKind::tanh:
        return (1.f - y * y) * upstream;
      default:
        return y * (1.f - y) * upstream;
    }
  }
};

// Over a run of floats that is in cache. The result may take the place of an argument.
void activate(const Activation&, const float* x, float* result, Index size);
void activate_backward(const Activation&, const float* x, const float* upstream, float* result, Index size);

template <class Use>
void with_activation(const Activation& activation, Use use) {
  activation.kind == ActivationKind::clamp ? use(Clamp{activation.first, activation.second})
                                           : use(AnyActivation{activation.kind, activation.first});
}

}  // namespace fulltilt::FULLTILT_ISA
