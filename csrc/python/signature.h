// A call's arguments, flattened so that two calls are quick to compare. lazy/recording.py reads the same format.
#pragma once

#include "python/slots.h"

namespace fulltilt {

enum class Token {
  slot,        // then its number
  new_tensor,  // then its element, whether it needs a gradient, whether it is a parameter, and its rank
  integer,
  real,
  object,  // then its number
  tuple,   // then its length
  list,
  slice,
};

// The positional arguments as a tuple, then the count of keywords, then each name and value.
struct Signature {
  enum class Outcome { read, unreadable, must_flush };

  std::vector<Index> tokens;
  std::vector<double> numbers;  // each integer and real, and each new tensor's shape and strides

  // The new tensors get slots.
  Outcome read(int function, bool is_grad_enabled, nb::handle args, nb::handle kwargs, Slots& slots);

 private:
  Outcome add(nb::handle argument, Slots& slots);
  Outcome add_tensor(nb::handle tensor, Slots& slots);
  Outcome add_number(Token token, double number);
  void add_token(Token token) { tokens.push_back(static_cast<Index>(token)); }
};

// `kinds` gives the token for each type that is a number or an object. `objects` gets each object that is met.
void use_argument_types(nb::dict kinds, nb::list objects);

}  // namespace fulltilt
