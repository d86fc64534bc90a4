// Sees each call of a model, and matches it against the record.
//
// A call that matches takes no Python of ours. Anything else goes to a method of the subclass in lazy/trace.py.
#include <nanobind/stl/optional.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <mutex>
#include <thread>

#include "python/call.h"
#include "python/entry.h"
#include "python/program.h"

namespace fulltilt {
namespace {

constexpr int kMostSlots = 8192;  // in one trace, which bounds the size of a plan

// What is known of a function. Its number in the table of readers comes above these bits.
enum Trait {
  kAnswersItself = 1,   // a placeholder does, since the call asks for nothing but its layout
  kChangesNothing = 2,  // unless it is told to by a keyword
  kTouchesOnlyItsArguments = 4,
  kIsOpened = 8,    // the subclass takes it as a whole
  kOnlyLooks = 16,  // its result has no gradient, and shares no memory with its tensor
  kMayCount = 32,   // it adds to its tensor in place
  kTraitBits = 6,
};

// What a program is asked for: the first item of a request.
enum Request { kFlush, kStep, kPeek, kMaterialize };

struct {
  nb::handle traits, probes, prototype, is_grad_enabled, set_grad_enabled, increment_versions;
  std::size_t quick_probes;  // the first ones. The others' answers change only along with theirs, or between sessions.
} shared;

// Recursive. It needs no atomics, since it is used under the GIL.
class Lock {
 public:
  void lock() {
    while (depth_ && owner_ != std::this_thread::get_id()) {
      const nb::gil_scoped_release released;
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    owner_ = std::this_thread::get_id();
    ++depth_;
  }
  void unlock() { --depth_; }

 private:
  std::thread::id owner_;
  int depth_ = 0;
};

using Locked = std::lock_guard<Lock>;

long traits_of(nb::handle function) {
  if (PyObject* traits = PyDict_GetItem(shared.traits.ptr(), function.ptr())) return PyLong_AsLong(traits);
  const bool is_in_c = PyCFunction_Check(function.ptr()) || Py_TYPE(function.ptr()) == &PyMethodDescr_Type;
  return is_in_c ? kTouchesOnlyItsArguments : 0;
}

class Matcher : public Slots, Listener {
 public:
  virtual ~Matcher() { silence(mode), truncate(0); }

  nb::object handle(const Call& call) override {
    const long traits = traits_of(call.function);
    if (traits & kAnswersItself) return call.run();
    if (traits & kIsOpened) {
      nb::object result = self().attr(FULLTILT_NAME_OF("open"))(call.function, call.args, call.keywords());
      if (!result.is(Py_NotImplemented)) return result;
    }
    nb::object reason = nb::none();
    {
      const Locked locked(lock);
      if (traits & kMayCount && try_to_count(call)) return call.args[0];
      if (const int reader = static_cast<int>(traits >> kTraitBits)) {
        if (nb::object result = try_to_defer(reader, call, reason); result.is_valid()) return result;
      }
      if (traits & kOnlyLooks && size()) {
        if (nb::object result = look(call); result.is_valid()) return result;
      }
      if (size() && call.has_tensor([&](nb::handle tensor) { return slot_of(tensor) >= 0; })) {
        nb::object result = self().attr(FULLTILT_NAME_OF("settle"))(call.function, call.args, call.keywords());
        if (!result.is(Py_NotImplemented)) return result;
      }
      if (size() && !can_go_first(traits, call)) flush();
    }
    ++passed;
    if (!is_observed) return call.run();
    return self().attr("run_in_pytorch")(call.function, call.args, call.keywords(), reason);
  }

  void check_context(bool is_thorough) {
    bool has_changed = false;
    context_.resize(PyTuple_Size(shared.probes.ptr()));
    for (std::size_t at = 0; at < (is_thorough || has_changed ? context_.size() : shared.quick_probes); ++at) {
      nb::object now = checked(PyObject_CallNoArgs(PyTuple_GetItem(shared.probes.ptr(), at)));
      if (now.is(context_[at]) || (context_[at].is_valid() && now.equal(context_[at]))) continue;
      context_[at] = std::move(now);
      has_changed = true;
    }
    if (!has_changed) return;
    try {
      self().attr("change_context")();
    } catch (...) {
      context_.clear();
      throw;
    }
  }

  void forget_context() { context_.clear(); }

  // Runs the deferred calls, and materializes every placeholder that the model still has.
  void flush() {
    const Locked locked(lock);
    if (position == root || is_running_) return;
    const Finally restarting([&] { restart(); });
    const nb::tuple all_held = held();
    run(nb::make_tuple(static_cast<int>(kFlush), all_held,
                       has_choices ? self().attr("also_held")(all_held) : nb::tuple()),
        -1);
    start_again();
  }

  // A flush and `backward()` in one plan. Returns the loss, or None if autograd has to do it and nothing is done.
  nb::object step(int slot) {
    const Locked locked(lock);
    nb::object loss;
    try {
      loss = run(nb::make_tuple(static_cast<int>(kStep), held(), slot), slot);
    } catch (...) {
      restart();
      throw;
    }
    if (!loss.is_none()) start_again();
    return loss;
  }

  // Runs the program for a request. Returns the tensor in `slot`, or True for -1, or None if there is no such program.
  nb::object run(const nb::tuple& request, int slot) {
    is_running_ = true;  // a hook or a patch may lead back to `flush`
    const Finally stopping([&] { is_running_ = false; });
    return is_in_own_context() ? run_here(request, slot) : self().attr("run_in_own_context")(request, slot);
  }

  nb::object run_here(const nb::tuple& request, int slot) {
    auto programs = nb::borrow<nb::list>(position->programs.attr(FULLTILT_NAME_OF("setdefault"))(request, nb::list()));
    for (std::size_t at = 0;; ++at) {
      const bool is_new = at == programs.size();
      if (is_new) programs.append(self().attr("compile")(*request));
      const auto compiled = nb::borrow<nb::tuple>(programs[at]);
      Program& program = nb::cast<Program&>(compiled[0]);
      const Numbers numbers = program.calculation.evaluate(variables);
      if (!numbers && is_new) throw std::logic_error("a program's guards fail where it was compiled");
      if (!numbers) continue;
      if (!program.exists || !program.has_plain_leaves(*this)) return nb::none();
      const auto [cost_line, steps, digest] = nb::cast<std::tuple<int, Index, Index>>(compiled[1]);
      stages += std::ssize(program.stages), cost += static_cast<Index>((*numbers)[cost_line]), size_run += steps;
      path = (path * 1'000'003 + static_cast<std::uint64_t>(digest)) >> 2;
      const bool switches = program.needs_grad_mode && !shared.is_grad_enabled().is(Py_True);
      if (switches) shared.set_grad_enabled(true);
      const Finally switching_back([&] {
        if (switches) shared.set_grad_enabled(false);
      });
      const std::vector<nb::object> tensors = program.run(numbers, *this, self(), all_reduce);
      return slot < 0 ? nb::bool_(true) : tensors[slot];
    }
  }

  // The counts since the last time, for lazy/pacing.py.
  nb::tuple take_tally() {
    const nb::tuple tally = nb::make_tuple(deferred, passed, stages, cost, size_run, path);
    deferred = passed = stages = cost = size_run = 0, path = 0;
    return tally;
  }

  // Forgets the deferred calls.
  void restart() {
    position = root;
    variables.clear();
    truncate(0);
  }

  Entry* new_root() { return &entries_.emplace_back(Entry{{}, {}, Calculation({}), {}, {}, {}, {}, {}, {}, {}}); }

  // For the call that is being recorded.
  void add_entry(nb::object note, std::vector<int> varying, const Calculation& calculation,
                 std::optional<Deferral> deferral) {
    entries_.push_back(
        {signature_, std::move(varying), calculation, std::move(deferral), std::move(note), {}, {}, {}, {}, {}});
    position->children.push_back(&entries_.back());
  }

  void forget_record() {
    root = nullptr;
    restart();
    entries_.clear();
    context_.clear();
  }

  const nb::object mode = new_mode(this);
  Lock lock;
  Entry *root = nullptr, *position = nullptr;  // without a root, PyTorch runs every call
  std::vector<double> variables;
  nb::object copy_of;  // makes a placeholder from a prototype
  nb::object all_reduce = nb::none();
  nb::tuple made_in;  // what the first probes gave when the deferred calls were made
  bool is_observed = false, has_choices = false, is_untidy = false;
  Index deferred = 0, passed = 0, flush_after = -1;  // counts of calls

 private:
  nb::object self() { return nb::find(this); }

  // Each batch norm counts its batches, and PyTorch takes as long for that as a small layer takes here.
  bool try_to_count(const Call& call) {
    if (nb::len(call.args) != 2 || (call.kwargs.is_valid() && nb::len(call.kwargs))) return false;
    const nb::object counter = call.args[0], amount = call.args[1];
    if (!amount.is(nb::int_(1)) || owner_of(counter)) return false;
    check_context(false);
    nb::object storage;
    const auto view = root && !is_observed ? view_of(counter, storage) : std::nullopt;
    if (!view || view->element != Element::int64 || view->count() != 1 || reads(counter)) return false;
    if (counter.attr(FULLTILT_NAME_OF("is_inference"))().is(Py_True)) return false;
    ++*reinterpret_cast<std::uint64_t*>(view->data);
    shared.increment_versions(nb::make_tuple(counter));
    return true;
  }

  // On the side, so that the trace goes on. Null if that would cost too much.
  nb::object look(const Call& call) {
    nb::list args(call.args);
    const int slot = args.size() ? slot_of(args[0]) : -1;
    const nb::object tensor = slot < 0 ? nb::none() : run(nb::make_tuple(static_cast<int>(kPeek), slot), slot);
    if (tensor.is_none()) return {};
    args[0] = tensor;
    return Call{call.function, nb::tuple(args), call.kwargs}.run();
  }

  void start_again() {
    restart();
    if (is_untidy) self().attr("tidy")();
  }

  // Whether this thread is as it was when the calls were made, and no mode is listening.
  bool is_in_own_context() const {
    for (std::size_t at = 0; at < made_in.size(); ++at) {
      if (!checked(PyObject_CallNoArgs(PyTuple_GetItem(shared.probes.ptr(), at))).equal(made_in[at])) return false;
    }
    return !is_any_mode_active();
  }

  // Whether a call on real tensors may run before the calls that have been deferred.
  bool can_go_first(long traits, const Call& call) const {
    if (!(traits & (kChangesNothing | kTouchesOnlyItsArguments))) return false;
    const bool only_reads = traits & kChangesNothing && !call.is_told_to_write();
    return !call.has_tensor([&](nb::handle tensor) {
      return !is_plain_tensor(tensor) || (only_reads ? has_writes() && writes(tensor) : reads(tensor));
    });
  }

  // The result, or null.
  nb::object try_to_defer(int reader, const Call& call, nb::object& reason) {
    check_context(false);
    if (deferred == flush_after || size() >= kMostSlots) flush();
    if (!root) return {};
    const int old_size = size();
    const std::size_t old_variables = variables.size();
    const auto undo = [&] { truncate(old_size), variables.resize(old_variables); };
    const bool is_grad_enabled = shared.is_grad_enabled().is(Py_True);
    Entry* entry = nullptr;
    bool must_flush = false;
    try {
      const auto outcome = signature_.read(reader, is_grad_enabled, call.args, call.kwargs, *this);
      must_flush = outcome == Signature::Outcome::must_flush;
      Numbers numbers;
      if (outcome == Signature::Outcome::read && !(entry = find_entry(numbers))) {
        self().attr("record")(signature_.tokens, signature_.numbers);
        entry = find_entry(numbers);
      }
      if (entry && entry->deferral) {
        // What a call changes must not have been read before, since plans keep no order among the reads.
        const auto was_read = [&](int slot) { return slot < old_size || !is_sole_reader(slot); };
        const bool is_entangled = std::ranges::any_of(entry->deferral->written, was_read);
        must_flush = is_entangled && old_size;
        if (!is_entangled && run_errands(*entry->deferral, *numbers)) return defer(*entry, numbers, old_size);
      }
    } catch (...) {
      if (position != entry && size() >= old_size) undo();
      throw;
    }
    undo();
    if (must_flush) return flush(), try_to_defer(reader, call, reason);
    if (entry && !entry->deferral) reason = entry->note;
    return {};
  }

  // Adds its variables to the trace's.
  Entry* find_entry(Numbers& numbers) {
    const std::size_t old_variables = variables.size();
    auto& children = position->children;
    for (auto child = children.rbegin(); child != children.rend(); ++child) {
      Entry* const entry = *child;
      if (!entry->has_signature(signature_)) continue;
      for (const int at : entry->varying) variables.push_back(signature_.numbers[at]);
      if ((numbers = entry->calculation.evaluate(variables))) return entry;
      variables.resize(old_variables);
    }
    return nullptr;
  }

  bool run_errands(const Deferral& deferral, const std::vector<double>& numbers) {
    for (const auto& [function, slots, lines, makes_tensor] : deferral.errands) {
      const auto args = nb::steal<nb::tuple>(PyTuple_New(std::ssize(slots) + std::ssize(lines)));
      Py_ssize_t at = 0;
      for (const int slot : slots) PyTuple_SetItem(args.ptr(), at++, tensor(slot).inc_ref().ptr());
      for (const int line : lines) PyTuple_SetItem(args.ptr(), at++, PyFloat_FromDouble(numbers[line]));
      const nb::object result = Call{function, args, {}}.run();
      int slot;
      TensorView view;
      if (makes_tensor ? admit(result, slot, view) != Admission::added : !PyObject_IsTrue(result.ptr())) return false;
    }
    return true;
  }

  nb::object defer(Entry& entry, const Numbers& numbers, int old_size) {
    const Deferral& deferral = *entry.deferral;
    if (entry.numbers != numbers) {
      std::vector<nb::object> prototypes;
      for (const auto& [lines, needs_gradient] : deferral.outputs) {
        const Port port(lines, *numbers);
        prototypes.push_back(
            shared.prototype(static_cast<int>(port.element), as_tuple(port.shape), as_tuple(port.strides)));
      }
      entry.spares.assign(prototypes.size(), {});
      entry.prototypes = std::move(prototypes), entry.numbers = numbers;
    }
    bool must_flush = false;
    for (const int slot : deferral.written) must_flush |= note_write(slot);
    must_flush |= copy_exposed(old_size);
    for (std::size_t at = 0; at < deferral.outputs.size(); ++at) {
      nb::object* const spare = deferral.overwritten < 0 ? &entry.spares[at] : nullptr;
      const bool is_reused = spare && spare->is_valid();
      nb::object placeholder = is_reused ? std::move(*spare)
                               : spare   ? copy_of(entry.prototypes[at])
                                         : take(deferral.overwritten);
      if (!is_reused && std::get<1>(deferral.outputs[at]))
        nb::setattr(placeholder, FULLTILT_NAME_OF("requires_grad"), Py_True);
      add_placeholder(std::move(placeholder), spare);
    }
    position = &entry;
    ++deferred;
    nb::object result;
    if (deferral.container.is_none()) {
      result = nb::borrow(tensor(deferral.results[0]));
    } else {
      nb::list results;
      for (const int slot : deferral.results) results.append(tensor(slot));
      result = deferral.container(results);
    }
    if (must_flush) flush();
    return result;
  }

  Index stages = 0, cost = 0, size_run = 0;
  std::uint64_t path = 0;
  bool is_running_ = false;
  std::deque<Entry> entries_;
  Signature signature_;
  std::vector<nb::object> context_;  // what the probes last gave
};

}  // namespace

void bind_matcher(nb::module_& m) {
  nb::enum_<Token>(m, "Token", nb::is_arithmetic())
      .value("slot", Token::slot)
      .value("new_tensor", Token::new_tensor)
      .value("integer", Token::integer)
      .value("real", Token::real)
      .value("object", Token::object)
      .value("tuple", Token::tuple)
      .value("list", Token::list)
      .value("slice", Token::slice);
  nb::enum_<Trait>(m, "Trait", nb::is_arithmetic())
      .value("answers_itself", kAnswersItself)
      .value("changes_nothing", kChangesNothing)
      .value("touches_only_its_arguments", kTouchesOnlyItsArguments)
      .value("is_opened", kIsOpened)
      .value("only_looks", kOnlyLooks)
      .value("may_count", kMayCount);
  nb::enum_<Request>(m, "Request", nb::is_arithmetic())
      .value("flush", kFlush)
      .value("step", kStep)
      .value("peek", kPeek)
      .value("materialize", kMaterialize);
  bind_programs(m);
  bind_mode(m);
  m.attr("TRAIT_BITS") = static_cast<int>(kTraitBits);
  m.def("use_sharing_check", use_sharing_check);
  m.def("use_argument_types", use_argument_types);
  m.def("use_calls", [](nb::dict traits, nb::tuple probes, std::size_t quick_probes, nb::object prototype,
                        nb::object is_grad_enabled, nb::object set_grad_enabled, nb::object increment_versions) {
    shared = {traits.release(),
              probes.release(),
              prototype.release(),
              is_grad_enabled.release(),
              set_grad_enabled.release(),
              increment_versions.release(),
              quick_probes};
  });
  m.def(
      "trace_of",
      [](nb::handle tensor) -> nb::object {
        Slots* const owner = Slots::owner_of(tensor);
        return owner ? nb::find(static_cast<Matcher*>(owner)) : nb::none();
      },
      nb::arg().none());

  nb::class_<Entry>(m, "Entry");
  nb::class_<Deferral>(m, "Deferral")
      .def(nb::init<std::vector<Errand>, std::vector<int>, std::vector<std::tuple<PortLines, bool>>, int,
                    std::vector<int>, nb::object>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  nb::class_<Matcher>(m, "Matcher")
      .def(nb::init<>())
      .def_ro("mode", &Matcher::mode)
      .def("check_context", &Matcher::check_context)
      .def("forget_context", &Matcher::forget_context)
      .def("forget_record", &Matcher::forget_record)
      .def("new_root", &Matcher::new_root, nb::rv_policy::reference)
      .def(
          "use_root", [](Matcher& self, Entry* root) { self.position = self.root = root; }, nb::arg().none())
      .def("add_entry", &Matcher::add_entry, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def_prop_ro("position",
                   [](const Matcher& self) { return self.position != self.root ? self.position->note : nb::none(); })
      .def_ro("variables", &Matcher::variables)
      .def_rw("copy_of", &Matcher::copy_of)
      .def_rw("is_observed", &Matcher::is_observed)
      .def_ro("deferred", &Matcher::deferred)
      .def_rw("flush_after", &Matcher::flush_after)
      .def(
          "slot_of", [](const Matcher& self, nb::handle tensor) { return self.slot_of(tensor); }, nb::arg().none())
      .def("tensor", [](const Matcher& self, int slot) { return nb::borrow(self.tensor(slot)); })
      .def("flush", &Matcher::flush)
      .def("step", &Matcher::step)
      .def("run", &Matcher::run)
      .def("run_here", &Matcher::run_here)
      .def("take_tally", &Matcher::take_tally)
      .def_rw("all_reduce", &Matcher::all_reduce, nb::for_setter(nb::arg().none()))
      .def_rw("made_in", &Matcher::made_in)
      .def_rw("has_choices", &Matcher::has_choices)
      .def_rw("is_untidy", &Matcher::is_untidy)
      .def("held", [](const Matcher& self) { return self.held(); });
}

}  // namespace fulltilt
