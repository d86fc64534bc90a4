// The two formats of 16-bit floats. Each is held in the low half of a lane, and narrowing rounds to the nearest even.
#pragma once

#include "kernels/simd.h"

namespace fulltilt::FULLTILT_ISA {

struct Bfloat16 {
  std::uint16_t bits;

  static FULLTILT_INLINE Vec widen(Ints half) { return as_floats(half << 16); }
  static FULLTILT_INLINE Ints narrow(Vec value) {
    const auto bits = reinterpret_cast<Bits>(value);
    return value != value ? Ints{} + 0x7fc0 : reinterpret_cast<Ints>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
};

// Its subnormals are ordinary floats, and are reached by way of 0.5, whose last bit is worth the smallest of them.
struct Float16 {
  std::uint16_t bits;

  static constexpr std::int32_t kBias = (127 - 15) << 23, kHalf = 126 << 23, kInfinity = 0x7c00,
                                kSmallestNormal = 0x400;

  static FULLTILT_INLINE Vec widen(Ints half) {
    const Ints size = half & 0x7fff, moved = (size << 13) + kBias;
    const Ints finite = size < kSmallestNormal ? as_ints(as_floats(size + kHalf) - 0.5f) : moved;
    return as_floats((size >= kInfinity ? moved + kBias : finite) | (half & 0x8000) << 16);
  }
  static FULLTILT_INLINE Ints narrow(Vec value) {
    const Ints size = as_ints(value) & 0x7fffffff;
    const Ints normal = (size - kBias + 0xfff + (size >> 13 & 1)) >> 13;
    const Ints finite = as_floats(size) < 0x1p-14f ? as_ints(as_floats(size) + 0.5f) - kHalf : normal;
    const Ints limited = value != value ? Ints{} + 0x7e00 : finite > kInfinity ? Ints{} + kInfinity : finite;
    return limited | (as_ints(value) >> 16 & 0x8000);
  }
};

template <class Half>
concept IsHalf = std::is_same_v<Half, Bfloat16> || std::is_same_v<Half, Float16>;

}  // namespace fulltilt::FULLTILT_ISA
