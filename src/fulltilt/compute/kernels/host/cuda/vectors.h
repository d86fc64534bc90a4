// The vector types, with CUDA's sizes and alignments.
#pragma once

#include "../abi.h"

// clang-format off
#define FULLTILT_VECTORS(name, T)                                               \
  struct name##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  constexpr name##1 make_##name##1(T x) { return {x}; }                         \
  constexpr name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
  constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }         \
  constexpr name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
#define FULLTILT_ALL_VECTORS(name, T) struct name##3 { T x, y, z; }; FULLTILT_VECTORS(name, T)
// clang-format on

FULLTILT_ALL_VECTORS(char, signed char)
FULLTILT_ALL_VECTORS(uchar, unsigned char)
FULLTILT_ALL_VECTORS(short, short)
FULLTILT_ALL_VECTORS(ushort, unsigned short)
FULLTILT_ALL_VECTORS(int, int)
FULLTILT_VECTORS(uint, unsigned)
FULLTILT_ALL_VECTORS(long, long)
FULLTILT_ALL_VECTORS(ulong, unsigned long)
FULLTILT_ALL_VECTORS(longlong, long long)
FULLTILT_ALL_VECTORS(ulonglong, unsigned long long)
FULLTILT_ALL_VECTORS(float, float)
FULLTILT_ALL_VECTORS(double, double)

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 other) : x(other.x), y(other.y), z(other.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};
