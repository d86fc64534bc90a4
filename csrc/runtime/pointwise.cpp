#include "runtime/pointwise.h"

#include <utility>

#include "runtime/range.h"

namespace fulltilt {
namespace {

using Action = Pointwise::Action;
using Extent = Pointwise::Extent;

constexpr Index kLine = 16;  // floats in a cache line, and in the widest vector

bool touches_operand(const Instruction& i) { return i.opcode <= Opcode::sum; }
bool is_load(const Instruction& i) { return i.opcode < Opcode::dropout; }
bool is_slow(const Instruction& i) {
  return i.opcode == Opcode::dropout || i.opcode == Opcode::power || i.kind > ActivationKind::leaky_relu ||
         (i.opcode >= Opcode::square_root && i.opcode <= Opcode::erf);
}
bool moves_floats(const Instruction& i) { return i.opcode == Opcode::load || i.opcode == Opcode::store; }

// Drops the dimensions of size 1, joins neighbours where every operand allows, and pads in front to three.
void merge_dimensions(Pointwise& p, std::span<const Index> shape, std::span<const Index> strides) {
  const std::size_t rank = shape.size(), operands = p.offsets.size();
  std::size_t innermost[64], count = 0;  // of each run that is joined. More would have over 2^64 elements.
  p.shape.reserve(std::max<std::size_t>(rank, 3));
  for (std::size_t dim = 0; dim < rank; ++dim) {
    if (shape[dim] == 1) continue;
    bool joins = count > 0;
    for (std::size_t k = 0; joins && k < operands; ++k) {
      joins = strides[k * rank + innermost[count - 1]] == shape[dim] * strides[k * rank + dim];
    }
    if (!joins) p.shape.push_back(1), ++count;
    p.shape.back() *= shape[dim];
    innermost[count - 1] = dim;
  }
  const std::size_t padding = count < 3 ? 3 - count : 0;
  p.shape.insert(p.shape.begin(), padding, 1);
  p.strides.resize(operands * (padding + count));
  for (std::size_t k = 0; k < operands; ++k) {
    for (std::size_t dim = 0; dim < count; ++dim) {
      p.strides[k * (padding + count) + padding + dim] = strides[k * rank + innermost[dim]];
    }
  }
}

void swap_dimensions(Pointwise& p, std::size_t one, std::size_t other) {
  std::swap(p.shape[one], p.shape[other]);
  for (std::size_t k = 0; k < p.strides.size(); k += p.shape.size())
    std::swap(p.strides[k + one], p.strides[k + other]);
}

// Roughly the cycles that the operands take to pass through registers, with these dimensions as rows and columns.
Index moving_cost(const Pointwise& p, std::size_t down, std::size_t across) {
  const Index rows = p.shape[down], columns = p.shape[across];
  Index cost = 0;
  for (const Instruction& i : p.program) {
    if (!touches_operand(i)) continue;
    const Index* strides = &p.strides[i.operand * p.shape.size()];
    if (strides[down] == columns * strides[across] && strides[across] <= 1) continue;
    cost += strides[across] <= 1 ? rows * (2 + columns / kLine) : rows * (2 + columns);
  }
  return cost;
}

// Returns whether some operand runs down the columns, and so is moved in transposed squares.
bool order_dimensions(Pointwise& p) {
  const std::size_t rank = p.shape.size(), down = rank - 2, across = rank - 1;
  if (p.shape[across] < kLine && p.shape[down] > p.shape[across] &&
      moving_cost(p, across, down) < moving_cost(p, down, across)) {
    swap_dimensions(p, down, across);
  }
  for (const Instruction& i : p.program) {
    if (!moves_floats(i) || p.strides[i.operand * rank + across] <= 1) continue;
    for (std::size_t dim = across; dim-- > 0;) {
      if (p.strides[i.operand * rank + dim] != 1 || (dim < down && p.shape[dim] < 4)) continue;
      swap_dimensions(p, dim, down);
      return true;
    }
  }
  return false;
}

// The floats in a block. The registers should fit the first-level cache, and operands that come from memory should take
// turns often enough to be fetched side by side.
Index block_capacity(const Pointwise& p, bool transposes) {
  if (p.only_copies) return 4096;
  const auto computed = std::ranges::count_if(p.program, [](const Instruction& i) { return !touches_operand(i); });
  if (transposes || (computed <= 2 && (p.size <= 65536 || std::ranges::none_of(p.program, is_slow)))) return 2048;
  return computed <= 24 && p.size <= 65536 ? 1024 : 512;
}

void choose_block(Pointwise& p, bool transposes) {
  const std::size_t rank = p.shape.size();
  const Box whole{p.shape[rank - 3], p.shape[rank - 2], p.shape[rank - 1]};
  const Index capacity = block_capacity(p, transposes);
  p.block = whole;
  for (std::size_t dim = 0; dim + 3 < rank; ++dim) p.blocks *= p.shape[dim];
  if (whole.count() <= capacity) return;
  const auto cut = [&](Index length, Index most, Index multiple) {
    if (length <= most) return length;
    const Index piece = even_block(length, most, most >= multiple ? multiple : 1);
    p.blocks *= ceil_div(length, piece);
    return piece;
  };
  const Index widest = transposes ? capacity / std::min<Index>(whole.rows, capacity / 64) : capacity;
  p.block.columns = cut(whole.columns, widest, kLine);
  p.block.rows = cut(whole.rows, capacity / p.block.columns, transposes || whole.columns < kLine ? kLine : 1);
  p.block.planes = cut(whole.planes, capacity / (p.block.rows * p.block.columns), 1);
}

// A block at an edge is smaller, so a stride only counts if the dimensions inside it are never cut.
bool is_dense(const Pointwise& p, Box strides) {
  const Index rows = p.shape.end()[-2], columns = p.shape.back();
  const bool whole_rows = p.block.columns == columns, whole_planes = whole_rows && p.block.rows == rows;
  return (p.block.columns == 1 || strides.columns == 1) &&
         (p.block.rows == 1 || (whole_rows && strides.rows == columns)) &&
         (p.block.planes == 1 || (whole_planes && strides.planes == rows * columns));
}

Extent extent_of_load(const Pointwise& p, Box strides) {
  if ((p.block.planes > 1 && strides.planes != 0) || (p.block.rows > 1 && strides.rows != 0)) return Extent::block;
  if (strides.columns == 0) return Extent::value;
  const Index columns = p.shape.back();
  const bool tiles_strip = columns <= Pointwise::kStrip && (columns & (columns - 1)) == 0;
  return tiles_strip && p.block.count() > Pointwise::kStrip ? Extent::row : Extent::block;
}

// Whether more than one block is needed to cover a dimension.
bool is_cut(const Pointwise& p, std::size_t dim) {
  const std::size_t inside = p.shape.size() - 1 - dim;
  return p.shape[dim] > (inside == 0 ? p.block.columns : inside == 1 ? p.block.rows : inside == 2 ? p.block.planes : 1);
}

bool is_same_in_every_block(const Pointwise& p, int operand, Extent extent) {
  const std::size_t rank = p.shape.size();
  for (std::size_t dim = 0; dim < rank; ++dim) {
    if (is_cut(p, dim) && p.strides[operand * rank + dim] != 0) return false;
  }
  // A smaller block must find its values at the start of a larger one's.
  return extent != Extent::block || (!is_cut(p, rank - 1) && (!is_cut(p, rank - 2) || p.block.planes == 1));
}

void plan_sum(Pointwise& p, Pointwise::Step& step, int operand) {
  const std::size_t rank = p.shape.size();
  bool spans_blocks = false;
  step.action = Action::sum, step.size = 1;
  for (std::size_t dim = 0; dim < rank; ++dim) {
    if (p.strides[operand * rank + dim] != 0) {
      step.size *= p.shape[dim];
    } else {
      spans_blocks |= is_cut(p, dim);
    }
  }
  if (spans_blocks) step.first_total = std::exchange(p.totals, p.totals + round_up(step.size, kLine));
}

void plan_load(const Pointwise& p, Pointwise::Step& step, const Instruction& i) {
  const Box strides = p.inner_strides(i.operand);
  const bool dense = is_dense(p, strides);
  if (!dense) step.extent = extent_of_load(p, strides);
  step.action = i.opcode != Opcode::load       ? Action::load
                : dense                        ? Action::read_in_place
                : step.extent == Extent::value ? Action::load_value
                                               : Action::load;
  step.is_fixed = p.blocks > 1 && is_same_in_every_block(p, i.operand, step.extent);
}

// Where it can, the argument is computed in the operand's place.
void plan_store(Pointwise& p, Pointwise::Step& step, const Instruction& i) {
  Pointwise::Step& argument = p.steps[i.a];
  const bool can_move = argument.extent == Extent::block && argument.home < 0 && !argument.is_fixed &&
                        argument.action != Action::read_in_place;
  step.action = Action::store;
  if (i.opcode == Opcode::store && can_move && is_dense(p, p.inner_strides(i.operand))) {
    argument.home = i.operand, step.action = Action::none;
  }
}

void plan_steps(Pointwise& p) {
  for (int n = 0; n < std::ssize(p.program); ++n) {
    const Instruction& i = p.program[n];
    Pointwise::Step& step = p.steps[n];
    Extent widest = Extent::value;
    bool all_are_fixed = p.blocks > 1;
    step.last_reader = n;
    for (const int argument : {i.a, i.b, i.c}) {
      if (argument < 0) continue;
      p.steps[argument].last_reader = n;
      widest = std::max(widest, p.steps[argument].extent);
      all_are_fixed &= p.steps[argument].is_fixed;
    }
    if (!touches_operand(i)) {
      step.extent = widest, step.is_fixed = all_are_fixed;
    } else if (is_load(i)) {
      plan_load(p, step, i);
    } else if (i.opcode == Opcode::dropout) {
      step.action = Action::draw;
    } else if (i.opcode == Opcode::sum) {
      plan_sum(p, step, i.operand);
    } else {
      plan_store(p, step, i);
    }
  }
}

// Room is used again after its last reader, so that a long program still fits the first-level cache.
void assign_rooms(Pointwise& p) {
  constexpr int kMostShared = 64;
  // The gaps keep rooms from sharing the cache's sets.
  const Index whole = round_up(p.block.count(), kLine) + kLine, strip = Pointwise::kStrip + kLine;
  struct {
    Index start;
    int busy_until;
  } shared[kMostShared];
  int count = 0;
  for (int n = 0; n < std::ssize(p.program); ++n) {
    Pointwise::Step& step = p.steps[n];
    const Action action = step.action;
    if (step.home >= 0 || action == Action::read_in_place || action == Action::store || action == Action::none)
      continue;
    const bool shares = step.extent == Extent::block && !step.is_fixed;
    int room = shares ? 0 : count;
    while (room < count && shared[room].busy_until >= n) ++room;
    step.room = room < count
                    ? shared[room].start
                    : std::exchange(p.room_floats, p.room_floats + (step.extent == Extent::block ? whole : strip));
    if (shares && room < kMostShared) shared[room] = {step.room, step.last_reader}, count = std::max(count, room + 1);
  }
}

}  // namespace

Pointwise::Pointwise(std::vector<Instruction> instructions, std::span<const Index> given_shape,
                     std::span<const Index> given_strides, std::span<const Index> given_offsets)
    : program(std::move(instructions)), offsets(given_offsets.begin(), given_offsets.end()), steps(program.size()) {
  for (Instruction& i : program) {
    if (i.opcode == Opcode::dropout && i.first >= 1) i = {Opcode::constant};  // no factor could make up for it
  }
  only_copies = program.size() == 2 && program[1].opcode == Opcode::store &&
                (program[0].opcode == Opcode::load || program[0].opcode == Opcode::constant);
  for (const Index length : given_shape) size *= length;
  if (size == 0) {  // all that is left to do is to clear the sums
    shape.assign(given_shape.begin(), given_shape.end());
    strides.assign(given_strides.begin(), given_strides.end());
    for (std::size_t n = 0; n < program.size(); ++n) {
      if (program[n].opcode == Opcode::sum) plan_sum(*this, steps[n], program[n].operand);
    }
    return;
  }
  merge_dimensions(*this, given_shape, given_strides);
  choose_block(*this, order_dimensions(*this));
  plan_steps(*this);
  assign_rooms(*this);
}

}  // namespace fulltilt
