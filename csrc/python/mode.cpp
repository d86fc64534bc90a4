// The quickest ways from PyTorch to a listener. In a small model's step, getting there is most of a call's time.
#include <cstring>

#include "python/call.h"

namespace fulltilt {
namespace {

struct Mode {
  PyObject base;
  Listener* listener;
};

nb::handle mode_type, count_modes, pop_mode, push_mode;

nb::object pass_on(nb::handle mode, const Call& call) {
  Listener* const listener = reinterpret_cast<Mode*>(mode.ptr())->listener;
  return listener ? listener->handle(call) : call.run();
}

// PyTorch looks these two up by their C strings on every call, which misses Python's caches. The mode is its own
// method.
PyObject* attribute_of(PyObject* mode, char* name) {
  if (!std::strcmp(name, "__torch_function__") || !std::strcmp(name, "__self__")) return Py_NewRef(mode);
  const auto text = nb::steal(PyUnicode_FromString(name));
  return text.is_valid() ? PyObject_GenericGetAttr(mode, text.ptr()) : nullptr;
}

PyObject* torch_function(PyObject* mode, PyObject* given, PyObject*) {
  PyObject *function, *types, *args, *kwargs = Py_None;
  if (!PyArg_UnpackTuple(given, "__torch_function__", 3, 4, &function, &types, &args, &kwargs)) return nullptr;
  try {
    return pass_on(mode, {function, args, kwargs == Py_None ? nullptr : kwargs}).release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// Stands in for `handle_torch_function`, through which PyTorch's Python functions reach a mode. `given` is the
// original, the function, its tensors, and then its arguments.
nb::object hand_to_mode(nb::args given, nb::kwargs kwargs) {
  const auto from = [&](Py_ssize_t first) { return nb::steal(PyTuple_GetSlice(given.ptr(), first, PY_SSIZE_T_MAX)); };
  const nb::handle tensors = given.size() > 2 ? given[2] : nb::handle(Py_None);
  const auto is_usual = [](nb::handle each) {
    return each.is_none() || is_plain_tensor(each) || PyFloat_Check(each.ptr()) || PyLong_Check(each.ptr());
  };
  bool is_ours = PyTuple_Check(tensors.ptr()) && is_any_mode_active();
  for (Py_ssize_t at = 0; is_ours && at < PyTuple_Size(tensors.ptr()); ++at) {
    is_ours = is_usual(PyTuple_GetItem(tensors.ptr(), at));
  }
  if (is_ours) {
    const nb::object mode = pop_mode();
    const Finally pushing([&] { push_mode(mode); });
    if (mode.type().is(mode_type)) return pass_on(mode, {given[1], from(3), kwargs});
  }
  return Call{given[0], from(1), kwargs}.run();
}

}  // namespace

nb::object new_mode(Listener* listener) {
  nb::object mode = checked(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(mode_type.ptr()), 0));
  reinterpret_cast<Mode*>(mode.ptr())->listener = listener;
  return mode;
}

void silence(nb::handle mode) { reinterpret_cast<Mode*>(mode.ptr())->listener = nullptr; }

bool is_any_mode_active() { return PyObject_IsTrue(count_modes().ptr()); }

void bind_mode(nb::module_& m) {
  static PyType_Slot slots[]{{Py_tp_getattr, reinterpret_cast<void*>(attribute_of)},
                             {Py_tp_call, reinterpret_cast<void*>(torch_function)},
                             {0, nullptr}};
  static PyType_Spec spec{"fulltilt._native.Mode", sizeof(Mode), 0, Py_TPFLAGS_DEFAULT, slots};
  m.attr("Mode") = mode_type = checked(PyType_FromSpec(&spec)).release();
  m.def("hand_to_mode", hand_to_mode);
  m.def("use_mode_stack", [](nb::object count, nb::object pop, nb::object push) {
    count_modes = count.release(), pop_mode = pop.release(), push_mode = push.release();
  });
}

}  // namespace fulltilt
