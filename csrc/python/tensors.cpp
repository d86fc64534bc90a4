#include "python/tensors.h"

#include <nanobind/stl/array.h>

#include <algorithm>
#include <bit>

#include "runtime/dlpack.h"
#include "runtime/host_product.h"
#include "runtime/threads.h"

namespace fulltilt {
namespace {

// An AtenTensorHandle points at a tensor, which is one pointer: the one that Python shows as `_cdata`. A tensor's
// Python object holds that pointer, and `use_torch` finds out where.
using Handle = void* const*;

struct Interface {
  std::int32_t (*get_layout)(Handle, std::int32_t*);
  std::int32_t (*get_device_type)(Handle, std::int32_t*);
  std::int32_t (*get_dtype)(Handle, std::int32_t*);
  std::int32_t (*get_numel)(Handle, Index*);
  std::int32_t (*get_dim)(Handle, Index*);
  std::int32_t (*get_sizes)(Handle, Index**);
  std::int32_t (*get_strides)(Handle, Index**);
  std::int32_t (*get_data_ptr)(Handle, void**);
  std::int32_t (*create_tensor_from_blob)(const void*, Index rank, const Index* shape, const Index* strides,
                                          Index offset, std::int32_t dtype, std::int32_t device, std::int32_t number,
                                          Handle*);
  std::int32_t (*delete_tensor_object)(Handle);
  std::int32_t (*cpu_addmm_out)(Handle out, Handle addend, Handle left, Handle right, double beta, double alpha);
  std::int32_t (*layout_strided)();
  std::int32_t (*device_type_cpu)();
  std::int32_t (*dtypes[kElementBytes.size()])();  // by `Element`
};

// The references are never given back, since tensors may be freed while the process exits.
struct {
  Interface c;
  std::int32_t strided, cpu, dtypes[kElementBytes.size()];
  std::size_t handle_offset;
  nb::handle tensor, parameter, makers[kElementBytes.size()];
  // From engine/internals.py.
  nb::handle pointer_name, hook_names[2], from_dlpack, swap, use_count, storage_use_count;
} torch;

Handle handle_of(nb::handle tensor) { return reinterpret_cast<Handle>(tensor.ptr()) + torch.handle_offset; }

void find_handles(nb::handle sample) {
  void* const pointer = PyLong_AsVoidPtr(nb::getattr(sample, torch.pointer_name).ptr());
  const auto words = nb::cast<std::size_t>(sample.type().attr("__basicsize__")) / sizeof(void*);
  const Handle first = reinterpret_cast<Handle>(sample.ptr());
  torch.handle_offset = std::find(first, first + words, pointer) - first;
  if (torch.handle_offset == words) throw nb::attribute_error("this torch lays its tensors out in an unknown way");
}

bool is_strided_on_cpu(Handle handle) {
  std::int32_t layout, device;
  torch.c.get_layout(handle, &layout);
  torch.c.get_device_type(handle, &device);
  return layout == torch.strided && device == torch.cpu;
}

std::optional<TensorView> view_through(Handle handle) {
  std::int32_t dtype;
  torch.c.get_dtype(handle, &dtype);
  const auto* known = std::ranges::find(torch.dtypes, dtype);
  Index rank, *shape, *strides;
  void* data;
  if (known == std::end(torch.dtypes) || torch.c.get_dim(handle, &rank) || torch.c.get_sizes(handle, &shape) ||
      torch.c.get_strides(handle, &strides) || torch.c.get_data_ptr(handle, &data)) {
    return std::nullopt;
  }
  const auto size = static_cast<std::size_t>(rank);
  return TensorView{
      static_cast<Element>(known - torch.dtypes), {shape, size}, {strides, size}, static_cast<std::byte*>(data)};
}

// A tensor over memory that is not its own. Running out of memory is the only way for these calls to fail.
struct Borrowed {
  Handle handle = nullptr;

  Borrowed(Element element, const HostMatrix& m) {
    const std::int32_t dtype = torch.dtypes[static_cast<int>(element)];
    if (torch.c.create_tensor_from_blob(m.data, 2, m.shape, m.strides, 0, dtype, torch.cpu, 0, &handle))
      throw std::bad_alloc();
  }
  ~Borrowed() { torch.c.delete_tensor_object(handle); }
};

void multiply_in_torch(Element element, const HostMatrix& left, const HostMatrix& right, const HostMatrix& out,
                       bool accumulate) {
  const Borrowed a(element, left), b(element, right), c(element, out);
  confined_to_this_thread([&] {
    if (torch.c.cpu_addmm_out(c.handle, c.handle, a.handle, b.handle, accumulate, 1)) throw std::bad_alloc();
  });
}

}  // namespace

Index TensorView::count() const {
  Index count = 1;
  for (const Index size : shape) count *= size;
  return count;
}

Index TensorView::span() const {
  Index span = 1;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) span += (shape[dim] - 1) * strides[dim];
  return span;
}

bool TensorView::is_dense() const {
  // From the innermost outwards, each dimension must step over all those before it.
  const Index total = count();
  for (Index step = 1; step < total;) {
    std::size_t dim = 0;
    while (dim < shape.size() && (shape[dim] == 1 || strides[dim] != step)) ++dim;
    if (dim == shape.size()) return false;
    step *= shape[dim];
  }
  return true;
}

bool TensorView::lies_as(std::span<const Index> other_shape, std::span<const Index> other_strides) const {
  if (!std::ranges::equal(shape, other_shape)) return false;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] > 1 && strides[dim] != other_strides[dim]) return false;
  }
  return true;
}

bool is_tensor(nb::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(torch.tensor.ptr()));
}
bool is_parameter(nb::handle object) { return object.type().is(torch.parameter); }
bool is_plain_tensor(nb::handle object) { return object.type().is(torch.tensor) || is_parameter(object); }

std::optional<TensorView> view_of_weight(nb::handle tensor) {
  if (!is_plain_tensor(tensor)) return std::nullopt;
  return is_strided_on_cpu(handle_of(tensor)) ? view_through(handle_of(tensor)) : std::nullopt;
}

std::pair<int, Index> type_and_count_of(nb::handle tensor) {
  std::int32_t dtype = 0;
  Index count = 0;
  torch.c.get_dtype(handle_of(tensor), &dtype), torch.c.get_numel(handle_of(tensor), &count);
  return {dtype, count};
}

nb::object storage_of(nb::handle tensor) {
  PyObject* storage = PyObject_CallMethodObjArgs(tensor.ptr(), FULLTILT_NAME_OF("untyped_storage").ptr(), nullptr);
  if (!storage) {
    if (!PyErr_ExceptionMatches(PyExc_RuntimeError)) throw nb::python_error();
    PyErr_Clear();
  }
  return nb::steal(storage);
}

std::optional<TensorView> view_of(nb::handle object, nb::object& storage) {
  if (!is_plain_tensor(object)) return std::nullopt;
  if (!is_strided_on_cpu(handle_of(object)) || !(storage = storage_of(object)).is_valid()) return std::nullopt;
  if (!is_parameter(object) && (nb::getattr(object, FULLTILT_NAME_OF("is_nested")).is(Py_True) ||
                                object.attr(FULLTILT_NAME_OF("is_neg"))().is(Py_True))) {
    return std::nullopt;
  }
  const auto view = view_through(handle_of(object));
  return view && view->data && view->count() ? view : std::nullopt;
}

bool is_plain_leaf(nb::handle tensor) {
  const auto has = [&](nb::handle name) { return PyObject_IsTrue(nb::getattr(tensor, name).ptr()); };
  return has(FULLTILT_NAME_OF("is_leaf")) && nb::cast<Index>(torch.use_count(tensor)) == 1 &&
         std::ranges::none_of(torch.hook_names, has);
}

bool swap_if_unshared(nb::handle placeholder, nb::handle tensor) {
  if (nb::cast<Index>(torch.use_count(placeholder)) > 1) return false;
  const auto done = nb::steal(PyObject_CallFunctionObjArgs(torch.swap.ptr(), placeholder.ptr(), tensor.ptr(), nullptr));
  if (!done.is_valid()) PyErr_Clear();
  return done.is_valid();
}

std::array<Index, 4> count_holders(nb::handle tensor, nb::handle storage) {
  return {Py_REFCNT(tensor.ptr()), Py_REFCNT(storage.ptr()), nb::cast<Index>(torch.use_count(tensor)),
          nb::cast<Index>(torch.storage_use_count(nb::getattr(storage, torch.pointer_name)))};
}

nb::tuple as_tuple(std::span<const Index> sizes) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(std::ssize(sizes)));
  for (Py_ssize_t at = 0; at < std::ssize(sizes); ++at)
    PyTuple_SetItem(tuple.ptr(), at, PyLong_FromLongLong(sizes[at]));
  return tuple;
}

nb::object new_tensor(Element element, nb::handle shape, nb::handle strides) {
  return torch.makers[static_cast<int>(element)](shape, strides);
}

// Written out because nanobind's arrays take several Python calls to reach PyTorch, and the GIL to free.
nb::object new_large_tensor(std::span<const Index> shape, std::span<const Index> strides) {
  static constexpr const char* kUnclaimed = "dltensor";  // whoever takes the tensor renames the capsule
  return torch.from_dlpack(nb::steal(PyCapsule_New(new ArenaTensor(shape, strides), kUnclaimed, [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, kUnclaimed))
      delete static_cast<ArenaTensor*>(PyCapsule_GetPointer(capsule, kUnclaimed));
  })));
}

void bind_tensors(nb::module_& m) {
  using Functions = std::array<std::uintptr_t, sizeof(Interface) / sizeof(std::uintptr_t)>;
  m.def("use_torch", [](Functions functions, nb::tuple objects) {
    torch.c = std::bit_cast<Interface>(functions);
    std::size_t at = 0;
    for (nb::handle& maker : torch.makers) maker = nb::object(objects[at++]).release();
    for (nb::handle* each :
         {&torch.tensor, &torch.parameter, &torch.pointer_name, &torch.hook_names[0], &torch.hook_names[1],
          &torch.from_dlpack, &torch.swap, &torch.use_count, &torch.storage_use_count}) {
      *each = nb::object(objects[at++]).release();
    }
    torch.strided = torch.c.layout_strided(), torch.cpu = torch.c.device_type_cpu();
    std::ranges::transform(torch.c.dtypes, torch.dtypes, [](auto code) { return code(); });
    host_product = multiply_in_torch;
    find_handles(torch.makers[0].attr("__self__"));
  });
  m.def(
      "is_float_array",
      [](nb::handle object) {
        nb::object storage;
        const auto view = view_of(object, storage);
        return view && view->element != Element::boolean && view->element != Element::int64;
      },
      nb::arg().none());
  // Whether each value of an int64 tensor is `ignored`, or from `least` to below `limit`.
  m.def("is_in_range", [](nb::handle tensor, double least, double limit, double ignored) {
    const TensorView view = *view_of_weight(tensor);
    const auto fits = [&](const auto& fits, const Index* values, std::size_t dim) -> bool {
      const bool is_last = dim + 1 >= view.shape.size();
      const Index size = view.shape.empty() ? 1 : view.shape[dim], stride = view.shape.empty() ? 0 : view.strides[dim];
      for (Index at = 0; at < (stride ? size : 1); ++at, values += stride) {
        const auto value = static_cast<double>(*values);
        if (!(is_last ? (least <= value && value < limit) || value == ignored : fits(fits, values, dim + 1)))
          return false;
      }
      return true;
    };
    return fits(fits, reinterpret_cast<const Index*>(view.data), 0);
  });
}

}  // namespace fulltilt
