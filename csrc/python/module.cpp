// The module fulltilt._native. It trusts fulltilt.engine, which checks every size that it passes.
#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "python/tensors.h"
#include "runtime/arena.h"
#include "runtime/instruction_sets.h"
#include "runtime/threads.h"

namespace fulltilt {
namespace {

void bind_enums(nb::module_& m) {
  nb::enum_<Algorithm>(m, "Algorithm")
      .value("direct", Algorithm::direct)
      .value("depthwise", Algorithm::depthwise)
      .value("winograd", Algorithm::winograd);
  nb::enum_<Multiplier>(m, "Multiplier")
      .value("floats", Multiplier::floats)
      .value("integers", Multiplier::integers)
      .value("pytorch", Multiplier::pytorch);
  nb::enum_<Norm>(m, "Norm")
      .value("none", Norm::none)
      .value("batch", Norm::batch)
      .value("running", Norm::running)
      .value("group", Norm::group);
  nb::enum_<ActivationKind>(m, "ActivationKind")
      .value("clamp", ActivationKind::clamp)
      .value("leaky_relu", ActivationKind::leaky_relu)
      .value("elu", ActivationKind::elu)
      .value("tanh", ActivationKind::tanh)
      .value("sigmoid", ActivationKind::sigmoid)
      .value("silu", ActivationKind::silu)
      .value("gelu", ActivationKind::gelu)
      .value("gelu_tanh", ActivationKind::gelu_tanh)
      .value("hardswish", ActivationKind::hardswish);
  nb::enum_<Pool>(m, "Pool")
      .value("none", Pool::none)
      .value("max", Pool::max)
      .value("average", Pool::average)
      .value("average_without_padding", Pool::average_without_padding);
  nb::enum_<Opcode>(m, "Opcode")
      .value("load", Opcode::load)
      .value("load_mask", Opcode::load_mask)
      .value("load_integer", Opcode::load_integer)
      .value("load_bfloat16", Opcode::load_bfloat16)
      .value("load_float16", Opcode::load_float16)
      .value("dropout", Opcode::dropout)
      .value("store", Opcode::store)
      .value("store_mask", Opcode::store_mask)
      .value("store_integer", Opcode::store_integer)
      .value("store_bfloat16", Opcode::store_bfloat16)
      .value("store_float16", Opcode::store_float16)
      .value("sum", Opcode::sum)
      .value("constant", Opcode::constant)
      .value("affine", Opcode::affine)
      .value("add", Opcode::add)
      .value("subtract", Opcode::subtract)
      .value("multiply", Opcode::multiply)
      .value("divide", Opcode::divide)
      .value("power", Opcode::power)
      .value("maximum", Opcode::maximum)
      .value("minimum", Opcode::minimum)
      .value("equal", Opcode::equal)
      .value("less", Opcode::less)
      .value("less_equal", Opcode::less_equal)
      .value("absolute", Opcode::absolute)
      .value("floor", Opcode::floor)
      .value("round_to_bfloat16", Opcode::round_to_bfloat16)
      .value("round_to_float16", Opcode::round_to_float16)
      .value("square_root", Opcode::square_root)
      .value("exp", Opcode::exp)
      .value("expm1", Opcode::expm1)
      .value("log", Opcode::log)
      .value("log1p", Opcode::log1p)
      .value("sin", Opcode::sin)
      .value("cos", Opcode::cos)
      .value("erf", Opcode::erf)
      .value("select", Opcode::select)
      .value("activate", Opcode::activate)
      .value("slope", Opcode::slope);
  nb::enum_<Cell>(m, "Cell")
      .value("tanh", Cell::tanh)
      .value("relu", Cell::relu)
      .value("gru", Cell::gru)
      .value("lstm", Cell::lstm);
}

}  // namespace
}  // namespace fulltilt

NB_MODULE(_native, m) {
  using namespace fulltilt;
  nb::set_leak_warnings(false);  // records keep their plans until the process ends
  bind_enums(m);
  nb::class_<Kernels> kernels(m, "Kernels");
  kernels.def_ro("name", &Kernels::name).def_ro("lanes", &Kernels::lanes).def("has_integers", [](const Kernels& self) {
    return self.has_integers();
  });
  bind_tensors(m);
  bind_plans(m);
  bind_matcher(m);
  bind_updates(m, kernels);
  bind_patches(m);
  bind_tickets(m);
  m.def("usable_kernels", usable_kernels, nb::rv_policy::reference);
  m.def("arena_resident_bytes", arena_resident_bytes);
  m.def("use_thread_pool",
        [](std::array<std::uintptr_t, 4> functions) { use_thread_pool(std::bit_cast<ThreadPool>(functions)); });
}
