// An optimizer's tensors, checked for the kernels that update them.
#include <nanobind/stl/optional.h>

#include <algorithm>
#include <vector>

#include "python/tensors.h"
#include "runtime/threads.h"

namespace fulltilt {
namespace {

// It holds only addresses, so it must be used at once.
struct Parameters {
  std::vector<Parameter> all;
  std::vector<std::vector<const float*>> other_gradients;
  nb::list weights;
  Index floats = 0;

  bool is_small() const { return floats < 65'536; }

  // `state` is up to three of these: the momentum, the variance and the largest variance. `steps` may be null.
  bool add(nb::handle tensor, nb::handle gradient, std::span<const nb::handle> state, nb::handle steps) {
    const auto weight = view_of_weight(tensor);
    if (!weight || weight->element != Element::float32 || !weight->is_dense()) return false;
    const auto take = [&](nb::handle other, float*& address, bool is_scalar = false) {
      const auto view = view_of_weight(other);
      if (!view || view->element != Element::float32) return false;
      address = reinterpret_cast<float*>(view->data);
      return is_scalar ? view->count() == 1 : view->lies_as(weight->shape, weight->strides);
    };
    Parameter p{weight->count(), reinterpret_cast<float*>(weight->data), {}, {}, {}, {}, {}};
    float** const kept[]{&p.momentum, &p.variance, &p.largest_variance};
    bool fits = take(gradient, p.gradient) && (!steps.is_valid() || take(steps, p.steps, true));
    for (std::size_t at = 0; at < state.size(); ++at) fits = fits && take(state[at], *kept[at]);
    all.push_back(p), weights.append(tensor), floats += p.size;
    return fits;
  }

  // For each parameter: where its new values go, followed by the other workers' gradients.
  void share(const nb::list& places) {
    other_gradients.assign(all.size(), {});
    for (std::size_t row = 0; row < all.size(); ++row) {
      for (const nb::handle place : nb::borrow<nb::list>(places[row])) {
        const auto view = view_of_weight(place);
        if (!view || view->element != Element::float32 || !view->is_dense() || view->count() != all[row].size) {
          throw nb::value_error("a shared place must be like its shard");
        }
        float* const address = reinterpret_cast<float*>(view->data);
        if (all[row].shared_values) {
          other_gradients[row].push_back(address);
        } else {
          all[row].shared_values = address;
        }
      }
      all[row].other_gradients = other_gradients[row];
    }
  }

  // A parameter that is listed twice steps twice.
  std::optional<Parameters> unless_repeated() && {
    std::vector<float*> occupied;
    occupied.reserve(all.size());
    for (const Parameter& p : all) {
      if (p.size) occupied.push_back(p.values);
    }
    std::ranges::sort(occupied);
    if (std::ranges::adjacent_find(occupied) != occupied.end()) return std::nullopt;
    return std::move(*this);
  }
};

// `state` has a list for each kind of state. `steps` may be empty.
std::optional<Parameters> checked(const nb::list& weights, const nb::list& gradients, const nb::list& state,
                                  const nb::list& steps) {
  Parameters parameters;
  std::vector<nb::handle> own(state.size());
  for (std::size_t row = 0; row < weights.size(); ++row) {
    for (std::size_t at = 0; at < own.size(); ++at) own[at] = nb::borrow<nb::list>(state[at])[row];
    const nb::handle count = steps.size() ? nb::handle(steps[row]) : nb::handle();
    if (!parameters.add(weights[row], gradients[row], own, count)) return std::nullopt;
  }
  return std::move(parameters).unless_repeated();
}

// Those of a group's weights that have a gradient. `names` are those of the state, after that of the steps, or None.
std::optional<Parameters> checked_group(const nb::list& group, const nb::dict& states, const nb::tuple& names) {
  std::vector<std::pair<PyObject*, PyObject*>> by_weight;  // a tensor's hash is written in Python
  by_weight.reserve(states.size());
  for (const auto [weight, state] : states) by_weight.emplace_back(weight.ptr(), state.ptr());
  std::ranges::sort(by_weight);
  Parameters parameters;
  parameters.all.reserve(group.size());
  std::vector<nb::handle> own(names.size());
  for (const nb::handle weight : group) {
    const nb::object gradient = nb::getattr(weight, FULLTILT_NAME_OF("grad"));
    if (gradient.is_none()) continue;
    const auto found = std::ranges::lower_bound(by_weight, weight.ptr(), {}, [](auto pair) { return pair.first; });
    const bool has_state = found != by_weight.end() && found->first == weight.ptr() && PyDict_Check(found->second);
    for (std::size_t at = names[0].is_none(); at < own.size(); ++at) {
      if (!has_state || !(own[at] = PyDict_GetItem(found->second, names[at].ptr())).is_valid()) return std::nullopt;
    }
    if (!parameters.add(weight, gradient, std::span(own).subspan(1), own[0])) return std::nullopt;
  }
  return std::move(parameters).unless_repeated();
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
  nb::class_<Parameters>(m, "Parameters").def_ro("weights", &Parameters::weights).def("share", &Parameters::share);
  m.def("checked_parameters", checked);
  m.def("checked_group", checked_group);
  kernels.def("adam", adam).def("sgd", sgd).def("clip", clip);
}

}  // namespace fulltilt
