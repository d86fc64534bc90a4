// Runs a short program over blocks of values that stay in the first-level cache, so that a whole chain of pointwise
// calls costs one pass through memory. Each instruction is a loop over the block, which pays for interpreting it.
#include <vector>

#include "kernels/activation.h"
#include "kernels/operators.h"
#include "kernels/random.h"
#include "runtime/scratch.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

constexpr Index kBlock = 512, kRoom = kBlock + 16;

// A piece of the two innermost dimensions. In a register, its rows are `pitch` apart.
struct Block {
  Index rows, columns, pitch;

  Index floats() const { return rows * pitch; }
};

// An operand's part of a block.
struct Place {
  Index offset, row_stride, stride;
};

// Whether the block lies in memory just as in a register.
bool is_dense(Place at, Block b) {
  return at.stride == 1 && b.columns == b.pitch && (b.rows == 1 || at.row_stride == b.pitch);
}

const float* load_block(const float* data, Place at, Block b, float* room) {
  data += at.offset;
  if (is_dense(at, b)) return data;
  for (float *to = room, *end = room + b.floats(); to < end; to += b.pitch, data += at.row_stride) {
    if (at.stride == 1) {
      copy_padded(data, to, b.columns);
    } else if (at.stride == 0) {
      const Vec value = splat(*data);
      for (Index c = 0; c < b.pitch; c += kLanes) store(to + c, value);
    } else {
      store(to + b.pitch - kLanes, Vec{});
      for (Index c = 0; c < b.columns; ++c) to[c] = data[c * at.stride];
    }
  }
  return room;
}

void load_mask(const std::uint8_t* data, Place at, Block b, float* to) {
  data += at.offset;
  for (Index row = 0; row < b.rows; ++row, to += b.pitch, data += at.row_stride) {
    for_each_vector(b.columns, [&](Index c, int lanes) {
      Ints flags{};
      if (at.stride == 1) flags = load_bytes(data + c, lanes);
      for (int lane = 0; lane < lanes && at.stride != 1; ++lane) flags[lane] = data[(c + lane) * at.stride];
      store(to + c, __builtin_convertvector(flags, Vec));
    });
  }
}

void draw_dropout(std::uint64_t seed, double probability, Place at, Block b, float* to) {
  const DropoutFactor factor(probability);
  const auto stride = static_cast<std::uint32_t>(at.stride);
  for (Index row = 0; row < b.rows; ++row, to += b.pitch) {
    Bits places = lane_places() * stride + static_cast<std::uint32_t>(at.offset + row * at.row_stride);
    for (Index c = 0; c < b.pitch; c += kLanes, places += kLanes * stride)
      store(to + c, factor(random_bits(seed, places)));
  }
}

void store_block(const float* from, Block b, float* data, Place at) {
  data += at.offset;
  for (Index row = 0; row < b.rows; ++row, from += b.pitch, data += at.row_stride) {
    if (at.stride == 1 && b.columns >= kLanes) {  // the last vector overlaps, since a masked store is slow
      for (Index c = 0; c < b.columns - kLanes; c += kLanes) store(data + c, load(from + c));
      store(data + b.columns - kLanes, load(from + b.columns - kLanes));
    } else {
      for (Index c = 0; c < b.columns; ++c) data[c * at.stride] = from[c];
    }
  }
}

void add_block(const float* from, Block b, double* sums, Place at, float* room) {
  if (at.row_stride == 0 && b.rows > 1) {
    for (Index c = 0; c < b.pitch; c += kLanes) {
      Vec sum{};
      for (Index row = 0; row < b.rows; ++row) sum += load(from + row * b.pitch + c);
      store(room + c, sum);
    }
    from = room, b.rows = 1;
  }
  sums += at.offset;
  for (Index row = 0; row < b.rows; ++row, from += b.pitch, sums += at.row_stride) {
    if (at.stride == 0) {
      Vec sum{};
      for_each_vector(b.columns, [&](Index c, int lanes) { sum += load(from + c, lanes); });
      *sums += sum_lanes(sum);
    } else if (at.stride == 1) {
      for (Index c = 0; c < b.columns; ++c) sums[c] += from[c];
    } else {
      for (Index c = 0; c < b.columns; ++c) sums[c * at.stride] += from[c];
    }
  }
}

void compute(const Instruction& i, const float* a, const float* b, const float* c, Index floats, float* to) {
  const auto each = [=](auto value) FULLTILT_INLINE_LAMBDA {
    _Pragma("GCC unroll 4") for (Index at = 0; at < floats; at += kLanes) store(to + at, value(at));
  };
  const float factor = static_cast<float>(i.first), addend = static_cast<float>(i.second);
  switch (i.opcode) {
    case Opcode::constant:
      return each([=](Index) { return splat(factor); });
    case Opcode::affine:
      return each([=](Index at) { return fma(load(a + at), splat(factor), splat(addend)); });
    case Opcode::add:
      return each([=](Index at) { return load(a + at) + load(b + at); });
    case Opcode::subtract:
      return each([=](Index at) { return load(a + at) - load(b + at); });
    case Opcode::multiply:
      return each([=](Index at) { return load(a + at) * load(b + at); });
    case Opcode::divide:
      return each([=](Index at) { return load(a + at) / load(b + at); });
    case Opcode::square_root:
      return each([=](Index at) { return sqrt(load(a + at)); });
    case Opcode::select:
      return each([=](Index at) { return load(a + at) != 0 ? load(b + at) : load(c + at); });
    case Opcode::activate:
      return activate({i.kind, factor, addend}, a, to, floats);
    default:
      return activate_backward({i.kind, factor, addend}, a, b, to, floats);
  }
}

void copy_rows(const float* __restrict from, Place in, float* __restrict to, Place out, Index rows, Index columns) {
  // Two rows that take turns on one side, as the halves of a channel shuffle do. The compiler vectorises these.
  if (rows == 2 && in.stride == 1 && out.stride == 2 && out.row_stride == 1) {
    for (Index c = 0; c < columns; ++c) to[2 * c] = from[c], to[2 * c + 1] = from[in.row_stride + c];
  } else if (rows == 2 && in.stride == 2 && in.row_stride == 1 && out.stride == 1) {
    float* __restrict second = to + out.row_stride;
    for (Index c = 0; c < columns; ++c) to[c] = from[2 * c], second[c] = from[2 * c + 1];
  } else {
    for (; rows > 0; --rows, from += in.row_stride, to += out.row_stride) {
      if (in.stride == 1) {
        store_block(from, {1, columns, 0}, to, out);
      } else {
        for (Index c = 0; c < columns; ++c) to[c * out.stride] = from[c * in.stride];
      }
    }
  }
}

// A program that only copies needs no registers. The threads share its outermost dimension.
void copy(const Pointwise& p, const float* source, float* target) {
  const std::size_t rank = p.shape.size();
  const Index *in = p.strides.data(), *out = in + rank, planes = rank == 3 ? p.shape[0] : 1;
  const Index rows = p.shape[rank - 2], columns = p.shape[rank - 1];
  const Place from{0, in[rank - 2], in[rank - 1]}, to{0, out[rank - 2], out[rank - 1]};
  parallel_rows(p.shape[0], planes * rows * columns / p.shape[0], [=](Range share) {
    for (Index i = share.begin; i < share.end; ++i) {
      copy_rows(source + i * in[0], from, target + i * out[0], to, rank == 3 ? rows : 1, columns);
    }
  });
}

// Gives each instruction room for its result. Room is used again after its last reader, so that a long program still
// fits the first-level cache.
std::vector<Index> assign_rooms(std::span<const Instruction> program) {
  std::vector<std::size_t> last_reader(program.size()), busy_until;
  for (std::size_t n = 0; n < program.size(); ++n) {
    for (const int argument : {program[n].a, program[n].b, program[n].c}) last_reader[argument] = n;
  }
  std::vector<Index> rooms;
  for (std::size_t n = 0; n < program.size(); ++n) {
    auto room = std::ranges::find_if(busy_until, [=](std::size_t reader) { return reader < n; });
    if (room == busy_until.end()) room = busy_until.emplace(room);
    *room = last_reader[n];
    rooms.push_back((room - busy_until.begin()) * kRoom);
  }
  return rooms;
}

}  // namespace

void pointwise(const Pointwise& p, std::span<const std::uintptr_t> operands) {
  const bool only_copies =
      p.program.size() == 2 && p.program[0].opcode == Opcode::load && p.program[1].opcode == Opcode::store;
  if (only_copies && operands.size() == 2 && p.shape.size() <= 3 && p.shape[0] >= thread_count()) {
    return copy(p, reinterpret_cast<const float*>(operands[0]), reinterpret_cast<float*>(operands[1]));
  }
  const std::size_t rank = p.shape.size(), count = p.program.size();
  const Index columns = p.shape[rank - 1], rows = p.shape[rank - 2];
  const Index width = std::min(columns, even_block(columns, kBlock, kLanes)), pitch = round_up(width, kLanes);
  const Index height = even_block(rows, kBlock / pitch), across = ceil_div(columns, width),
              down = ceil_div(rows, height);
  Index planes = 1;
  for (std::size_t dim = 0; dim + 2 < rank; ++dim) planes *= p.shape[dim];
  const Index blocks = planes * down * across, parts = std::min(blocks, tasks_for_pass(planes * rows * columns));

  // Each task sums into doubles of its own.
  std::vector<Index> sum_starts(count + 1);
  for (std::size_t i = 0; i < count; ++i) {
    sum_starts[i + 1] = sum_starts[i] + (p.program[i].opcode == Opcode::sum ? round_up(p.program[i].size, 8) : 0);
  }
  std::vector<double> sums(parts * sum_starts[count]);

  const std::vector<Index> rooms = assign_rooms(p.program);

  run_tasks(parts, [&](Index part) {
    float* const room = scratch(std::ssize(p.program) * kRoom)[0];
    std::vector<const float*> registers(count);
    std::vector<Index> plane_offsets(operands.size());
    const Range share = Range{0, blocks}.part(part, parts);
    Position at(share.begin, down, across);
    Index planes_in_line = 0;  // those that are left along the third dimension from the end, and need no division
    for (Index index = share.begin; index < share.end; ++index, at.advance()) {
      const bool starts_plane = at.y == 0 && at.x == 0;
      if (index > share.begin && starts_plane && --planes_in_line > 0) {
        for (std::size_t k = 0; k < operands.size(); ++k) plane_offsets[k] += p.strides[k * rank + rank - 3];
      } else if (index == share.begin || starts_plane) {
        planes_in_line = rank > 2 ? p.shape[rank - 3] - at.sample % p.shape[rank - 3] : 0;
        std::ranges::copy(p.offsets, plane_offsets.begin());
        Index plane = at.sample;
        for (std::size_t dim = rank - 2; dim-- > 0; plane /= p.shape[dim]) {
          for (std::size_t k = 0; k < operands.size(); ++k)
            plane_offsets[k] += plane % p.shape[dim] * p.strides[k * rank + dim];
        }
      }
      const Index used = std::min(width, columns - at.x * width);
      const Block block{std::min(height, rows - at.y * height), used, round_up(used, kLanes)};
      const auto place_of = [&](int operand) -> Place {
        const Index row_stride = p.strides[operand * rank + rank - 2], stride = p.strides[operand * rank + rank - 1];
        return {plane_offsets[operand] + at.y * height * row_stride + at.x * width * stride, row_stride, stride};
      };
      for (std::size_t n = 0; n < count; ++n) {
        const Instruction& i = p.program[n];
        float* own = room + rooms[n];
        registers[n] = own;
        if (i.opcode > Opcode::sum) {
          // A result that is stored next is computed in its place.
          const Instruction& next = p.program[n + 1];
          const bool is_stored =
              next.opcode == Opcode::store && next.a == static_cast<int>(n) && is_dense(place_of(next.operand), block);
          if (is_stored)
            registers[n] = own = reinterpret_cast<float*>(operands[next.operand]) + place_of(next.operand).offset;
          compute(i, registers[i.a], registers[i.b], registers[i.c], block.floats(), own);
          n += is_stored;
          continue;
        }
        const Place place = place_of(i.operand);
        const std::uintptr_t operand = operands[i.operand];
        switch (i.opcode) {
          case Opcode::load:
            registers[n] = load_block(reinterpret_cast<const float*>(operand), place, block, own);
            break;
          case Opcode::load_mask:
            load_mask(reinterpret_cast<const std::uint8_t*>(operand), place, block, own);
            break;
          case Opcode::dropout:
            draw_dropout(operand, i.first, place, block, own);
            break;
          case Opcode::store:
            store_block(registers[i.a], block, reinterpret_cast<float*>(operand), place);
            break;
          default:
            add_block(registers[i.a], block, &sums[part * sum_starts[count] + sum_starts[n]], place, own);
        }
      }
    }
  });

  for (std::size_t n = 0; n < count; ++n) {
    if (p.program[n].opcode != Opcode::sum) continue;
    double* total = &sums[sum_starts[n]];
    for (Index part = 1; part < parts; ++part) {
      for (Index i = 0; i < p.program[n].size; ++i) total[i] += total[part * sum_starts[count] + i];
    }
    std::copy_n(total, p.program[n].size, reinterpret_cast<float*>(operands[p.program[n].operand]));
  }
}

}  // namespace fulltilt::FULLTILT_ISA
