// A pointwise program, fitted once to the layouts of its operands so that running it works nothing out.
#pragma once

#include <span>
#include <vector>

#include "api.h"

namespace fulltilt {

// The sizes of the three innermost dimensions, or an operand's strides along them.
struct Box {
  Index planes, rows, columns;

  Index count() const { return planes * rows * columns; }
};

struct Pointwise {
  // The program runs for each index of `shape`, whose dimensions go from the outermost in memory to the innermost.
  // There may be none. Operand k is then at offsets[k] + index . strides[k], counted in its own elements. For dropout,
  // that is the place in the whole batch which fixes the mask. No store overlaps a load.
  Pointwise(std::vector<Instruction> program, std::span<const Index> shape, std::span<const Index> strides,
            std::span<const Index> offsets);

  std::vector<Instruction> program;
  std::vector<Index> shape, strides, offsets;  // of three dimensions or more

  // The rest is for the kernel. It runs the program block by block, and a register holds a block's values densely.

  // A register that holds one value, or one short row, again and again keeps only a strip of this many floats.
  static constexpr Index kStrip = 64;
  enum class Extent : std::uint8_t { value, row, block };

  enum class Action : std::uint8_t { compute, read_in_place, load_value, load, draw, store, sum, none };

  // How to run an instruction.
  struct Step {
    Action action = Action::compute;
    Extent extent = Extent::block;
    bool is_fixed = false;  // the same in every block, so it keeps its room and need not run again
    int home = -1;          // the operand in whose place it is computed
    int last_reader = 0;
    Index room = 0;
    // Of a sum: its number of floats, and where it starts among the totals. It needs none if no two blocks share a sum.
    Index size = 0, first_total = -1;
  };

  std::vector<Step> steps;
  Box block{1, 1, 1};
  Index size = 1, blocks = 1, room_floats = 0, totals = 0;
  bool only_copies = false;  // an operand or a constant, and so needs no registers

  Box inner_strides(int operand) const {
    const Index* end = strides.data() + (operand + 1) * shape.size();
    return {end[-3], end[-2], end[-1]};
  }
};

}  // namespace fulltilt
