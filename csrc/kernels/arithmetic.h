// The pointwise instructions that touch no operand.
#pragma once

#include "runtime/pointwise.h"

namespace fulltilt::FULLTILT_ISA {

struct Register {
  const float* values;
  Index step;  // from one strip to the next. It is 0 if the first strip repeats.
};

// Reads and writes exactly `floats` values, since a register may lie in an operand.
void compute(const Instruction&, const Register* registers, Index floats, float* to);

}  // namespace fulltilt::FULLTILT_ISA
