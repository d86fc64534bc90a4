// Lets calls pass the engine by, once it has stepped aside for their kind. Deciding that again in Python would add a
// tenth to a small model's call.
#include <vector>

#include "python/call.h"

namespace fulltilt {
namespace {

// Good for `count` calls whose first argument has this tensor's type and size, while the probes answer as they do now.
class Ticket {
 public:
  Ticket(const nb::tuple& probes, nb::handle tensor, nb::object is_training, Index count)
      : input_(type_and_count_of(tensor)), is_training_(std::move(is_training)), count_(count) {
    for (const nb::handle probe : probes) answers_.emplace_back(nb::borrow(probe), probe());
  }

  bool use(nb::handle model, nb::handle first) {
    if (!count_ || !is_plain_tensor(first) || type_and_count_of(first) != input_) return false;
    for (const auto& [probe, answer] : answers_) {
      const nb::object now = checked(PyObject_CallNoArgs(probe.ptr()));
      if (!now.is(answer) && !now.equal(answer)) return false;
    }
    const bool fits = nb::getattr(model, FULLTILT_NAME_OF("training")).is(is_training_);
    count_ -= fits;
    return fits;
  }

  // Returns the calls that were left.
  Index cancel() { return std::exchange(count_, 0); }

 private:
  std::vector<std::pair<nb::object, nb::object>> answers_;
  std::pair<int, Index> input_;
  nb::object is_training_;
  Index count_;
};

}  // namespace

void bind_tickets(nb::module_& m) {
  nb::class_<Ticket>(m, "Ticket")
      .def(nb::init<const nb::tuple&, nb::handle, nb::object, Index>())
      .def("use", &Ticket::use, nb::arg(), nb::arg().none())
      .def("cancel", &Ticket::cancel);
}

}  // namespace fulltilt
