// CUDA C, for a C++ compiler. FULLTILT_CHECK asks for a checked kernel; FULLTILT_WAITS says that its threads may wait,
// and FULLTILT_BOUNDED that it has `__launch_bounds__`.
#pragma once

#include "atomics.h"
#include "entry.h"
#include "hooks.h"
#include "intrinsics.h"
#include "maths.h"
#include "threads.h"
#include "vectors.h"
#include "warps.h"
