// Winograd's minimal filtering along one axis, derived at compile time by the Cook-Toom construction:
//
//   outputs = Outputs^T ((Filter taps) * (Input inputs))
//
// The polynomials are evaluated at 0, at pairs of points +p and -p, and at infinity. The two rows of a pair differ
// only in the sign of their odd columns, which halves the work.
#pragma once

#include <array>

#include "kernels/simd.h"

namespace fulltilt::FULLTILT_ISA {

enum class Side { input, filter, output };

template <int Points, int Taps>
struct Transform {
  static constexpr int kPoints = Points, kTaps = Taps, kOutputs = Points - Taps + 1;
  static constexpr int kPairs = (Points - 1) / 2;
  // Found by search: in float32 these give a half to a third of the error of the usual 1, 2, 1/2.
  static constexpr std::array<double, 3> kPositive = Points == 8   ? std::array{0.5625, 1.0, 1.875}
                                                     : Points == 6 ? std::array{0.6875, 1.5, 0.0}
                                                                   : std::array{1.0, 0.0, 0.0};

  static constexpr int length(Side side) {
    return side == Side::input ? Points : side == Side::filter ? Taps : kOutputs;
  }

  static constexpr double point(int row) { return row == 0 ? 0 : kPositive[(row - 1) / 2] * (row % 2 ? 1 : -1); }

  static constexpr float entry(Side side, int row, int column) {
    std::array<double, Points + 1> vanishing{1};  // coefficients of the polynomial that is zero at the other points
    double value_here = 1;
    const bool infinite = row == Points - 1;
    for (int other = 0; other < Points - 1; ++other) {
      if (other == row) continue;
      for (int i = Points; i >= 0; --i) vanishing[i] = (i ? vanishing[i - 1] : 0) - point(other) * vanishing[i];
      if (!infinite) value_here *= point(row) - point(other);
    }
    if (side == Side::input) return static_cast<float>(vanishing[column]);
    if (infinite) return column == length(side) - 1;
    double power = 1;
    for (int i = 0; i < column; ++i) power *= point(row);
    return static_cast<float>(side == Side::filter ? power / value_here : power);
  }

  template <Side S>
  static constexpr auto kMatrix = [] {
    std::array<std::array<float, Points>, Points> matrix{};
    for (int row = 0; row < Points; ++row) {
      for (int column = 0; column < length(S); ++column) matrix[row][column] = entry(S, row, column);
    }
    return matrix;
  }();

  // Once unrolled, the compiler drops the terms with 0, the products with 1, and the addition to -0.
  static FULLTILT_INLINE void add_term(Vec& sum, float factor, Vec value) {
    if (factor != 0) sum += factor * value;
  }

  // From length(S) values to one per point. read(index) supplies them and write(point, value) takes the results.
  template <Side S, class Read, class Write>
  static FULLTILT_INLINE void to_points(Read read, Write write) {
    constexpr int n = length(S);
    constexpr auto m = kMatrix<S>;
    Vec in[n];
    FULLTILT_UNROLL
    for (int j = 0; j < n; ++j) in[j] = read(j);
    const auto dot = [&](int row, int first, int step) FULLTILT_INLINE_LAMBDA {
      Vec sum = -Vec{};
      FULLTILT_UNROLL
      for (int j = n - 1; j >= 0; --j) {
        if (j % step == first) add_term(sum, m[row][j], in[j]);
      }
      return sum;
    };
    write(0, dot(0, 0, 1));
    FULLTILT_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const Vec even = dot(2 * pair + 1, 0, 2), odd = dot(2 * pair + 1, 1, 2);
      write(2 * pair + 1, even + odd);
      write(2 * pair + 2, even - odd);
    }
    if constexpr (Points > 1) write(Points - 1, dot(Points - 1, 0, 1));
  }

  // The transpose of to_points.
  template <Side S, class Read, class Write>
  static FULLTILT_INLINE void from_points(Read read, Write write) {
    constexpr int n = length(S);
    constexpr auto m = kMatrix<S>;
    Vec in[Points];
    in[0] = read(0);
    FULLTILT_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const Vec plus = read(2 * pair + 1), minus = read(2 * pair + 2);
      in[2 * pair + 1] = plus + minus;
      in[2 * pair + 2] = plus - minus;
    }
    if constexpr (Points > 1) in[Points - 1] = read(Points - 1);
    FULLTILT_UNROLL
    for (int j = 0; j < n; ++j) {
      Vec sum = -Vec{};
      add_term(sum, m[0][j], in[0]);
      if constexpr (Points > 1) add_term(sum, m[Points - 1][j], in[Points - 1]);
      FULLTILT_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) add_term(sum, m[2 * pair + 1][j], in[2 * pair + 1 + j % 2]);
      write(j, sum);
    }
  }
};

}  // namespace fulltilt::FULLTILT_ISA
