// A task's working memory. Each thread keeps its own between tasks, so it stays in that core's cache.
#pragma once

#include <array>
#include <span>

#include "api.h"

namespace fulltilt {

// Sets each of `buffers` to that many floats of `sizes`. They hold anything, and last until the thread's next call.
void carve_scratch(std::span<const Index> sizes, std::span<float*> buffers);

template <class... Sizes>
std::array<float*, sizeof...(Sizes)> scratch(Sizes... sizes) {
  std::array<float*, sizeof...(Sizes)> buffers;
  carve_scratch(std::array{Index{sizes}...}, buffers);
  return buffers;
}

}  // namespace fulltilt
