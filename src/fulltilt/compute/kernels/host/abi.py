"""The structures of abi.h that Python reads."""

from ctypes import POINTER, Structure, c_char, c_char_p, c_int, c_size_t, c_uint, c_void_p

DONE, FAULT, NO_MEMORY = range(3)

# In the language of `struct`: a Launch, which its Arguments follow.
LAUNCH, ARRAY_ARGUMENT, VALUE_ARGUMENT = "=8I", "QQ16x", "32s"


class Parameter(Structure):
    _fields_ = (
        ("name", c_char_p),
        *((name, c_int) for name in ("is_pointer", "is_const", "kind", "number_bytes", "bytes")),
    )


class Constant(Structure):
    _fields_ = (("address", c_void_p), ("bytes", c_size_t))


class Kernel(Structure):
    """Its first fields."""

    _fields_ = (
        ("parameter_count", c_int),
        ("parameters", POINTER(Parameter)),
        ("constants", POINTER(Constant)),
        ("most_shared_bytes", c_size_t),
    )


class Site(Structure):
    _fields_ = (("file", c_char_p), ("line", c_int))


class Fault(Structure):
    _fields_ = (("site", Site), ("thread", c_uint * 3), ("block", c_uint * 3), ("message", c_char * 400))
