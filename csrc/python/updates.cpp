// An optimizer's tensors, checked for the kernels that update them.
#include <nanobind/stl/optional.h>

#include <algorithm>
#include <vector>

#include "python/tensors.h"

namespace fulltilt {
namespace {

// It holds only addresses, so it must be used at once.
struct Parameters {
  std::vector<Parameter> all;
};

// `state` has up to three lists: the momentum, the variance and the largest variance. `steps` may be empty.
std::optional<Parameters> checked(const nb::list& weights, const nb::list& gradients, const nb::list& state,
                                  const nb::list& steps) {
  Parameters parameters;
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
    if (p.size) occupied.push_back(p.values);
  }
  std::ranges::sort(occupied);  // a parameter that is listed twice steps twice
  if (std::ranges::adjacent_find(occupied) != occupied.end()) return std::nullopt;
  return parameters;
}

}  // namespace

void bind_updates(nb::module_& m, nb::class_<Kernels>& kernels) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Parameters>(m, "Parameters");
  m.def("checked_parameters", checked);
  kernels
      .def(
          "adam",
          [](const Kernels& k, const Parameters& parameters, double rate, double beta1, double beta2, double epsilon,
             double decay, bool is_decoupled, bool maximize) {
            k.adam({rate, beta1, beta2, epsilon, decay, is_decoupled, maximize}, parameters.all);
          },
          WithoutGil())
      .def(
          "sgd",
          [](const Kernels& k, const Parameters& parameters, double rate, double momentum, double dampening,
             double decay, bool nesterov,
             bool maximize) { k.sgd({rate, momentum, dampening, decay, nesterov, maximize}, parameters.all); },
          WithoutGil())
      .def(
          "clip", [](const Kernels& k, const Parameters& parameters, double most) { k.clip(most, parameters.all); },
          WithoutGil());
}

}  // namespace fulltilt
