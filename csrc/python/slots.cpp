#include "python/slots.h"

#include <algorithm>
#include <cstring>

#include "runtime/range.h"

namespace fulltilt {
namespace {

constexpr Index kMostCopiedBytes = 16 << 20;  // in one trace
constexpr Index kMostWastedBytes = 64 << 10;  // between the values of a slice that is copied

nb::handle may_share_memory;

struct Place {
  Slots* owner;
  int slot;
};

// Those of all threads, since one may be handed to another thread. Never destroyed, as traces may outlast it.
std::unordered_map<PyObject*, Place>& placeholders() {
  static auto* const all = new std::unordered_map<PyObject*, Place>;
  return *all;
}

// PyTorch marks a storage that NumPy has seen, or that it did not allocate, as one that cannot be resized.
bool is_exposed(nb::handle tensor, nb::handle storage, const TensorView& view) {
  if (storage.attr(FULLTILT_NAME_OF("resizable"))().is(Py_True)) return false;
  if (is_in_arena(view.data)) return may_share_memory(tensor, false).is(Py_True);
  return !is_parameter(tensor) || may_share_memory(tensor).is(Py_True);
}

// Any call that could have changed it otherwise has made it real.
bool is_as_new(nb::handle placeholder) {
  return Py_REFCNT(placeholder.ptr()) == 1 && is_plain_tensor(placeholder) && !is_parameter(placeholder) &&
         nb::getattr(placeholder, FULLTILT_NAME_OF("__weakref__"), nb::handle(Py_True)).is_none() &&
         nb::len(nb::getattr(placeholder, FULLTILT_NAME_OF("__dict__"))) == 0;
}

std::uint64_t digest(const TensorView& view) {
  std::uint64_t digest = view.shape.size();
  for (const auto sizes : {view.shape, view.strides}) {
    for (const Index size : sizes) digest = (digest + size) * 0x9e3779b97f4a7c15u;
  }
  return digest;
}

}  // namespace

void use_sharing_check(nb::object check) { may_share_memory = check.release(); }

Slots* Slots::owner_of(nb::handle tensor) {
  const auto found = placeholders().find(tensor.ptr());
  return found == placeholders().end() ? nullptr : found->second.owner;
}

int Slots::slot_of(nb::handle placeholder) const {
  const auto found = placeholders().find(placeholder.ptr());
  return found != placeholders().end() && found->second.owner == this ? found->second.slot : -1;
}

Slots::Admission Slots::admit(nb::handle tensor, int& slot, TensorView& view) {
  if (const auto found = real_.find(tensor.ptr()); found != real_.end()) {
    // `set_` tells no mode, and nor does a write through NumPy.
    const Slot& known = slots_[slot = found->second];
    const auto now = view_of_weight(tensor);
    const bool is_same = now && now->data == known.data && digest(*now) == known.layout &&
                         (!known.copy || std::memcmp(known.copy.get(), known.data, known.bytes) == 0);
    return is_same && !is_written(known.storage) ? Admission::known : Admission::must_flush;
  }
  nb::object storage;
  const auto found = owner_of(tensor) ? std::nullopt : view_of(tensor, storage);
  if (!found) return Admission::unreadable;
  if (is_written(storage)) return Admission::must_flush;
  view = *found;
  const Index bytes = is_exposed(tensor, storage, view) ? view.span() * bytes_of(view.element) : 0;
  if (bytes > kMostWastedBytes && view.span() > 8 * view.count()) return Admission::unreadable;
  real_.emplace(tensor.ptr(), slot = size());
  ++readers_[storage.ptr()];
  slots_.push_back({nb::borrow(tensor), std::move(storage), view.data, bytes, digest(view)});
  return Admission::added;
}

void Slots::add_placeholder(nb::object placeholder, nb::object* spare) {
  placeholders().emplace(placeholder.ptr(), Place{this, size()});
  slots_.push_back({.tensor = std::move(placeholder), .storage = {}, .spare = spare});
}

nb::object Slots::take(int slot) {
  placeholders().erase(slots_.at(slot).tensor.ptr());
  return std::move(slots_[slot].tensor);
}

void Slots::truncate(int size) {
  if (size == 0) written_.clear(), copied_bytes_ = 0;
  while (this->size() > size) {
    Slot slot = std::move(slots_.back());  // freeing a tensor may run any code, so that comes last
    slots_.pop_back();
    if (!slot.storage.is_valid()) {
      placeholders().erase(slot.tensor.ptr());
      if (slot.spare && slot.tensor.is_valid() && is_as_new(slot.tensor)) *slot.spare = std::move(slot.tensor);
    } else {
      real_.erase(slot.tensor.ptr());
      if (--readers_[slot.storage.ptr()] == 0) readers_.erase(slot.storage.ptr());
    }
  }
}

bool Slots::copy_exposed(int first_slot) {
  for (Slot& slot : std::span(slots_).subspan(first_slot)) {
    if (!slot.bytes) continue;
    if ((copied_bytes_ += slot.bytes) > kMostCopiedBytes) return true;
    slot.copy = allocate_floats(ceil_div(slot.bytes, sizeof(float)));
    std::memcpy(slot.copy.get(), slot.data, slot.bytes);
  }
  return false;
}

bool Slots::note_write(int slot) {
  written_.push_back(slots_[slot].storage.ptr());
  return std::exchange(slots_[slot].bytes, 0) != 0 && may_share_memory(slots_[slot].tensor).is(Py_True);
}

bool Slots::is_written(nb::handle storage) const {
  return std::ranges::find(written_, storage.ptr()) != written_.end();
}

bool Slots::reads(nb::handle tensor) const {
  const nb::object storage = storage_of(tensor);
  return !storage.is_valid() || readers_.contains(storage.ptr());
}

bool Slots::writes(nb::handle tensor) const {
  const nb::object storage = storage_of(tensor);
  return !storage.is_valid() || is_written(storage);
}

bool Slots::is_sole_reader(int slot) const { return readers_.at(slots_[slot].storage.ptr()) == 1; }

nb::tuple Slots::held() const {
  std::vector<Index> held;
  for (int at = 0; at < size(); ++at) {
    const Slot& slot = slots_[at];
    if (slot.tensor.is_valid() && !slot.storage.is_valid() && Py_REFCNT(slot.tensor.ptr()) > 1) held.push_back(at);
  }
  return as_tuple(held);
}

std::byte* Slots::address(int slot) const {
  return slots_[slot].copy ? reinterpret_cast<std::byte*>(slots_[slot].copy.get()) : slots_[slot].data;
}

}  // namespace fulltilt
