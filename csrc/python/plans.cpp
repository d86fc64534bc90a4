// Plans as Python makes and runs them.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <cstring>

#include "plans/plan.h"
#include "python/ports.h"
#include "runtime/dlpack.h"

namespace fulltilt {
namespace {

constexpr Index kSmallestInArena = 16'384;  // floats. The C library reuses smaller blocks by itself.
constexpr Index kLargestSpare = 8192;

// Sums through a Python function from bytes to as many bytes. What it raises passes through the kernel.
struct PythonPeers : Peers {
  explicit PythonPeers(nb::handle function) : Peers{call}, function(function) {}

  static void call(const Peers& self, std::span<double> values) {
    const nb::gil_scoped_acquire gil;
    const nb::handle function = static_cast<const PythonPeers&>(self).function;
    const auto totals = nb::cast<nb::bytes>(function(nb::bytes(values.data(), values.size_bytes())));
    if (totals.size() != values.size_bytes()) throw nb::value_error("the totals must be as many as the values");
    std::memcpy(values.data(), totals.data(), totals.size());
  }

  nb::handle function;
};

using InstructionLines = std::tuple<Opcode, int, int, int, int, int, int, ActivationKind>;
using ProgramLines = std::tuple<std::vector<InstructionLines>, std::vector<int>, std::vector<int>, std::vector<int>>;
using StepLines = std::pair<nb::object, std::vector<std::pair<int, int>>>;

// `work` is the number of a kernel, or a pointwise program.
Step step_from(const StepLines& lines) {
  const auto& [work, operands] = lines;
  Step step;
  for (const auto& [place, line] : operands) step.operands.push_back({place, line});
  if (nb::isinstance<nb::int_>(work)) {
    const StepKind& kind = step_kinds()[nb::cast<std::size_t>(work)];
    if (kind.words != operands.size()) nb::raise("%s takes %zu words, not %zu", kind.name, kind.words, operands.size());
    step.work = &kind;
  } else {
    auto [program, shape, strides, offsets] = nb::cast<ProgramLines>(work);
    PointwiseLines pointwise{{}, std::move(shape), std::move(strides), std::move(offsets)};
    for (const auto& [opcode, a, b, c, operand, first, second, kind] : program) {
      pointwise.program.push_back(
          {opcode, a, b, c, operand, static_cast<double>(first), static_cast<double>(second), kind});
    }
    step.work = std::move(pointwise);
  }
  return step;
}

// A gradient from the step before. Making and freeing a small tensor takes longer than computing it.
struct Spare {
  nb::object tensor, storage;
  std::byte* data = nullptr;
  std::array<Index, 4> holders{};

  void keep(nb::object&& made) {
    tensor = std::move(made), storage = storage_of(tensor), data = view_of_weight(tensor).value().data;
    holders = count_holders(tensor, storage);
  }

  // Only if it is just as it was made, so that nobody can tell.
  bool is_free_for(const Port& port) const {
    if (!tensor.is_valid() || count_holders(tensor, storage) != holders) return false;
    const auto view = view_of_weight(tensor);
    return view && view->data == data && view->element == port.element && view->lies_as(port.shape, port.strides) &&
           nb::getattr(tensor, FULLTILT_NAME_OF("requires_grad")).is(Py_False);
  }
};

// A plan with the tensors that it reads, followed by those that it makes.
class PlanOfTensors {
 public:
  PlanOfTensors(const Kernels& kernels, std::vector<PortLines> inputs, std::vector<PortLines> outputs,
                const std::vector<std::tuple<int, int, int>>& blocks, const std::vector<StepLines>& steps,
                nb::object conform, int cost_line, std::size_t recycled)
      : kernels_(kernels),
        inputs_(std::move(inputs)),
        outputs_(std::move(outputs)),
        conform_(std::move(conform)),
        spares_(recycled) {
    plan_.cost_line = cost_line;
    plan_.tensors = static_cast<int>(inputs_.size() + outputs_.size());
    for (const auto& [bytes, first, last] : blocks) plan_.blocks.push_back({bytes, first, last});
    for (const StepLines& step : steps) plan_.steps.push_back(step_from(step));
  }

  // Each input is an address, or a tensor, which is copied if it is not as the plan expects.
  nb::list run(const Results& results, nb::handle inputs, nb::handle all_reduce, nb::handle seconds) {
    if (!sized_ || sized_->numbers != results.numbers) sized_ = std::make_shared<Sized>(*this, results.numbers);
    const std::shared_ptr<const Sized> sized = sized_;  // another thread may replace it
    std::vector<std::byte*> tensors;
    tensors.reserve(plan_.tensors);
    std::vector<nb::object> copies;
    for (const nb::handle input : inputs) {
      const Port& port = sized->inputs.at(tensors.size());
      tensors.push_back(PyLong_Check(input.ptr()) ? static_cast<std::byte*>(PyLong_AsVoidPtr(input.ptr()))
                                                  : address_in(port, input, copies));
    }
    if (tensors.size() != inputs_.size()) throw nb::value_error("the plan has more inputs");
    nb::list outputs;
    for (const Output& output : sized->outputs) {
      const std::size_t left = plan_.tensors - tensors.size();
      Spare* const spare = left <= spares_.size() && output.is_small ? &spares_[left - 1] : nullptr;
      if (spare && !spare->is_free_for(output.port)) spare->keep(output.make());
      const nb::object tensor = spare ? spare->tensor : output.make();
      tensors.push_back(spare ? spare->data : view_of_weight(tensor).value().data);
      outputs.append(tensor);
    }
    std::vector<double> times(seconds.is_none() ? 0 : plan_.steps.size());
    {
      const PythonPeers peers(all_reduce);
      const Run run{kernels_, all_reduce.is_none() ? nullptr : &peers};
      const nb::gil_scoped_release released;
      sized->layout.run(run, tensors, times.empty() ? nullptr : times.data());
    }
    if (!seconds.is_none()) seconds.attr("extend")(times);
    return outputs;
  }

 private:
  struct Output {
    Port port;
    nb::object shape, strides;  // null for a tensor from the arena
    bool is_small;

    nb::object make() const {
      return shape.is_valid() ? new_tensor(port.element, shape, strides) : new_large_tensor(port.shape, port.strides);
    }
  };

  struct Sized {
    Sized(const PlanOfTensors& plan, Numbers given) : numbers(std::move(given)), layout(plan.plan_, *numbers) {
      for (const PortLines& lines : plan.inputs_) inputs.emplace_back(lines, *numbers);
      for (const PortLines& lines : plan.outputs_) {
        Output& output = outputs.emplace_back(Output{{lines, *numbers}, {}, {}, false});
        const Port& port = output.port;
        const Index count = TensorView{port.element, port.shape, port.strides, nullptr}.count();
        output.is_small = count <= kLargestSpare;
        if (port.element != Element::float32 || count < kSmallestInArena ||
            port.shape.size() > ArenaTensor::kMostDimensions) {
          output.shape = as_tuple(port.shape), output.strides = as_tuple(port.strides);
        }
      }
    }

    Numbers numbers;
    Layout layout;
    std::vector<Port> inputs;
    std::vector<Output> outputs;
  };

  std::byte* address_in(const Port& port, nb::handle tensor, std::vector<nb::object>& copies) const {
    nb::object storage;
    const auto view = view_of(tensor, storage);
    if (view && view->element == port.element && view->lies_as(port.shape, port.strides)) return view->data;
    copies.push_back(conform_(tensor, static_cast<int>(port.element), as_tuple(port.shape), as_tuple(port.strides)));
    return view_of_weight(copies.back()).value().data;
  }

  const Kernels& kernels_;
  std::vector<PortLines> inputs_, outputs_;
  nb::object conform_;
  std::vector<Spare> spares_;  // for the last outputs, from the end
  Plan plan_;
  std::shared_ptr<const Sized> sized_;
};

}  // namespace

void bind_plans(nb::module_& m) {
  nb::enum_<Arithmetic>(m, "Arithmetic")
      .value("constant", Arithmetic::constant)
      .value("variable", Arithmetic::variable)
      .value("add", Arithmetic::add)
      .value("subtract", Arithmetic::subtract)
      .value("multiply", Arithmetic::multiply)
      .value("divide", Arithmetic::divide)
      .value("floor_divide", Arithmetic::floor_divide)
      .value("require_less", Arithmetic::require_less)
      .value("require_at_least", Arithmetic::require_at_least)
      .value("require_equal", Arithmetic::require_equal)
      .value("require_unequal", Arithmetic::require_unequal);
  enum class Kernel : std::size_t {};
  nb::enum_<Kernel> kernels(m, "Kernel");
  for (std::size_t number = 0; number < step_kinds().size(); ++number)
    kernels.value(step_kinds()[number].name, Kernel{number});

  nb::class_<Results>(m, "Numbers").def("__getitem__", [](const Results& self, std::size_t line) {
    return self.numbers->at(line);
  });
  nb::class_<Calculation>(m, "Calculation")
      .def("__init__",
           [](Calculation* self, const std::vector<std::tuple<Arithmetic, double, int>>& given) {
             std::vector<Line> lines;
             for (const auto& [arithmetic, a, b] : given) lines.push_back({arithmetic, a, b});
             new (self) Calculation(std::move(lines));
           })
      .def("evaluate", [](Calculation& self, const std::vector<double>& variables) -> std::optional<Results> {
        if (Numbers numbers = self.evaluate(variables)) return Results{std::move(numbers)};
        return std::nullopt;
      });
  nb::class_<PlanOfTensors>(m, "Plan")
      .def(nb::init<const Kernels&, std::vector<PortLines>, std::vector<PortLines>,
                    const std::vector<std::tuple<int, int, int>>&, const std::vector<StepLines>&, nb::object, int,
                    std::size_t>())
      .def("run", &PlanOfTensors::run, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
}

}  // namespace fulltilt
