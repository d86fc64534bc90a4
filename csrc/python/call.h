// A call to PyTorch, as a torch function mode gets it.
#pragma once

#include "python/tensors.h"

namespace fulltilt {

template <class Undo>
struct Finally {
  explicit Finally(Undo undo) : undo(undo) {}
  ~Finally() { undo(); }
  Undo undo;
};

inline nb::object checked(PyObject* result) { return result ? nb::steal(result) : throw nb::python_error(); }

// Whether `test` holds for some tensor among the arguments.
template <class Test>
bool any_tensor(nb::handle argument, const Test& test) {
  PyObject* const object = argument.ptr();
  if (is_tensor(argument)) return test(argument);
  if (const bool is_tuple = PyTuple_Check(object); is_tuple || PyList_Check(object)) {
    for (Py_ssize_t at = 0; at < (is_tuple ? PyTuple_Size(object) : PyList_Size(object)); ++at) {
      if (any_tensor(is_tuple ? PyTuple_GetItem(object, at) : PyList_GetItem(object, at), test)) return true;
    }
  } else if (PyDict_Check(object)) {
    PyObject *name, *value;
    for (Py_ssize_t at = 0; PyDict_Next(object, &at, &name, &value);) {
      if (any_tensor(value, test)) return true;
    }
  }
  return false;
}

struct Call {
  nb::handle function, args, kwargs;  // the last may be null

  nb::object run() const { return checked(PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr())); }
  nb::object keywords() const { return kwargs.is_valid() ? nb::borrow(kwargs) : nb::dict(); }
  bool is_told_to_write() const {
    if (!kwargs.is_valid()) return false;
    PyObject* const in_place = PyDict_GetItem(kwargs.ptr(), FULLTILT_NAME_OF("inplace").ptr());
    return PyDict_GetItem(kwargs.ptr(), FULLTILT_NAME_OF("out").ptr()) || (in_place && in_place != Py_False);
  }
  template <class Test>
  bool has_tensor(const Test& test) const {
    return any_tensor(args, test) || (kwargs.is_valid() && any_tensor(kwargs, test));
  }
};

// What stands behind a mode.
struct Listener {
  virtual nb::object handle(const Call& call) = 0;

 protected:
  ~Listener() = default;
};

// The object that goes on PyTorch's stack of modes. It passes calls on untouched once it has no listener.
nb::object new_mode(Listener* listener);
void silence(nb::handle mode);
bool is_any_mode_active();

void bind_mode(nb::module_&);

}  // namespace fulltilt
