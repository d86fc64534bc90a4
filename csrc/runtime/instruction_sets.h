#pragma once

#include <vector>

#include "api.h"

namespace fulltilt {

// The builds of the kernels that this processor can run, fastest first.
std::vector<const Kernels*> usable_kernels();

}  // namespace fulltilt
