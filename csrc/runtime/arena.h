// Memory for large tensors that is reused from step to step.
//
// The C library hands large blocks back to the system when they are freed, so each training step would fault its pages
// in again, which can take longer than computing what goes in them.
#pragma once

#include <cstddef>
#include <memory>

#include "api.h"

namespace fulltilt {

// Aligned to a cache line. Throws std::bad_alloc.
void* arena_allocate(std::size_t bytes);
void arena_free(void* block) noexcept;

bool is_in_arena(const void* address);

// The memory that the arena holds, in use or not.
std::size_t arena_resident_bytes();

struct ArenaDeleter {
  void operator()(float* block) const { arena_free(block); }
};
using Buffer = std::unique_ptr<float[], ArenaDeleter>;

inline Buffer allocate_floats(Index count) {
  return Buffer(static_cast<float*>(arena_allocate(count * sizeof(float))));
}

}  // namespace fulltilt
