// The arithmetic that leads from a step's changing sizes and numbers to all that depends on them.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "api.h"

namespace fulltilt {

// A `require` is a guard: where one fails, the work that the calculation belongs to does not apply.
enum class Arithmetic {
  constant,
  variable,
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  require_less,
  require_at_least,
  require_equal,
  require_unequal,
};

// `a` is the constant or the variable's number. Otherwise `a` and `b` are earlier lines.
struct Line {
  Arithmetic arithmetic;
  double a;
  int b;
};

// The result of each line.
using Numbers = std::shared_ptr<const std::vector<double>>;

class Calculation {
 public:
  explicit Calculation(std::vector<Line> lines);

  // Null if a guard fails. While the variables that it reads stay the same, so does the pointer.
  Numbers evaluate(std::span<const double> variables);

 private:
  std::vector<Line> lines_;
  std::vector<int> variable_lines_;
  Numbers latest_;
};

}  // namespace fulltilt
