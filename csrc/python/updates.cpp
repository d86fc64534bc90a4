// An optimizer's tensors, checked for the kernels that update them.
#include <nanobind/stl/optional.h>

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "python/tensors.h"
#include "runtime/threads.h"

namespace fulltilt {
namespace {

// It holds only addresses, so it must be used at once.
struct Parameters {
  std::vector<Parameter> all;
  nb::list weights;
  Index floats = 0;

  bool is_small() const { return floats < 65'536; }
};

// `state` has up to three lists: the momentum, the variance and the largest variance. `steps` may be empty.
std::optional<Parameters> checked(const nb::list& weights, const nb::list& gradients, const nb::list& state,
                                  const nb::list& steps) {
  Parameters parameters{{}, weights};
  std::vector<float*> occupied;
  for (std::size_t row = 0; row < weights.size(); ++row) {
    const auto weight = view_of_weight(weights[row]);
    if (!weight || weight->element != Element::float32 || !weight->is_dense()) return std::nullopt;
    const auto floats = [](const TensorView& view) { return reinterpret_cast<float*>(view.data); };
    const auto take = [&](nb::handle column, float*& address, bool is_scalar = false) {
      const auto view = view_of_weight(nb::borrow<nb::list>(column)[row]);
      if (!view || view->element != Element::float32) return false;
      address = floats(*view);
      return is_scalar ? view->count() == 1 : view->lies_as(weight->shape, weight->strides);
    };
    Parameter& p = parameters.all.emplace_back(Parameter{weight->count(), floats(*weight), {}, {}, {}, {}, {}});
    float** const kept[]{&p.momentum, &p.variance, &p.largest_variance};
    bool fits = take(gradients, p.gradient) && (steps.size() == 0 || take(steps, p.steps, true));
    for (std::size_t column = 0; column < state.size(); ++column) fits = fits && take(state[column], *kept[column]);
    if (!fits) return std::nullopt;
    parameters.floats += p.size;
    if (p.size) occupied.push_back(p.values);
  }
  std::ranges::sort(occupied);  // a parameter that is listed twice steps twice
  if (std::ranges::adjacent_find(occupied) != occupied.end()) return std::nullopt;
  return parameters;
}

// Those of a group's weights that have a gradient. `names` are those of the state, after that of the steps, or None.
std::optional<Parameters> checked_group(const nb::list& group, const nb::dict& states, const nb::tuple& names) {
  std::unordered_map<PyObject*, PyObject*> by_weight;  // a tensor's hash is written in Python
  for (const auto [weight, state] : states) by_weight.emplace(weight.ptr(), state.ptr());
  nb::list weights, gradients, state;
  std::vector<nb::list> columns(names.size());
  for (const nb::handle weight : group) {
    const nb::object gradient = nb::getattr(weight, FULLTILT_NAME_OF("grad"));
    if (gradient.is_none()) continue;
    weights.append(weight), gradients.append(gradient);
    PyObject* const own = by_weight[weight.ptr()];
    for (std::size_t column = names[0].is_none(); column < columns.size(); ++column) {
      PyObject* const tensor = own && PyDict_Check(own) ? PyDict_GetItem(own, names[column].ptr()) : nullptr;
      if (!tensor) return std::nullopt;
      columns[column].append(nb::handle(tensor));
    }
  }
  for (const nb::list& column : std::span(columns).subspan(1)) state.append(column);
  return checked(weights, gradients, state, columns[0]);
}

double number(nb::handle value) {
  const double result = PyFloat_AsDouble(value.ptr());
  return result == -1 && PyErr_Occurred() ? throw nb::python_error() : result;
}

#define FULLTILT_SETTING(name) number(settings[(FULLTILT_NAME_OF(name))])

// The settings have the names of a parameter group's.
void adam(const Kernels& kernels, const Parameters& parameters, const nb::dict& settings) {
  const nb::object betas = settings[(FULLTILT_NAME_OF("betas"))];
  const Adam adam{FULLTILT_SETTING("lr"),
                  number(betas[0]),
                  number(betas[1]),
                  FULLTILT_SETTING("eps"),
                  FULLTILT_SETTING("weight_decay"),
                  FULLTILT_SETTING("decoupled_weight_decay") != 0,
                  FULLTILT_SETTING("maximize") != 0};
  const nb::gil_scoped_release released;
  const OnOneThread alone(parameters.is_small());
  kernels.adam(adam, parameters.all);
}

void sgd(const Kernels& kernels, const Parameters& parameters, const nb::dict& settings) {
  const Sgd sgd{FULLTILT_SETTING("lr"),           FULLTILT_SETTING("momentum"),      FULLTILT_SETTING("dampening"),
                FULLTILT_SETTING("weight_decay"), FULLTILT_SETTING("nesterov") != 0, FULLTILT_SETTING("maximize") != 0};
  const nb::gil_scoped_release released;
  const OnOneThread alone(parameters.is_small());
  kernels.sgd(sgd, parameters.all);
}

double clip(const Kernels& kernels, const Parameters& parameters, double largest_norm) {
  const nb::gil_scoped_release released;
  const OnOneThread alone(parameters.is_small());
  return kernels.clip(largest_norm, parameters.all);
}

}  // namespace

void bind_updates(nb::module_& m, nb::class_<Kernels>& kernels) {
  nb::class_<Parameters>(m, "Parameters").def_ro("weights", &Parameters::weights);
  m.def("checked_parameters", checked);
  m.def("checked_group", checked_group);
  kernels.def("adam", adam).def("sgd", sgd).def("clip", clip);
}

}  // namespace fulltilt
