// Elementary functions to within a few units in the last place, with IEEE's special values. Denormals count as zero.
#pragma once

#include "kernels/simd.h"

namespace fulltilt::FULLTILT_ISA {

// Twice as wide as a register, so it stays inside functions and is never compared.
using Doubles = double __attribute__((vector_size(8 * kLanes)));

constexpr std::int32_t kSignBit = INT32_MIN;
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // the first times an exponent is exact

FULLTILT_INLINE Vec absolute(Vec x) { return as_floats(as_ints(x) & ~kSignBit); }
FULLTILT_INLINE Vec flip_sign(Vec x, Ints by) { return as_floats(as_ints(x) ^ (by & kSignBit)); }
FULLTILT_INLINE Ints shifted_left(Ints x, int bits) {
  return reinterpret_cast<Ints>(reinterpret_cast<Bits>(x) << bits);
}

// first + rest[0] * x + rest[1] * x^2 + ...
template <class... Rest>
FULLTILT_INLINE Vec polynomial(Vec x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return fma(polynomial(x, rest...), x, splat(first));
  }
}

// The nearest whole number to one below 2^22, in both forms.
struct Rounded {
  Vec value;
  Ints integer;

  FULLTILT_INLINE explicit Rounded(Vec x) {
    const Vec rounder = splat(0x1.8p23f), sum = x + rounder;
    value = sum - rounder;
    integer = reinterpret_cast<Ints>(reinterpret_cast<Bits>(sum) - reinterpret_cast<Bits>(rounder));
  }
};

FULLTILT_INLINE Vec floor(Vec x) {
  const Vec size = absolute(x), nearest = flip_sign(size + 0x1p23f - 0x1p23f, as_ints(x));
  const Vec below = nearest > x ? nearest - 1.f : nearest;
  return size < 0x1p23f ? below : x;
}

FULLTILT_INLINE Vec power_of_two(Ints exponent) { return as_floats(shifted_left(exponent + 127, 23)); }

// In two steps, so that it overflows and underflows as it should.
FULLTILT_INLINE Vec scaled(Vec x, Ints exponent) {
  const Ints half = exponent >> 1;
  return x * power_of_two(half) * power_of_two(exponent - half);
}

// Taylor's series, for |r| up to ln(2) / 2.
FULLTILT_INLINE Vec small_expm1(Vec r) {
  return r + r * r * polynomial(r, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
}

FULLTILT_INLINE Vec exp(Vec x) {
  x = minimum(maximum(x, splat(-104)), splat(89));
  const Rounded n(x * 1.44269504f);
  return scaled(1.f + small_expm1(x - n.value * kLn2High - n.value * kLn2Low), n.integer);
}

FULLTILT_INLINE Vec expm1(Vec x) {
  const Vec bounded = minimum(maximum(x, splat(-20)), splat(89));
  const Rounded n(bounded * 1.44269504f);
  const Vec half = power_of_two(n.integer - 1);  // the whole may be 2^128
  const Vec result = 2.f * (half * small_expm1(bounded - n.value * kLn2High - n.value * kLn2Low) + (half - 0.5f));
  return absolute(x) < 1e-10f ? x : result;
}

// A positive x = mantissa * 2^exponent, with the mantissa between sqrt(1/2) and sqrt(2).
struct Split {
  Vec mantissa, exponent;

  FULLTILT_INLINE explicit Split(Vec x) {
    constexpr std::int32_t kRootOfHalf = 0x3f3504f3;
    const Ints above = (as_ints(x) & ~kSignBit) - kRootOfHalf;
    mantissa = as_floats((above & 0x7fffff) + kRootOfHalf);
    exponent = __builtin_convertvector(above >> 23, Vec);
  }
};

// `usual` where x is positive and finite, and elsewhere the logarithm of x.
FULLTILT_INLINE Vec with_ends_of_log(Vec x, Vec usual) {
  usual = x < INFINITY ? usual : x;
  usual = x < 0 ? splat(NAN) : usual;
  return x == 0 ? splat(-INFINITY) : usual;
}

// log(x) + small, by log(1 + f) = 2 atanh(s) with s = f / (2 + f). The series only corrects f, which is exact.
FULLTILT_INLINE Vec log_plus(Vec x, Vec small) {
  const Split split(x);
  const Vec f = split.mantissa - 1.f, s = f / (2.f + f), square = s * s;
  const Vec correction = s * (square * polynomial(square, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9) - f);
  return with_ends_of_log(x, split.exponent * kLn2High + (f + (correction + (split.exponent * kLn2Low + small))));
}

FULLTILT_INLINE Vec log(Vec x) { return log_plus(x, Vec{}); }

FULLTILT_INLINE Vec log1p(Vec x) {
  const Vec sum = 1.f + x, result = log_plus(sum, (x - (sum - 1.f)) / sum);  // with what the sum rounded away
  return sum == 1.f ? x : result;
}

// The exponent multiplies the logarithm's error, so that part is done in doubles.
FULLTILT_INLINE Vec power(Vec x, Vec y) {
  const Vec size = absolute(x);
  const Split split(size);
  const Doubles m = __builtin_convertvector(split.mantissa, Doubles), s = (m - 1) / (m + 1), q = s * s;
  const Doubles series = 1 + q * (1. / 3 + q * (1. / 5 + q * (1. / 7 + q * (1. / 9 + q * (1. / 11)))));
  const Doubles log2 =
      __builtin_convertvector(with_ends_of_log(size, split.exponent), Doubles) + 2.8853900817779268 * s * series;
  const Doubles wanted = __builtin_convertvector(y, Doubles) * log2;
  const Rounded n(minimum(maximum(__builtin_convertvector(wanted, Vec), splat(-160)), splat(160)));
  const Vec r = __builtin_convertvector((wanted - __builtin_convertvector(n.value, Doubles)) * 0.6931471805599453, Vec);
  Vec result = scaled(1.f + small_expm1(minimum(maximum(r, splat(-1)), splat(1))), n.integer);

  const Vec one = splat(1), half = 0.5f * y;
  result = size == 1.f ? (y == y ? one : y) : result;
  const Vec for_whole = floor(half) == half ? result : flip_sign(result, as_ints(x));
  const Vec for_fraction = x < 0 ? (size < INFINITY ? splat(NAN) : result) : result;
  result = floor(y) == y ? for_whole : for_fraction;
  result = x == 1.f ? one : result;
  return y == 0 ? one : result;
}

[[gnu::noinline]] inline Vec sine_by_library(Vec x, Vec result, float from, bool is_cosine) {
  for (int lane = 0; lane < kLanes; ++lane) {
    if (std::abs(x[lane]) > from) result[lane] = is_cosine ? std::cos(x[lane]) : std::sin(x[lane]);
  }
  return result;
}

// Takes whole quarter turns away in doubles, since a float may lie very near one.
template <bool IsCosine>
FULLTILT_INLINE Vec sine(Vec x) {
  constexpr float kLargest = 1e5;
  constexpr double kQuarterHigh = 0x1.921fb544p0, kQuarterLow = 0x1.0b4611a626331p-34;
  const Vec size = absolute(x);
  const Rounded n(size * 0.636619772f);
  const Doubles turns = __builtin_convertvector(n.value, Doubles);
  const Doubles rest = __builtin_convertvector(size, Doubles) - turns * kQuarterHigh - turns * kQuarterLow;
  const Vec r = __builtin_convertvector(rest, Vec), square = r * r;
  const Vec odd = r + r * square * polynomial(square, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880);
  const Vec even = polynomial(square, 1, -1.f / 2, 1.f / 24, -1.f / 720, 1.f / 40320, -1.f / 3628800);
  const Ints quarter = (n.integer & 3) + int{IsCosine};
  const Vec result =
      flip_sign((quarter & 1) == 0 ? odd : even, shifted_left(quarter, 30) ^ (IsCosine ? Ints{} : as_ints(x)));
  return largest_lane(maximum(Vec{}, size)) > kLargest ? sine_by_library(x, result, kLargest, IsCosine) : result;
}

FULLTILT_INLINE Vec sin(Vec x) { return sine<false>(x); }
FULLTILT_INLINE Vec cos(Vec x) { return sine<true>(x); }

// Minimax fits of erf(x) / x - 1 up to 1, and of log(1 - erf(x)) from there to 4, where erf rounds to 1.
FULLTILT_INLINE Vec erf(Vec x) {
  const Vec size = minimum(absolute(x), splat(4));
  const Vec inner = size * (1.f + polynomial(size * size, 0.128379166f, -0.376126258f, 0.112835851f, -0.0268538104f,
                                             0.00518832413f, -0.000801015736f, 7.85372471e-05f));
  const Vec outer = 1.f - exp(polynomial(size - 1.f, -1.84960552f, -2.63896615f, -0.843127475f, -0.0414588412f,
                                         0.00981102377f, -0.0017607727f, 0.000166749991f));
  return flip_sign(size < 1.f ? inner : outer, as_ints(x));
}

}  // namespace fulltilt::FULLTILT_ISA
