// A tensor's type and layout, with its sizes as lines of a calculation.
#pragma once

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "plans/calculation.h"
#include "python/tensors.h"

namespace fulltilt {

using PortLines = std::tuple<int, std::vector<int>, std::vector<int>>;  // the element, the shape and the strides

struct Port {
  Element element;
  std::vector<Index> shape, strides;

  Port(const PortLines& lines, const std::vector<double>& numbers) : element(static_cast<Element>(std::get<0>(lines))) {
    for (const int line : std::get<1>(lines)) shape.push_back(static_cast<Index>(numbers[line]));
    for (const int line : std::get<2>(lines)) strides.push_back(static_cast<Index>(numbers[line]));
  }
};

// `Numbers` as Python holds them.
struct Results {
  Numbers numbers;
};

}  // namespace fulltilt
