// CUDA C, for a C++ compiler. FULLTILT_CHECK asks for a checked kernel; FULLTILT_WAITS says that its threads may wait.
#pragma once

#include "atomics.h"
#include "entry.h"
#include "hooks.h"
#include "intrinsics.h"
#include "maths.h"
#include "threads.h"
#include "vectors.h"
#include "warps.h"
