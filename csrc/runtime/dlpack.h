// Arena memory as a DLPack tensor, the form in which PyTorch takes over memory that it did not allocate.
#pragma once

#include <algorithm>
#include <span>
#include <stdexcept>

#include "runtime/arena.h"

namespace fulltilt {

// The layout of DLManagedTensor, followed by what its pointers point to.
struct ArenaTensor {
  static constexpr std::size_t kMostDimensions = 8;

  void* data = nullptr;
  std::int32_t device_type = 1, device_number = 0;  // the CPU
  std::int32_t dimensions;
  std::uint8_t type_code = 2, type_bits = 32;  // float32
  std::uint16_t type_lanes = 1;
  Index *shape = sizes, *strides = sizes + kMostDimensions;
  std::uint64_t byte_offset = 0;
  void* manager = nullptr;
  void (*deleter)(ArenaTensor*) = [](ArenaTensor* self) { delete self; };

  Index sizes[2 * kMostDimensions];
  Buffer memory;

  ArenaTensor(std::span<const Index> dense_shape, std::span<const Index> dense_strides)
      : dimensions(static_cast<std::int32_t>(dense_shape.size())) {
    if (dense_shape.size() > kMostDimensions || dense_shape.size() != dense_strides.size()) {
      throw std::invalid_argument("an arena tensor needs a stride for each of at most 8 dimensions");
    }
    std::ranges::copy(dense_shape, shape);
    std::ranges::copy(dense_strides, strides);
    Index floats = 1;
    for (const Index length : dense_shape) floats *= length;
    memory = allocate_floats(floats);
    data = memory.get();
  }
};

}  // namespace fulltilt
