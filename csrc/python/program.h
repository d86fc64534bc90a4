// A program computes some of a trace's values, and hands them to the model. lazy/programs.py compiles it.
#pragma once

#include <nanobind/stl/pair.h>

#include "python/ports.h"
#include "python/slots.h"

namespace fulltilt {

// A place is a slot of the trace, or comes after them for a value that only stages see.
struct Stage {
  nb::object plan;    // the `run` of one, or None
  nb::object finish;  // None, or called with the run, the inputs and the list of what was made, which it may add to
  std::vector<int> inputs;
  std::vector<std::pair<int, bool>> outputs;  // and whether the model holds a placeholder for each
  int view_offset;                            // the line that has it in bytes, if the stage only makes a view. Else -1.
};

struct Program {
  Calculation calculation;
  bool exists;  // otherwise the calculation's guards say when there is none
  int places;
  std::vector<Stage> stages;
  std::vector<int> leaves;  // the slots whose `grad` takes what the first stage makes beyond its outputs
  bool needs_grad_mode;

  // Whether nothing but their `grad` would notice a backward pass to the leaves.
  bool has_plain_leaves(const Slots& slots) const;
  // Returns the tensor in each place. `trace` has the methods of lazy/trace.py.
  std::vector<nb::object> run(const Numbers& numbers, Slots& slots, nb::handle trace, nb::handle all_reduce) const;
};

void bind_programs(nb::module_&);

}  // namespace fulltilt
