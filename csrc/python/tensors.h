// What the extension knows of PyTorch. It links nothing: Python hands over the functions of the stable C interface.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <optional>
#include <span>

#include "api.h"

namespace nb = nanobind;

namespace fulltilt {

constexpr std::array<Index, 5> kElementBytes{4, 1, 8, 2, 2};
constexpr Index bytes_of(Element element) { return kElementBytes[static_cast<int>(element)]; }

// Values in this process's memory. The spans last until the tensor's shape changes.
struct TensorView {
  Element element;
  std::span<const Index> shape, strides;
  std::byte* data;

  Index count() const;
  Index span() const;  // the number of places from the first value to the last
  bool is_dense() const;
  // Strides count only where a size is over 1.
  bool lies_as(std::span<const Index> other_shape, std::span<const Index> other_strides) const;
};

bool is_tensor(nb::handle object);
bool is_plain_tensor(nb::handle object);  // a Tensor or a Parameter, and no subclass
bool is_parameter(nb::handle object);

// For a weight, its gradient or its optimizer's state, which nothing can have wrapped.
std::optional<TensorView> view_of_weight(nb::handle tensor);
// For any object. Sparse, nested, batched and negated tensors have no view.
std::optional<TensorView> view_of(nb::handle object, nb::object& storage);
// Of any plain tensor. The type is PyTorch's own code for it.
std::pair<int, Index> type_and_count_of(nb::handle tensor);
// Null if it has none.
nb::object storage_of(nb::handle tensor);

// Whether only its `grad` would notice a backward pass. Whoever has hooked its accumulator also holds that.
bool is_plain_leaf(nb::handle tensor);
// Exchanges what two Python objects stand for, unless something other than Python holds the first.
bool swap_if_unshared(nb::handle placeholder, nb::handle tensor);
// Changes whenever anything starts or stops holding the tensor or its storage.
std::array<Index, 4> count_holders(nb::handle tensor, nb::handle storage);

nb::tuple as_tuple(std::span<const Index> sizes);
nb::object new_tensor(Element element, nb::handle shape, nb::handle strides);
// From the arena, and float32.
nb::object new_large_tensor(std::span<const Index> shape, std::span<const Index> strides);

// A Python string that is made once.
#define FULLTILT_NAME_OF(text)                                      \
  [] {                                                              \
    static PyObject* const name = PyUnicode_InternFromString(text); \
    return nb::handle(name);                                        \
  }()

void bind_tensors(nb::module_&);
void bind_plans(nb::module_&);
void bind_matcher(nb::module_&);
void bind_updates(nb::module_&, nb::class_<Kernels>&);
void bind_patches(nb::module_&);
void bind_tickets(nb::module_&);

}  // namespace fulltilt
