// Replaces attributes for as long as any thread wants that. In Python it would take as long as a small model's step.
#include <vector>

#include "python/tensors.h"

namespace fulltilt {
namespace {

class Patches {
 public:
  // `wrap` takes the original, or None if the owner has none of its own. It returns None to leave it so.
  void add(nb::object owner, nb::object name, nb::object wrap) {
    Patch& patch = patches_.emplace_back(Patch{owner, owner.attr("__dict__"), name, wrap, {}, {}});
    if (users_) apply(patch);
  }

  void enter() {
    if (users_++) return;
    for (Patch& patch : patches_) apply(patch);
  }

  void leave() {
    if (--users_) return;
    for (const Patch& patch : patches_) {
      // Someone may have replaced ours.
      if (patch.replacement.is_none() || !patch.current().is(patch.replacement)) continue;
      patch.original.is_none() ? nb::delattr(patch.owner, patch.name)
                               : nb::setattr(patch.owner, patch.name, patch.original);
    }
  }

 private:
  struct Patch {
    nb::object owner, attributes, name, wrap, original, replacement;

    nb::object current() const {
      return PySequence_Contains(attributes.ptr(), name.ptr()) ? nb::object(attributes[name]) : nb::none();
    }
  };

  static void apply(Patch& patch) {
    if (nb::object current = patch.current(); !current.is(patch.original) && !current.is(patch.replacement)) {
      patch.replacement = patch.wrap(current);
      patch.original = std::move(current);
    }
    if (!patch.replacement.is_none()) nb::setattr(patch.owner, patch.name, patch.replacement);
  }

  std::vector<Patch> patches_;
  int users_ = 0;
};

}  // namespace

void bind_patches(nb::module_& m) {
  nb::class_<Patches>(m, "Patches")
      .def(nb::init<>())
      .def("add", &Patches::add)
      .def("__enter__", &Patches::enter)
      .def("__exit__", [](Patches& self, nb::args) { self.leave(); });
}

}  // namespace fulltilt
