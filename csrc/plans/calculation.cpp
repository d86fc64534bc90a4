#include "plans/calculation.h"

#include <algorithm>
#include <cmath>

namespace fulltilt {

Calculation::Calculation(std::vector<Line> lines) : lines_(std::move(lines)) {
  for (int line = 0; line < std::ssize(lines_); ++line) {
    if (lines_[line].arithmetic == Arithmetic::variable) variable_lines_.push_back(line);
  }
}

Numbers Calculation::evaluate(std::span<const double> variables) {
  const auto variable = [&](int line) { return variables[static_cast<std::size_t>(lines_[line].a)]; };
  const auto is_unchanged = [&](int line) { return (*latest_)[line] == variable(line); };
  if (latest_ && std::ranges::all_of(variable_lines_, is_unchanged)) return latest_;

  std::vector<double> results(lines_.size());
  for (int line = 0; line < std::ssize(lines_); ++line) {
    const Arithmetic arithmetic = lines_[line].arithmetic;
    if (arithmetic <= Arithmetic::variable) {
      results[line] = arithmetic == Arithmetic::constant ? lines_[line].a : variable(line);
      continue;
    }
    const double a = results[static_cast<std::size_t>(lines_[line].a)], b = results[lines_[line].b];
    switch (arithmetic) {
      case Arithmetic::add:
        results[line] = a + b;
        break;
      case Arithmetic::subtract:
        results[line] = a - b;
        break;
      case Arithmetic::multiply:
        results[line] = a * b;
        break;
      case Arithmetic::divide:
        results[line] = a / b;
        break;
      case Arithmetic::floor_divide:
        results[line] = std::floor(a / b);
        break;
      case Arithmetic::require_less:
      case Arithmetic::require_at_least:
        if ((a < b) != (arithmetic == Arithmetic::require_less)) return nullptr;
        break;
      default:
        if ((a == b) != (arithmetic == Arithmetic::require_equal)) return nullptr;
    }
  }
  return latest_ = std::make_shared<const std::vector<double>>(std::move(results));
}

}  // namespace fulltilt
