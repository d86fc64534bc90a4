// A pointwise program, fitted once to the layouts of its operands so that running it works nothing out.
#pragma once

#include <span>
#include <vector>

#include "api.h"

namespace fulltilt {

struct Pointwise {
  // The program runs for each index of `shape`, whose dimensions go from the outermost in memory to the innermost. There
  // may be none. Operand k is then at offsets[k] + index . strides[k], counted in its own elements. For dropout, that is
  // the place in the whole batch which fixes the mask. No store overlaps a load.
  Pointwise(std::vector<Instruction> program, std::span<const Index> shape, std::span<const Index> strides,
            std::span<const Index> offsets);

  std::vector<Instruction> program;
  std::vector<Index> shape, strides, offsets;
};

}  // namespace fulltilt
