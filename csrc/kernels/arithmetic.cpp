#include "kernels/arithmetic.h"

#include "kernels/activation.h"
#include "kernels/elementary.h"
#include "kernels/halves.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

constexpr Index kStrip = Pointwise::kStrip;

// Stores function(arguments...). A cheap function is unrolled over a strip, or the loop would cost more than it does.
template <bool IsCheap, class Function, class... Registers>
[[gnu::noinline]] void map(Index floats, float* to, Function function, Registers... arguments) {
  for (; floats >= kStrip; floats -= kStrip, to += kStrip) {
    if constexpr (IsCheap) {
      FULLTILT_UNROLL
      for (Index at = 0; at < kStrip; at += kLanes) store(to + at, function(load(arguments.values + at)...));
    } else {
      _Pragma("GCC unroll 1") for (Index at = 0; at < kStrip; at += kLanes) {
        store(to + at, function(load(arguments.values + at)...));
      }
    }
    ((arguments.values += arguments.step), ...);
  }
  _Pragma("GCC unroll 1") for (Index at = 0; at < floats; at += kLanes) {
    const int lanes = static_cast<int>(std::min<Index>(floats - at, kLanes));
    store(to + at, function(load(arguments.values + at, lanes)...), lanes);
  }
}

template <Vec (*Function)(Vec)>
FULLTILT_INLINE void map_function(Index floats, float* to, Register a) {
  map<false>(floats, to, [](Vec x) FULLTILT_INLINE_LAMBDA { return Function(x); }, a);
}

template <bool IsCheap, class Activate>
FULLTILT_INLINE void map_activation(const Instruction& i, const Register* r, Index floats, float* to, Activate get) {
  if (i.opcode == Opcode::activate) {
    map<IsCheap>(floats, to, [=](Vec x) FULLTILT_INLINE_LAMBDA { return get()(x); }, r[i.a]);
  } else {
    map<IsCheap>(floats, to, [=](Vec x, Vec g) FULLTILT_INLINE_LAMBDA { return get().backward(x, g); }, r[i.a], r[i.b]);
  }
}

// The common kinds get loops of their own.
FULLTILT_INLINE void activate_or_slope(const Instruction& i, const Register* r, Index floats, float* to) {
  using enum ActivationKind;
  const auto first = static_cast<float>(i.first), second = static_cast<float>(i.second);
  switch (const ActivationKind kind = i.kind) {
    case clamp:
      return map_activation<true>(i, r, floats, to, [=] { return Clamp{first, second}; });
    case leaky_relu:
      return map_activation<true>(i, r, floats, to, [=] { return AnyActivation{leaky_relu, first}; });
    case tanh:
      return map_activation<false>(i, r, floats, to, [] { return AnyActivation{tanh, 0}; });
    case sigmoid:
      return map_activation<false>(i, r, floats, to, [] { return AnyActivation{sigmoid, 0}; });
    case silu:
      return map_activation<false>(i, r, floats, to, [] { return AnyActivation{silu, 0}; });
    case gelu:
      return map_activation<false>(i, r, floats, to, [] { return AnyActivation{gelu, 0}; });
    default:
      return map_activation<false>(i, r, floats, to, [=] { return AnyActivation{kind, first}; });
  }
}

FULLTILT_INLINE Vec truth(Ints condition) { return condition ? splat(1) : Vec{}; }

}  // namespace

void compute(const Instruction& i, const Register* r, Index floats, float* to) {
  const auto unary = [&](auto function) FULLTILT_INLINE_LAMBDA { map<true>(floats, to, function, r[i.a]); };
  const auto binary = [&](auto function) FULLTILT_INLINE_LAMBDA { map<true>(floats, to, function, r[i.a], r[i.b]); };
  switch (i.opcode) {
    case Opcode::constant:
      return map<true>(floats, to, [value = static_cast<float>(i.first)] { return splat(value); });
    case Opcode::affine:
      return unary([factor = static_cast<float>(i.first), addend = static_cast<float>(i.second)](Vec a) {
        return fma(a, splat(factor), splat(addend));
      });
    case Opcode::add:
      return binary([](Vec a, Vec b) { return a + b; });
    case Opcode::subtract:
      return binary([](Vec a, Vec b) { return a - b; });
    case Opcode::multiply:
      return binary([](Vec a, Vec b) { return a * b; });
    case Opcode::divide:
      return binary([](Vec a, Vec b) { return a / b; });
    case Opcode::power:
      return map<false>(floats, to, [](Vec a, Vec b) FULLTILT_INLINE_LAMBDA { return power(a, b); }, r[i.a], r[i.b]);
    case Opcode::maximum:
      return binary([](Vec a, Vec b) { return b != b ? b : maximum(a, b); });
    case Opcode::minimum:
      return binary([](Vec a, Vec b) { return b != b ? b : minimum(a, b); });
    case Opcode::equal:
      return binary([](Vec a, Vec b) { return truth(a == b); });
    case Opcode::less:
      return binary([](Vec a, Vec b) { return truth(a < b); });
    case Opcode::less_equal:
      return binary([](Vec a, Vec b) { return truth(a <= b); });
    case Opcode::absolute:
      return unary([](Vec a) { return absolute(a); });
    case Opcode::floor:
      return map_function<floor>(floats, to, r[i.a]);
    case Opcode::round_to_bfloat16:
      return unary([](Vec a) { return Bfloat16::widen(Bfloat16::narrow(a)); });
    case Opcode::round_to_float16:
      return map<false>(
          floats, to, [](Vec a) FULLTILT_INLINE_LAMBDA { return Float16::widen(Float16::narrow(a)); }, r[i.a]);
    case Opcode::square_root:
      return map_function<sqrt>(floats, to, r[i.a]);
    case Opcode::exp:
      return map_function<exp>(floats, to, r[i.a]);
    case Opcode::expm1:
      return map_function<expm1>(floats, to, r[i.a]);
    case Opcode::log:
      return map_function<log>(floats, to, r[i.a]);
    case Opcode::log1p:
      return map_function<log1p>(floats, to, r[i.a]);
    case Opcode::sin:
      return map_function<sin>(floats, to, r[i.a]);
    case Opcode::cos:
      return map_function<cos>(floats, to, r[i.a]);
    case Opcode::erf:
      return map_function<erf>(floats, to, r[i.a]);
    case Opcode::select:
      return map<true>(floats, to, [](Vec a, Vec b, Vec c) { return a != 0 ? b : c; }, r[i.a], r[i.b], r[i.c]);
    default:
      return activate_or_slope(i, r, floats, to);
  }
}

}  // namespace fulltilt::FULLTILT_ISA
