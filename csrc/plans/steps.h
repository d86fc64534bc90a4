// A plan's step is a kernel and a list of words, which are the fields of the kernel's arguments, one after the other.
#pragma once

#include <cstddef>
#include <span>

#include "api.h"

namespace fulltilt {

// A number, or the address of an array.
struct Word {
  double number = 0;
  std::byte* address = nullptr;
};

// What the steps of one run share.
struct Run {
  const Kernels& kernels;
  const Peers* peers;
};

struct StepKind {
  const char* name;
  std::size_t words;
  void (*run)(const Run&, const Word*);
};

std::span<const StepKind> step_kinds();

}  // namespace fulltilt
