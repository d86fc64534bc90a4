// The tensors of a trace: the real ones that its calls read, and the placeholders that they return.
#pragma once

#include <unordered_map>
#include <vector>

#include "python/tensors.h"
#include "runtime/arena.h"

namespace fulltilt {

class Slots {
 public:
  // What a call finds when it is about to read a real tensor.
  enum class Admission { known, added, unreadable, must_flush };

  Slots() = default;
  Slots(const Slots&) = delete;
  ~Slots() { truncate(0); }

  // The slots that some placeholder is in, or null.
  static Slots* owner_of(nb::handle tensor);

  int size() const { return static_cast<int>(slots_.size()); }
  nb::handle tensor(int slot) const { return slots_.at(slot).tensor; }
  int slot_of(nb::handle placeholder) const;  // or -1

  // `view` is set if the tensor is added.
  Admission admit(nb::handle tensor, int& slot, TensorView& view);
  // If the model leaves no trace on it, it goes to `spare` afterwards, unless that is null.
  void add_placeholder(nb::object placeholder, nb::object* spare);
  // The placeholder leaves, to stand for another value or to become real.
  nb::object take(int slot);
  void truncate(int size);

  // Once a call is deferred. Each returns whether the trace has to be flushed before the model goes on.
  bool copy_exposed(int first_slot);
  bool note_write(int slot);

  // Whether a deferred call reads this tensor's memory, or writes it. One that cannot tell says yes.
  bool reads(nb::handle tensor) const;
  bool writes(nb::handle tensor) const;
  bool has_writes() const { return !written_.empty(); }
  bool is_sole_reader(int slot) const;

  // Those whose placeholders the model still has.
  nb::tuple held() const;
  // Of a real tensor's values as they were when it was first read. Null for a placeholder.
  std::byte* address(int slot) const;

 private:
  struct Slot {
    nb::object tensor, storage;  // a placeholder has no storage
    std::byte* data = nullptr;
    Index bytes = 0;  // of an exposed tensor: one whose memory can change without a word to PyTorch
    std::uint64_t layout = 0;
    Buffer copy = nullptr;
    nb::object* spare = nullptr;
  };

  bool is_written(nb::handle storage) const;

  std::vector<Slot> slots_;
  std::unordered_map<PyObject*, int> real_, readers_;  // by tensor, and the count of those by storage
  std::vector<PyObject*> written_;
  Index copied_bytes_ = 0;
};

// A closer and slower look at an exposed tensor, for those that stay from step to step.
void use_sharing_check(nb::object check);

}  // namespace fulltilt
