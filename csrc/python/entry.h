// One call in the record. The record is a tree: an entry's children are the calls that have been seen to follow it.
#pragma once

#include <optional>

#include "python/ports.h"
#include "python/signature.h"

namespace fulltilt {

// Done at each call: `function` gets the tensors in `slots`, then the numbers on `lines`. It returns a tensor for the
// next slot, or else whether the call may be deferred.
using Errand = std::tuple<nb::object, std::vector<int>, std::vector<int>, bool>;

// What becomes of a call that is deferred.
struct Deferral {
  std::vector<Errand> errands;
  std::vector<int> written;                          // the slots of real tensors that it changes
  std::vector<std::tuple<PortLines, bool>> outputs;  // for the next slots, and whether each needs a gradient
  int overwritten;                                   // the slot whose placeholder moves on to the output, or -1
  std::vector<int> results;                          // the slots whose tensors the model gets
  nb::object container;                              // makes their tuple into the call's result. None for one tensor.
};

struct Entry {
  Signature signature;
  std::vector<int> varying;  // those of its numbers that may be anything. Each becomes a variable of the trace.
  Calculation calculation;
  std::optional<Deferral> deferral;  // otherwise PyTorch runs the call, and the trace stays where it was
  nb::object note;                   // Python's part of the entry
  std::vector<Entry*> children;
  nb::dict programs;  // for each request, those that were compiled for it here, each with its tally

  // Hollow tensors with the layouts of the outputs, for the latest numbers.
  Numbers numbers;
  std::vector<nb::object> prototypes;
  std::vector<nb::object> spares;  // placeholders from earlier steps that nothing holds, or null

  bool has_signature(const Signature& other) const {
    if (signature.tokens != other.tokens) return false;
    auto next_varying = varying.begin();
    for (int at = 0; at < std::ssize(other.numbers); ++at) {
      if (next_varying != varying.end() && *next_varying == at) {
        ++next_varying;
      } else if (signature.numbers[at] != other.numbers[at]) {
        return false;
      }
    }
    return true;
  }
};

}  // namespace fulltilt
