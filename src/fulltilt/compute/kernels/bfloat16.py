"""NumPy has no bfloat16, so such values travel as their bits, in uint16."""

import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fulltilt.compute.backends.base import is_tensor

LARGEST = 255 * 2.0**120
_DIGITS, _LEAST_EXPONENT = 8, -125


def bits_of_numbers(numbers: ArrayLike) -> NDArray[np.uint16]:
    """Rounds to the nearest, and a tie to even. Raises OverflowError if a finite number would become infinite."""
    exact = np.asarray(numbers, np.float64)
    # Going through float32 would round twice.
    scale = np.maximum(np.frexp(exact)[1], _LEAST_EXPONENT) - _DIGITS
    with np.errstate(over="ignore"):
        rounded = np.ldexp(np.rint(np.ldexp(exact, -scale)), scale)
    if (np.isfinite(exact) & (np.abs(rounded) > LARGEST)).any():
        raise OverflowError("they are too large for bfloat16")
    return np.asarray(np.asarray(rounded, np.float32).view(np.uint32) >> 16, np.uint16)


def is_bfloat16_tensor(value: Any) -> bool:
    return is_tensor(value) and value.dtype == sys.modules["torch"].bfloat16


def bits_of_tensor(tensor: Any) -> Any:
    """A view of the same memory."""
    return tensor.detach().view(sys.modules["torch"].uint16)
