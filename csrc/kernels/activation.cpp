#include "kernels/activation.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

// Stores value(activation, offset, lanes) along a run. The kinds that transformers use get loops of their own.
template <class Value>
FULLTILT_INLINE void map(const Activation& activation, float* result, Index size, Value value) {
  const auto map_with = [=](auto activate) FULLTILT_INLINE_LAMBDA {
    for_each_vector(size, [=](Index at, int lanes)
                              FULLTILT_INLINE_LAMBDA { store(result + at, value(activate, at, lanes), lanes); });
  };
  if (activation.kind == ActivationKind::gelu) return map_with(AnyActivation{ActivationKind::gelu, 0});
  if (activation.kind == ActivationKind::silu) return map_with(AnyActivation{ActivationKind::silu, 0});
  with_activation(activation, map_with);
}

}  // namespace

void activate(const Activation& activation, const float* x, float* result, Index size) {
  map(activation, result, size,
      [=](auto activate, Index at, int lanes) FULLTILT_INLINE_LAMBDA { return activate(load(x + at, lanes)); });
}

void activate_backward(const Activation& activation, const float* x, const float* upstream, float* result, Index size) {
  map(activation, result, size, [=](auto activate, Index at, int lanes) FULLTILT_INLINE_LAMBDA {
    return activate.backward(load(x + at, lanes), load(upstream + at, lanes));
  });
}

}  // namespace fulltilt::FULLTILT_ISA
