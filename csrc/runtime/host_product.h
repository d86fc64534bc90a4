// The host's own matrix product. Under PyTorch that is MKL, oneDNN, Accelerate or OpenBLAS.
#pragma once

#include "api.h"

namespace fulltilt {

struct HostMatrix {
  const void* data;
  Index shape[2], strides[2];
};

// out = left * right, on top of what `out` holds if it accumulates. Any thread may call it.
using HostProduct = void (*)(Element, const HostMatrix& left, const HostMatrix& right, const HostMatrix& out,
                             bool accumulate);
inline HostProduct host_product = nullptr;

// The same for 16-bit floats, on all threads.
void multiply_halves(Element, const HostMatrix& left, const HostMatrix& right, const HostMatrix& out);

}  // namespace fulltilt
