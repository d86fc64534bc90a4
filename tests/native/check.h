// What the native tests share. They compare the kernels with plain loops in double precision.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#include "api.h"

namespace fulltilt {

// Vectors of their exact size, so that AddressSanitizer sees any access past a tensor's end.
using Floats = std::vector<float>;
using Exact = std::vector<double>;

inline std::mt19937 generator;
inline Index pool_size = 1;  // the number of threads that the kernels are told they have
inline std::atomic<Index> host_products = 0;

inline Index between(Index least, Index most) { return least + generator() % (most - least + 1); }
inline Index one_of(std::initializer_list<Index> values) { return values.begin()[generator() % values.size()]; }

inline Floats random_floats(Index size) {
  Floats values(size);
  for (float& value : values) value = generator() * 0x1p-30f - 2;
  return values;
}

inline Floats unwritten(Index size) { return Floats(size, NAN); }

inline void require(bool condition, const std::string& what) {
  if (condition) return;
  std::fprintf(stderr, "FAILED: %s\n", what.c_str());
  std::exit(1);
}

inline void require_close(const Floats& found, const Exact& exact, const std::string& what) {
  double largest = 1;
  for (const double value : exact) largest = std::max(largest, std::abs(value));
  for (std::size_t i = 0; i < exact.size(); ++i) {
    if (!(std::abs(found[i] - exact[i]) <= 2e-5 * largest)) require(false, what + ", element " + std::to_string(i));
  }
}

// For products in integers.
template <class Values>
void require_near(const Floats& found, const Values& exact, double tolerance, const std::string& what) {
  double error = 0, size = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) error += std::pow(found[i] - exact[i], 2), size += exact[i] * exact[i];
  require(error <= tolerance * tolerance * std::max(size, 1.0), what + " in integers");
}

// A window of random size, stride and padding that fits at least once.
inline Axis random_axis(Index longest, Index most_taps, Index most_stride, Index most_dilation) {
  Axis axis{0, 0, between(1, most_taps), between(1, most_stride), 0, between(1, most_dilation)};
  const Index reach = (axis.taps - 1) * axis.dilation + 1;
  axis.padding = between(0, axis.taps / 2);
  axis.input = reach + between(0, longest);
  axis.output = (axis.input + 2 * axis.padding - reach) / axis.stride + 1;
  return axis;
}

inline Convolution square(Index batch, Index in, Index out, Index size, Index taps, Index stride = 1,
                          Index groups = 1) {
  const Axis axis{size, (size - 1) / stride + 1, taps, stride, taps / 2, 1};
  return {batch, in, out, groups, axis, axis, false};
}

void test_team();
void test_convolution(const Kernels&);
void test_large_convolutions(const Kernels&);
void test_epilogue(const Kernels&);
void test_elementwise(const Kernels&);
void test_pointwise(const Kernels&);
void test_long_sums(const Kernels&);
void test_primitives(const Kernels&);
void test_sequences(const Kernels&);

}  // namespace fulltilt
