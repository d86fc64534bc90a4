// Copies between floats and the other elements: masks, integers and 16-bit floats.
#pragma once

#include "kernels/copying.h"
#include "kernels/halves.h"

namespace fulltilt::FULLTILT_ISA {

// Calls visit(a value of the type that this instruction loads or stores).
template <class Visit>
FULLTILT_INLINE void with_element(Opcode opcode, Visit visit) {
  using enum Opcode;
  if (opcode == load_mask || opcode == store_mask) return visit(std::uint8_t{});
  if (opcode == load_integer || opcode == store_integer) return visit(Index{});
  opcode == load_bfloat16 || opcode == store_bfloat16 ? visit(Bfloat16{}) : visit(Float16{});
}

template <class From, class To>
FULLTILT_INLINE To convert(From value) {
  if constexpr (IsHalf<From>) {
    return From::widen(Ints{} + value.bits)[0];
  } else if constexpr (IsHalf<To>) {
    return {static_cast<std::uint16_t>(To::narrow(splat(value))[0])};
  } else {
    return sizeof(To) == 1 ? static_cast<To>(value != 0) : static_cast<To>(value);
  }
}

// Bytes go by way of 16 bits, since GCC would convert them one at a time.
template <class From, class To>
FULLTILT_INLINE void convert_vector(const From* __restrict from, To* __restrict to) {
  using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));
  if constexpr (IsHalf<From>) {
    store(to, From::widen(load_shorts(from)));
  } else if constexpr (IsHalf<To>) {
    store_shorts(to, To::narrow(load(from)));
  } else if constexpr (sizeof(From) == 1) {
    Bytes bytes;
    std::memcpy(&bytes, from, kLanes);
    const Ints wide =
        kLanes == 8 ? load_bytes(from, kLanes) : __builtin_convertvector(__builtin_convertvector(bytes, Shorts), Ints);
    store(to, __builtin_convertvector(wide, Vec));
  } else if constexpr (sizeof(To) == 1) {
    const Bytes bytes = __builtin_convertvector(__builtin_convertvector((load(from) != 0) & 1, Shorts), Bytes);
    std::memcpy(to, &bytes, kLanes);
  } else {
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = static_cast<To>(from[lane]);
  }
}

template <class From, class To>
void convert_box(Box size, const From* from, Box in, To* to, Box out) {
  join_rows(size, in, out);
  for (Index plane = 0; plane < size.planes; ++plane) {
    for (Index row = 0; row < size.rows; ++row) {
      const From* __restrict source = from + plane * in.planes + row * in.rows;
      To* __restrict target = to + plane * out.planes + row * out.rows;
      if constexpr (std::is_same_v<To, float>) {
        if (in.columns == 0 && out.columns == 1) {
          fill_row(splat(convert<From, To>(*source)), target, size.columns);
          continue;
        }
      }
      Index c = 0;
      for (; in.columns == 1 && out.columns == 1 && c + kLanes <= size.columns; c += kLanes) {
        convert_vector(source + c, target + c);
      }
      for (; c < size.columns; ++c) target[c * out.columns] = convert<From, To>(source[c * in.columns]);
    }
  }
}

}  // namespace fulltilt::FULLTILT_ISA
