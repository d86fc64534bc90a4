#include "python/signature.h"

#include <cmath>

namespace fulltilt {
namespace {

constexpr double kLargestInteger = 0x1p53;
constexpr std::size_t kMostObjects = 4096;

nb::handle kinds_by_type, objects_met, object_numbers;

}  // namespace

void use_argument_types(nb::dict kinds, nb::list objects) {
  kinds_by_type = kinds.release(), objects_met = objects.release(), object_numbers = nb::dict().release();
}

Signature::Outcome Signature::read(int function, bool is_grad_enabled, nb::handle args, nb::handle kwargs,
                                   Slots& slots) {
  tokens.assign({function, is_grad_enabled});
  numbers.clear();
  Outcome outcome = add(args, slots);
  tokens.push_back(kwargs.is_valid() ? PyDict_Size(kwargs.ptr()) : 0);
  PyObject *name, *value;
  for (Py_ssize_t at = 0;
       outcome == Outcome::read && kwargs.is_valid() && PyDict_Next(kwargs.ptr(), &at, &name, &value);) {
    if ((outcome = add(name, slots)) == Outcome::read) outcome = add(value, slots);
  }
  return outcome;
}

Signature::Outcome Signature::add(nb::handle argument, Slots& slots) {
  PyObject* const object = argument.ptr();
  if (is_plain_tensor(argument)) return add_tensor(argument, slots);
  if (const bool is_tuple = PyTuple_Check(object); is_tuple || PyList_CheckExact(object)) {
    const Py_ssize_t length = is_tuple ? PyTuple_Size(object) : PyList_Size(object);
    add_token(is_tuple ? Token::tuple : Token::list);
    tokens.push_back(length);
    for (Py_ssize_t at = 0; at < length; ++at) {
      const Outcome outcome = add(is_tuple ? PyTuple_GetItem(object, at) : PyList_GetItem(object, at), slots);
      if (outcome != Outcome::read) return outcome;
    }
    return Outcome::read;
  }
  if (PySlice_Check(object)) {
    add_token(Token::slice);
    for (const nb::handle part : {FULLTILT_NAME_OF("start"), FULLTILT_NAME_OF("stop"), FULLTILT_NAME_OF("step")}) {
      if (const Outcome outcome = add(nb::getattr(argument, part), slots); outcome != Outcome::read) return outcome;
    }
    return Outcome::read;
  }
  PyObject* const kind = PyDict_GetItem(kinds_by_type.ptr(), argument.type().ptr());
  if (!kind) return Outcome::unreadable;
  if (const auto token = static_cast<Token>(PyLong_AsLong(kind)); token != Token::object) {
    return add_number(token, PyFloat_AsDouble(object));
  }
  PyObject* number = PyDict_GetItem(object_numbers.ptr(), object);
  if (!number) {
    auto met = nb::borrow<nb::list>(objects_met);
    if (met.size() >= kMostObjects) return Outcome::unreadable;
    object_numbers[argument] = met.size();
    met.append(argument);
    number = PyDict_GetItem(object_numbers.ptr(), object);
  }
  add_token(Token::object);
  tokens.push_back(PyLong_AsLong(number));
  return Outcome::read;
}

Signature::Outcome Signature::add_number(Token token, double number) {
  if (PyErr_Occurred()) return PyErr_Clear(), Outcome::unreadable;
  if (std::isnan(number) || (token == Token::integer && std::abs(number) >= kLargestInteger))
    return Outcome::unreadable;
  add_token(token);
  numbers.push_back(number);
  return Outcome::read;
}

Signature::Outcome Signature::add_tensor(nb::handle tensor, Slots& slots) {
  int slot = slots.slot_of(tensor);
  TensorView view;
  switch (slot >= 0 ? Slots::Admission::known : slots.admit(tensor, slot, view)) {
    case Slots::Admission::known:
      add_token(Token::slot);
      tokens.push_back(slot);
      return Outcome::read;
    case Slots::Admission::added:
      add_token(Token::new_tensor);
      tokens.insert(tokens.end(), {static_cast<Index>(view.element),
                                   nb::getattr(tensor, FULLTILT_NAME_OF("requires_grad")).is(Py_True),
                                   is_parameter(tensor), std::ssize(view.shape)});
      for (const auto sizes : {view.shape, view.strides}) numbers.insert(numbers.end(), sizes.begin(), sizes.end());
      return Outcome::read;
    case Slots::Admission::must_flush:
      return Outcome::must_flush;
    default:
      return Outcome::unreadable;
  }
}

}  // namespace fulltilt
