// Runs a short program over blocks of values that stay in the first-level cache, so that a whole chain of pointwise
// calls costs one pass through memory. Each instruction is a loop over the block, which pays for interpreting it.
#include "runtime/pointwise.h"

#include <bit>

#include "kernels/arithmetic.h"
#include "kernels/converting.h"
#include "kernels/operators.h"
#include "kernels/random.h"
#include "kernels/reducing.h"
#include "runtime/arena.h"
#include "runtime/scratch.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

using Action = Pointwise::Action;
using Extent = Pointwise::Extent;
using Operands = std::span<const std::uintptr_t>;

FULLTILT_INLINE Box dense_strides(Box size) { return {size.rows * size.columns, size.columns, 1}; }

FULLTILT_INLINE Box register_strides(Extent extent, Box block) {
  return extent == Extent::block ? dense_strides(block) : Box{0, 0, extent == Extent::row};
}

// Walks through the blocks in memory order.
class Cursor {
 public:
  FULLTILT_INLINE Cursor(const Pointwise& p, Index first) : p_(p), rank_(p.shape.size()), block_(p.block) {
    at_origin_ = first == 0;
    if (p.blocks == 1) return;
    for (Index dim = rank_; dim-- > 0;) {
      start_[dim] = 0;
      if (first == 0) continue;
      const Index count = ceil_div(p.shape[dim], step(dim));
      start_[dim] = first % count * step(dim), first /= count;
    }
    cut_at_edges();
  }

  FULLTILT_INLINE void advance() {
    for (Index dim = rank_; dim-- > 0 && (start_[dim] += step(dim)) >= p_.shape[dim];) start_[dim] = 0;
    at_origin_ = false;
    cut_at_edges();
  }

  const Box& block() const { return block_; }

  // Of the block's first element.
  FULLTILT_INLINE Index offset(int operand) const {
    Index offset = p_.offsets[operand];
    if (at_origin_) return offset;
    const Index* strides = &p_.strides[operand * rank_];
    for (Index dim = 0; dim < rank_ - 3; ++dim) offset += start_[dim] * strides[dim];
    FULLTILT_UNROLL
    for (Index back = 3; back > 0; --back) offset += start_[rank_ - back] * strides[rank_ - back];
    return offset;
  }

 private:
  Index step(Index dim) const {
    return dim == rank_ - 1   ? p_.block.columns
           : dim == rank_ - 2 ? p_.block.rows
           : dim == rank_ - 3 ? p_.block.planes
                              : 1;
  }

  FULLTILT_INLINE void cut_at_edges() {
    const auto left = [&](Index back) { return p_.shape[rank_ - back] - start_[rank_ - back]; };
    block_ = {std::min(p_.block.planes, left(3)), std::min(p_.block.rows, left(2)),
              std::min(p_.block.columns, left(1))};
  }

  const Pointwise& p_;
  const Index rank_;
  Box block_;
  bool at_origin_;
  Index start_[64];
};

void draw_dropout(std::uint64_t seed, double probability, Box size, Index first, Box strides, float* to) {
  const Index floats = size.count();
  Box out = dense_strides(size);
  join_rows(size, strides, out);
  const DropoutFactor factor(probability);
  const auto stride = static_cast<std::uint32_t>(strides.columns);
  if (size.columns == floats) {
    Bits places = lane_places() * stride + static_cast<std::uint32_t>(first);
    return for_each_vector(floats, [&](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
      store(to + at, factor(random_bits(seed, places)), lanes);
      places += kLanes * stride;
    });
  }
  // Short rows would waste lanes, so at first they only write their places.
  for (Index plane = 0; plane < size.planes; ++plane) {
    for (Index row = 0; row < size.rows; ++row) {
      const Index start = first + plane * strides.planes + row * strides.rows;
      float* const target = to + plane * out.planes + row * out.rows;
      Bits places = lane_places() * stride + static_cast<std::uint32_t>(start);
      for_each_vector(size.columns, [&](Index c, int lanes) FULLTILT_INLINE_LAMBDA {
        store(target + c, reinterpret_cast<Vec>(places), lanes);
        places += kLanes * stride;
      });
    }
  }
  for_each_vector(floats, [=](Index at, int lanes) FULLTILT_INLINE_LAMBDA {
    store(to + at, factor(random_bits(seed, reinterpret_cast<Bits>(load(to + at, lanes)))), lanes);
  });
}

// Sums a register over the dimensions where `strides` is 0, which shrinks `size`. Returns where the sums are.
FULLTILT_INLINE const float* reduce_block(const float* from, Box& size, Box strides, float* room) {
  const bool joins_rows = strides.rows == 0 || size.rows == 1;
  Index planes = size.planes, rows = size.rows, columns = size.columns;
  if (strides.planes == 0 && joins_rows) rows *= planes, planes = size.planes = 1;
  if (strides.columns == 0) {
    if (joins_rows) columns *= rows, rows = 1;
    sum_across(from, planes * rows, columns, room);
    from = room, columns = size.columns = 1;
  } else if (joins_rows && rows > 1) {
    for (Index i = 0; i < planes; ++i) sum_down(from + i * rows * columns, rows, columns, room + i * columns);
    from = room;
  }
  if (joins_rows) size.rows = 1;
  if (strides.planes == 0 && planes > 1) {
    sum_down(from, planes, rows * columns, room);
    from = room, size.planes = 1;
  }
  return from;
}

void add_to_totals(Box size, const float* from, double* totals, Box out) {
  Box in = dense_strides(size);
  join_rows(size, in, out);
  for (Index plane = 0; plane < size.planes; ++plane) {
    for (Index row = 0; row < size.rows; ++row, from += size.columns) {
      double* const to = totals + plane * out.planes + row * out.rows;
      if (out.columns == 1) {
        for (Index c = 0; c < size.columns; ++c) to[c] += from[c];
      } else {
        for (Index c = 0; c < size.columns; ++c) to[c * out.columns] += from[c];
      }
    }
  }
}

// One task's registers, and its own totals for the sums that span blocks.
struct Machine {
  const Pointwise& p;
  Operands operands;
  float* rooms;
  Register* registers;
  double* totals;
  Index fixed_floats = 0;  // the largest block for which the fixed steps have run

  template <class Value>
  FULLTILT_INLINE Value* address(const Cursor& at, int operand) const {
    return reinterpret_cast<Value*>(operands[operand]) + at.offset(operand);
  }

  [[gnu::noinline]] void load_operand(const Cursor& at, const Instruction& i, Extent extent, float* to) const {
    Box size = at.block();
    const Box strides = p.inner_strides(i.operand);
    if (extent != Extent::block) {
      const Index floats = std::min(size.count(), Pointwise::kStrip);
      size = extent == Extent::value ? Box{1, 1, floats}
                                     : Box{1, floats >> std::countr_zero<std::size_t>(size.columns), size.columns};
    }
    const Box in = extent == Extent::block ? strides : Box{0, 0, strides.columns}, out = dense_strides(size);
    if (i.opcode == Opcode::load) return copy_box(size, address<float>(at, i.operand), in, to, out);
    with_element(i.opcode, [&]<class Value>(Value) { convert_box(size, address<Value>(at, i.operand), in, to, out); });
  }

  [[gnu::noinline]] void draw(const Cursor& at, const Instruction& i, float* to) const {
    const std::uint64_t seed = *reinterpret_cast<const std::uint64_t*>(operands[i.operand]);
    draw_dropout(seed, i.first, at.block(), at.offset(i.operand), p.inner_strides(i.operand), to);
  }

  [[gnu::noinline]] void store_operand(const Cursor& at, const Instruction& i) const {
    const Box &size = at.block(), in = register_strides(p.steps[i.a].extent, size), out = p.inner_strides(i.operand);
    const float* from = registers[i.a].values;
    if (i.opcode == Opcode::store) return copy_box(size, from, in, address<float>(at, i.operand), out);
    with_element(i.opcode,
                 [&]<class Value>(Value) { convert_box(size, from, in, address<Value>(at, i.operand), out); });
  }

  [[gnu::noinline]] void sum(const Cursor& at, const Instruction& i, const Pointwise::Step& step) const {
    Box size = at.block();
    const Box strides = p.inner_strides(i.operand);
    const float* from = registers[i.a].values;
    float* const room = rooms + step.room;
    if (const Extent extent = p.steps[i.a].extent; extent != Extent::block) {
      copy_box(size, from, register_strides(extent, size), room, dense_strides(size));
      from = room;
    }
    from = reduce_block(from, size, strides, room);
    if (step.first_total >= 0) {
      add_to_totals(size, from, totals + step.first_total + at.offset(i.operand) - p.offsets[i.operand], strides);
    } else if (step.size == 1) {
      *address<float>(at, i.operand) = *from;
    } else {
      copy_box(size, from, dense_strides(size), address<float>(at, i.operand), strides);
    }
  }

  FULLTILT_INLINE void run(const Cursor& at) {
    const Index floats = at.block().count(), strip = std::min(floats, Pointwise::kStrip);
    const bool has_fixed = floats <= fixed_floats;
    fixed_floats = std::max(fixed_floats, floats);
    const Instruction* i = p.program.data();
    Register* result = registers;
    for (const Pointwise::Step *step = p.steps.data(), *end = step + p.steps.size(); step < end;
         ++step, ++i, ++result) {
      const Action action = step->action;
      if (action == Action::none || (step->is_fixed && has_fixed)) continue;
      if (action == Action::read_in_place) {
        *result = {address<float>(at, i->operand), Pointwise::kStrip};
        continue;
      }
      const bool is_whole = step->extent == Extent::block;
      float* const to = step->home < 0 ? rooms + step->room : address<float>(at, step->home);
      *result = {to, is_whole ? Pointwise::kStrip : 0};
      if (action == Action::compute) {
        compute(*i, registers, is_whole ? floats : strip, to);
      } else if (action == Action::load_value) {
        fill_row(splat(*address<float>(at, i->operand)), to, Pointwise::kStrip);
      } else if (action == Action::load) {
        load_operand(at, *i, step->extent, to);
      } else if (action == Action::store) {
        store_operand(at, *i);
      } else if (action == Action::sum) {
        sum(at, *i, *step);
      } else {
        draw(at, *i, to);
      }
    }
  }

  FULLTILT_INLINE void copy(const Cursor& at) const {
    const Instruction &source = p.program[0], &target = p.program[1];
    const bool fills = source.opcode == Opcode::constant;
    const auto value = static_cast<float>(source.first);
    copy_box(at.block(), fills ? &value : address<float>(at, source.operand),
             fills ? Box{} : p.inner_strides(source.operand), address<float>(at, target.operand),
             p.inner_strides(target.operand));
  }
};

// Adds up the tasks' totals in a fixed order.
void write_sums(const Pointwise& p, Operands operands, double* totals, Index parts) {
  for (std::size_t n = 0; n < p.program.size(); ++n) {
    const Pointwise::Step& step = p.steps[n];
    if (step.first_total < 0) continue;
    float* const sums = reinterpret_cast<float*>(operands[p.program[n].operand]) + p.offsets[p.program[n].operand];
    double* const total = totals + step.first_total;
    const auto write = [&](Range run) {
      for (Index part = 1; part < parts; ++part) {
        for (Index i = run.begin; i < run.end; ++i) total[i] += total[part * p.totals + i];
      }
      for (Index i = run.begin; i < run.end; ++i) sums[i] = static_cast<float>(total[i]);
    };
    parts == 1 ? write({0, step.size}) : parallel_rows(step.size, parts, write);
  }
}

// A task that is alone is given no totals, and finishes the sums itself.
void run_blocks(const Pointwise& p, Operands operands, Range blocks, double* totals) {
  Machine machine{p, operands, nullptr, nullptr, totals};
  if (!p.only_copies) {
    const auto [rooms, registers, own_totals] = scratch(
        p.room_floats, std::ssize(p.program) * Index{sizeof(Register) / sizeof(float)}, totals ? 0 : 2 * p.totals);
    machine.rooms = rooms, machine.registers = reinterpret_cast<Register*>(registers);
    if (!totals) machine.totals = reinterpret_cast<double*>(own_totals);
    zero_padded(reinterpret_cast<float*>(machine.totals), 2 * p.totals);
  }
  for (Cursor at(p, blocks.begin);; at.advance()) {
    p.only_copies ? machine.copy(at) : machine.run(at);
    if (++blocks.begin == blocks.end) break;
  }
  if (p.totals > 0 && !totals) write_sums(p, operands, machine.totals, 1);
}

}  // namespace

void pointwise(const Pointwise& p, Operands operands) {
  if (p.size == 0) {
    for (std::size_t n = 0; n < p.program.size(); ++n) {
      const int k = p.program[n].operand;
      if (p.steps[n].size > 0) std::fill_n(reinterpret_cast<float*>(operands[k]) + p.offsets[k], p.steps[n].size, 0.f);
    }
    return;
  }
  const Index parts = std::min(p.blocks, tasks_for_pass(p.size));
  if (parts == 1) return run_tasks(1, [&](Index) { run_blocks(p, operands, {0, p.blocks}, nullptr); });
  const Buffer buffer = p.totals > 0 ? allocate_floats(2 * parts * p.totals) : nullptr;
  double* const totals = reinterpret_cast<double*>(buffer.get());
  run_tasks(parts,
            [&](Index part) { run_blocks(p, operands, share_of(p.blocks, part, parts), totals + part * p.totals); });
  write_sums(p, operands, totals, parts);
}

}  // namespace fulltilt::FULLTILT_ISA
