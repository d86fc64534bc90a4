#pragma once

#include "api.h"

namespace fulltilt::FULLTILT_ISA {

bool can_spread(const Convolution&);
void spread(const Convolution&, Multiplier, const float* upstream, const float* weight, const float* bias,
            float* result);

}  // namespace fulltilt::FULLTILT_ISA
