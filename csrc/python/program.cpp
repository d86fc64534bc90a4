#include "python/program.h"

#include <algorithm>

namespace fulltilt {

bool Program::has_plain_leaves(const Slots& slots) const {
  return std::ranges::all_of(leaves, [&](int slot) { return is_plain_leaf(slots.tensor(slot)); });
}

std::vector<nb::object> Program::run(const Numbers& numbers, Slots& slots, nb::handle trace,
                                     nb::handle all_reduce) const {
  std::vector<nb::object> tensors(places);
  std::vector<std::byte*> addresses(places);  // as a tensor was when its call was made. Null for a stage's result.
  for (int slot = 0; slot < slots.size(); ++slot) {
    if ((addresses[slot] = slots.address(slot))) tensors[slot] = nb::borrow(slots.tensor(slot));
  }
  const nb::object results = nb::cast(Results{numbers});
  nb::object run;
  for (const Stage& stage : stages) {
    nb::list made;
    if (!stage.plan.is_none()) {
      nb::list memory;
      for (const int place : stage.inputs) {
        memory.append(addresses[place] ? nb::steal(PyLong_FromVoidPtr(addresses[place])) : tensors[place]);
      }
      made = nb::borrow<nb::list>(stage.plan(results, memory, all_reduce, nb::none()));
    }
    if (!stage.finish.is_none()) {
      if (!run.is_valid()) run = trace.attr(FULLTILT_NAME_OF("new_run"))(results);
      nb::list inputs;
      for (const int place : stage.inputs) inputs.append(tensors[place]);
      stage.finish(run, inputs, made);
    }
    for (std::size_t at = 0; at < stage.outputs.size(); ++at) {
      const auto [place, is_held] = stage.outputs[at];
      tensors[place] = is_held ? slots.take(place) : nb::object(made[at]);
      if (is_held && !swap_if_unshared(tensors[place], made[at])) trace.attr("materialize")(tensors[place], made[at]);
      if (stage.view_offset >= 0 && addresses[stage.inputs[0]]) {
        addresses[place] = addresses[stage.inputs[0]] + static_cast<Index>((*numbers)[stage.view_offset]);
      }
    }
    for (std::size_t at = 0; &stage == stages.data() && at < leaves.size(); ++at) {
      const nb::handle leaf = tensors[leaves[at]], gradient = made[stage.outputs.size() + at];
      if (nb::getattr(leaf, FULLTILT_NAME_OF("grad")).is_none()) {
        nb::setattr(leaf, FULLTILT_NAME_OF("grad"), gradient);
      } else {
        trace.attr(FULLTILT_NAME_OF("accumulate"))(leaf, gradient);
      }
    }
  }
  return tensors;
}

void bind_programs(nb::module_& m) {
  nb::class_<Stage>(m, "Stage")
      .def(nb::init<nb::object, nb::object, std::vector<int>, std::vector<std::pair<int, bool>>, int>(),
           nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg());
  nb::class_<Program>(m, "Program").def(nb::init<Calculation, bool, int, std::vector<Stage>, std::vector<int>, bool>());
}

}  // namespace fulltilt
