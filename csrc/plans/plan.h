// A flat list of kernel calls. All its sizes are lines of a calculation, so that other sizes only take a new `Layout`.
#pragma once

#include <variant>

#include "plans/calculation.h"
#include "plans/steps.h"
#include "runtime/pointwise.h"

namespace fulltilt {

// The number on a line. With a place, it is the offset in bytes from where that place starts.
struct Operand {
  int place, line;
};

// An instruction's `first` and `second` are lines here, and so are all the sizes.
struct PointwiseLines {
  std::vector<Instruction> program;
  std::vector<int> shape, strides, offsets;
};

struct Step {
  std::variant<const StepKind*, PointwiseLines> work;
  std::vector<Operand> operands;
};

// Memory that is needed from one step up to another.
struct Block {
  int bytes_line, first_step, last_step;
};

// The places are the tensors that a run is given, followed by the blocks.
struct Plan {
  int tensors;
  int cost_line;              // roughly, in multiplications
  std::vector<Block> blocks;  // by their first steps
  std::vector<Step> steps;
};

// A plan for given sizes, with all its blocks placed in one piece of memory.
class Layout {
 public:
  Layout(const Plan& plan, const std::vector<double>& numbers);

  // `seconds`, unless it is null, gets the time of each step.
  void run(const Run& run, std::span<std::byte* const> tensors, double* seconds) const;
  Index bytes() const { return bytes_; }

 private:
  struct Argument {
    int place;  // `plan_.tensors` is the memory of the blocks
    double number;
  };

  const Plan& plan_;
  std::vector<Argument> arguments_;  // of all the steps
  std::vector<Pointwise> programs_;
  std::size_t most_arguments_ = 0;
  Index bytes_ = 0;
  bool is_small_;
};

}  // namespace fulltilt
