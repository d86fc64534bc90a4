// Converts to and from floats of 16 bits. It uses integers alone, so every compiler and processor gives the same bits.
#pragma once

#include <stdint.h>

#include <limits>
#include <type_traits>

#include "maths.h"

namespace fulltilt {

enum class Rounding { kNearest, kToZero, kUp, kDown };

template <int kExponentBits>
struct Format {
  static constexpr int kFractionBits = 15 - kExponentBits, kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr uint16_t kSign = 0x8000, kNan = 0x7fff, kInfinity = kNan >> kFractionBits << kFractionBits;

  static float widen(uint16_t bits) {
    if constexpr (kExponentBits == 8) return reinterpret<float>(uint32_t(bits) << 16);
    const uint32_t magnitude = bits & ~kSign, moved = magnitude << (23 - kFractionBits);
    const uint32_t subnormal = reinterpret<uint32_t>(float(int(magnitude)) * 0x1p-24f);
    const uint32_t normal = magnitude >= kInfinity ? moved | 0x7f800000 : moved + ((127 - kBias) << 23);
    return reinterpret<float>(uint32_t(bits & kSign) << 16 | (magnitude >> kFractionBits ? normal : subnormal));
  }

  template <class From>
  static uint16_t narrow(From value, Rounding rounding = Rounding::kNearest) {
    if constexpr (std::is_same_v<From, float> || std::is_same_v<From, double>) {
      return narrow_float(value, rounding);
    } else if constexpr (std::is_integral_v<From> && sizeof(From) == 8) {
      // A double would round it a first time. One bit that stands for all the low ones cannot make or break a tie.
      uint64_t magnitude = value < 0 ? -uint64_t(value) : value;
      if (magnitude >> 53) magnitude = (magnitude | ((magnitude & 0x7ff) + 0x7ff)) & ~uint64_t(0x7ff);
      return narrow_float(value < 0 ? -double(magnitude) : double(magnitude), rounding);
    } else {
      return narrow_float(double(value), rounding);
    }
  }

  template <class From>
  static uint16_t narrow_float(From value, Rounding rounding) {
    using Bits = std::conditional_t<sizeof(From) == 4, uint32_t, uint64_t>;
    constexpr int kWideFraction = std::numeric_limits<From>::digits - 1;
    constexpr int kWideBias = std::numeric_limits<From>::max_exponent - 1;
    constexpr Bits kOne = 1, kMagnitude = ~Bits(0) >> 1, kWideInfinity = kMagnitude >> kWideFraction << kWideFraction;

    const Bits bits = reinterpret<Bits>(value), magnitude = bits & kMagnitude;
    const bool is_negative = bits != magnitude;
    const int wide_exponent = greatest(int(magnitude >> kWideFraction), 1);
    const Bits significand = magnitude - (Bits(wide_exponent - 1) << kWideFraction);
    const int exponent = wide_exponent - kWideBias + kBias;
    const int dropped = least(kWideFraction - kFractionBits + greatest(1 - exponent, 0), kWideFraction + 2);
    const Bits kept = significand >> dropped, rest = significand - (kept << dropped);

    const bool is_nearest = rounding == Rounding::kNearest;
    const bool is_outward = rounding == (is_negative ? Rounding::kDown : Rounding::kUp);
    const bool steps_up = is_nearest ? rest + (kept & 1) > kOne << (dropped - 1) : is_outward && rest != 0;
    // The leading bit of `kept` adds one to the exponent, and so does a carry.
    const Bits result = (Bits(greatest(exponent, 1) - 1) << kFractionBits) + kept + steps_up;
    const Bits most = is_nearest || is_outward || magnitude == kWideInfinity ? kInfinity : kInfinity - 1;
    return magnitude > kWideInfinity ? kNan : least(result, most) | (is_negative ? kSign : 0);
  }
};

// a * b + c of 16-bit floats. An inexact sum gets an odd last bit, so that narrowing it is like rounding once.
inline double fused(double a, double b, double c) {
  const double product = a * b, sum = product + c, from_c = sum - product;
  const double error = (product - (sum - from_c)) + (c - from_c);
  const int64_t bits = reinterpret<int64_t>(sum);
  if (!(error < 0 || error > 0) || bits % 2 != 0) return sum;
  return reinterpret<double>((error > 0) == (sum > 0) ? bits + 1 : bits - 1);
}

}  // namespace fulltilt
