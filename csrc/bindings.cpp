// The module fulltilt._native. Tensors arrive as addresses, which fulltilt.engine has checked; 0 stands for none.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <cstring>
#include <optional>

#include "runtime/dlpack.h"
#include "runtime/instruction_sets.h"
#include "runtime/platform.h"
#include "runtime/threads.h"

namespace nb = nanobind;

namespace fulltilt {
namespace {

using Address = std::uintptr_t;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class Argument>
using FromPython = std::conditional_t<std::is_pointer_v<Argument>, Address, Argument>;

template <class Argument>
Argument from_python(FromPython<Argument> value) {
  if constexpr (std::is_pointer_v<Argument>) {
    return reinterpret_cast<Argument>(value);
  } else {
    return value;
  }
}

// A method that calls one entry of the table, with an address for each pointer.
template <class Result, class... Arguments>
auto method(Result (*Kernels::*entry)(Arguments...)) {
  return [entry](const Kernels& kernels, FromPython<Arguments>... values) {
    return (kernels.*entry)(from_python<Arguments>(values)...);
  };
}

// A struct whose fields are all pointers or sizes arrives as a tuple of integers.
template <class Struct>
using Fields = std::array<Address, sizeof(Struct) / sizeof(Address)>;

template <class Struct>
std::vector<Struct> from_rows(const std::vector<Fields<Struct>>& rows) {
  std::vector<Struct> structs;
  for (const auto& row : rows) structs.push_back(std::bit_cast<Struct>(row));
  return structs;
}

template <class Settings>
auto update_method(void (*Kernels::*entry)(const Settings&, std::span<const Parameter>)) {
  return [entry](const Kernels& kernels, const Settings& settings, const std::vector<Fields<Parameter>>& rows) {
    (kernels.*entry)(settings, from_rows<Parameter>(rows));
  };
}

using EpilogueAddresses = std::array<Address, offsetof(EpilogueTensors, peers) / sizeof(Address)>;
using AllReduce = std::optional<nb::callable>;

// Sums through a Python function from bytes to as many bytes. What it raises passes through the kernel.
class PythonPeers : Peers {
 public:
  explicit PythonPeers(const AllReduce& function) : Peers{call}, function_(function) {}

  EpilogueTensors joined_to(const EpilogueAddresses& addresses) const {
    EpilogueTensors tensors;
    std::memcpy(&tensors, addresses.data(), sizeof addresses);
    tensors.peers = function_ ? this : nullptr;
    return tensors;
  }

 private:
  static void call(const Peers& self, std::span<double> values) {
    const nb::gil_scoped_acquire gil;
    const nb::callable& function = *static_cast<const PythonPeers&>(self).function_;
    const auto totals = nb::cast<nb::bytes>(function(nb::bytes(values.data(), values.size_bytes())));
    if (totals.size() != values.size_bytes()) throw nb::value_error("the totals must be as many as the values");
    std::memcpy(values.data(), totals.data(), totals.size());
  }

  const AllReduce& function_;
};

void bind_sequence_kernels(nb::class_<Kernels>& kernels) {
  kernels
      .def(
          "row_norm_forward",
          [](const Kernels& k, const RowNorm& norm, const RowDropout& dropout, Fields<RowNormTensors> tensors) {
            k.row_norm_forward(norm, dropout, std::bit_cast<RowNormTensors>(tensors));
          },
          WithoutGil())
      .def(
          "row_norm_backward",
          [](const Kernels& k, const RowNorm& norm, const RowDropout& dropout, Fields<RowNormTensors> tensors,
             Fields<RowNormGradients> gradients) {
            k.row_norm_backward(norm, dropout, std::bit_cast<RowNormTensors>(tensors),
                                std::bit_cast<RowNormGradients>(gradients));
          },
          WithoutGil())
      .def(
          "attention_forward",
          [](const Kernels& k, const Attention& attention, Fields<AttentionTensors> tensors) {
            k.attention_forward(attention, std::bit_cast<AttentionTensors>(tensors));
          },
          WithoutGil())
      .def(
          "attention_backward",
          [](const Kernels& k, const Attention& attention, Fields<AttentionTensors> tensors,
             Fields<AttentionGradients> gradients) {
            k.attention_backward(attention, std::bit_cast<AttentionTensors>(tensors),
                                 std::bit_cast<AttentionGradients>(gradients));
          },
          WithoutGil())
      .def(
          "recurrence_forward",
          [](const Kernels& k, Cell cell, Index size, const std::vector<Index>& batch_sizes, bool in_integers,
             const std::vector<Fields<RecurrenceTensors>>& tensors, Address output) {
            k.recurrence_forward({cell, size, std::ssize(tensors), batch_sizes, in_integers},
                                 from_rows<RecurrenceTensors>(tensors), from_python<float*>(output));
          },
          WithoutGil())
      .def(
          "recurrence_backward",
          [](const Kernels& k, Cell cell, Index size, const std::vector<Index>& batch_sizes, bool in_integers,
             const std::vector<Fields<RecurrenceTensors>>& tensors,
             const std::vector<Fields<RecurrenceGradients>>& gradients, Address upstream) {
            k.recurrence_backward({cell, size, std::ssize(tensors), batch_sizes, in_integers},
                                  from_rows<RecurrenceTensors>(tensors), from_rows<RecurrenceGradients>(gradients),
                                  from_python<const float*>(upstream));
          },
          WithoutGil());
}

// Written out because nanobind's arrays take several Python calls to reach PyTorch, and the GIL to free.
nb::object allocate(const std::vector<Index>& shape, const std::vector<Index>& strides) {
  static constexpr const char* kUnclaimed = "dltensor";  // whoever takes the tensor renames the capsule
  return nb::steal(PyCapsule_New(new ArenaTensor(shape, strides), kUnclaimed, [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, kUnclaimed))
      delete static_cast<ArenaTensor*>(PyCapsule_GetPointer(capsule, kUnclaimed));
  }));
}

void bind_descriptions(nb::module_& m) {
  nb::enum_<Algorithm>(m, "Algorithm")
      .value("direct", Algorithm::direct)
      .value("depthwise", Algorithm::depthwise)
      .value("winograd", Algorithm::winograd);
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
      .value("dropout", Opcode::dropout)
      .value("store", Opcode::store)
      .value("sum", Opcode::sum)
      .value("constant", Opcode::constant)
      .value("affine", Opcode::affine)
      .value("add", Opcode::add)
      .value("subtract", Opcode::subtract)
      .value("multiply", Opcode::multiply)
      .value("divide", Opcode::divide)
      .value("square_root", Opcode::square_root)
      .value("select", Opcode::select)
      .value("activate", Opcode::activate)
      .value("slope", Opcode::slope);
  nb::enum_<Cell>(m, "Cell")
      .value("tanh", Cell::tanh)
      .value("relu", Cell::relu)
      .value("gru", Cell::gru)
      .value("lstm", Cell::lstm);

  nb::class_<Attention>(m, "Attention")
      .def(nb::init<Index, Index, Index, Index, Index, Index, Index, float, float, bool, bool, bool, double,
                    std::uint64_t, Index, bool>());
  nb::class_<Axis>(m, "Axis").def(nb::init<Index, Index, Index, Index, Index, Index>());
  nb::class_<Convolution>(m, "Convolution").def(nb::init<Index, Index, Index, Index, Axis, Axis, bool>());
  nb::class_<Tile>(m, "Tile").def(nb::init<int, int>());
  nb::class_<Method>(m, "Method").def(nb::init<Algorithm, Tile, Tile, bool, bool>());
  nb::class_<Activation>(m, "Activation").def(nb::init<ActivationKind, float, float>());
  nb::class_<Epilogue>(m, "Epilogue")
      .def(nb::init<Index, Index, Norm, Index, double, double, Activation, Pool, Axis, Axis, bool>());
  nb::class_<Instruction>(m, "Instruction")
      .def(nb::init<Opcode, int, int, int, int, double, double, ActivationKind, Index>());
  nb::class_<Pointwise>(m, "Pointwise")
      .def(nb::init<std::vector<Instruction>, std::vector<Index>, std::vector<Index>, std::vector<Index>>());
  nb::class_<RowNorm>(m, "RowNorm").def(nb::init<Index, Index, float, bool>());
  nb::class_<RowDropout>(m, "RowDropout").def(nb::init<double, std::uint64_t, Index, Index, Index>());
  nb::class_<CrossEntropy>(m, "CrossEntropy").def(nb::init<Index, Index, Index, double>());
  nb::class_<Adam>(m, "Adam").def(nb::init<double, double, double, double, double, bool, bool>());
  nb::class_<Sgd>(m, "Sgd").def(nb::init<double, double, double, double, bool, bool>());
}

void bind_kernels(nb::module_& m) {
  nb::class_<Kernels> table(m, "Kernels");
  bind_sequence_kernels(table);
  table.def_ro("name", &Kernels::name)
      .def_ro("lanes", &Kernels::lanes)
      .def("gains_from_integers", method(&Kernels::gains_from_integers))
      .def("convolve", method(&Kernels::convolve), WithoutGil())
      .def("convolve_and_activate", method(&Kernels::convolve_and_activate), WithoutGil())
      .def("input_gradient", method(&Kernels::input_gradient), WithoutGil())
      .def("weight_gradient", method(&Kernels::weight_gradient), WithoutGil())
      .def("sum_rows", method(&Kernels::sum_rows), WithoutGil())
      .def("transpose", method(&Kernels::transpose), WithoutGil())
      .def(
          "pointwise",
          [](const Kernels& k, const Pointwise& p, const std::vector<Address>& operands) { k.pointwise(p, operands); },
          WithoutGil())
      .def("cross_entropy_forward", method(&Kernels::cross_entropy_forward), WithoutGil())
      .def("cross_entropy_backward", method(&Kernels::cross_entropy_backward), WithoutGil())
      .def("adam", update_method(&Kernels::adam), WithoutGil())
      .def("sgd", update_method(&Kernels::sgd), WithoutGil())
      .def(
          "epilogue_forward",
          [](const Kernels& kernels, const Epilogue& epilogue, EpilogueAddresses tensors, const AllReduce& all_reduce) {
            kernels.epilogue_forward(epilogue, PythonPeers(all_reduce).joined_to(tensors));
          },
          nb::arg(), nb::arg(), nb::arg().none(), WithoutGil())
      .def(
          "epilogue_backward",
          [](const Kernels& kernels, const Epilogue& epilogue, EpilogueAddresses tensors,
             Fields<EpilogueGradients> gradients, const AllReduce& all_reduce) {
            kernels.epilogue_backward(epilogue, PythonPeers(all_reduce).joined_to(tensors),
                                      std::bit_cast<EpilogueGradients>(gradients));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), WithoutGil());
  m.def("usable_kernels", usable_kernels, nb::rv_policy::reference);
}

}  // namespace
}  // namespace fulltilt

NB_MODULE(_native, m) {
  using namespace fulltilt;
  nb::set_leak_warnings(false);  // cached plans keep descriptions alive until the process ends
  bind_descriptions(m);
  bind_kernels(m);
  m.def("is_amd", is_amd);
  m.def("allocate", allocate);
  m.def("arena_resident_bytes", arena_resident_bytes);
  m.def("use_thread_pool", [](Fields<ThreadPool> functions) { use_thread_pool(std::bit_cast<ThreadPool>(functions)); });
}
