"""What is lost when numbers become float32, as every input does."""

import logging

import numpy as np

from fulltilt.data.cells import listed
from fulltilt.data.samples import Array

logger = logging.getLogger(__name__)

_LARGEST = float(np.finfo(np.float32).max)


def finite_or_nan(numbers: Array, subject: str) -> Array:
    """As float32, in which an infinite value is a gap."""
    with np.errstate(over="ignore"):
        values = numbers.astype(np.float32, copy=False)
    if (infinite := np.isinf(values)).any():
        logger.warning(f"{subject}: {infinite.sum():,} values are infinite or over {_LARGEST:.1e}. They count as gaps.")
        return np.where(infinite, np.float32("nan"), values)
    return values


def _in_range(numbers: Array) -> Array:
    values = numbers.astype(np.float64)
    return values[np.abs(values) < _LARGEST]


def is_coarse(numbers: Array) -> bool:
    """Whether the steps between float32 values of this size are large beside the numbers' spread."""
    values = _in_range(numbers)
    return bool(len(values) and np.spacing(np.float32(np.abs(values).max())) > values.std() / 10)


def loses_spread(numbers: Array) -> bool:
    """Whether rounding to float32 blurs the differences between these numbers."""
    values = _in_range(numbers)
    return is_coarse(values) and bool(np.ptp(values - values.astype(np.float32)) > values.std() / 10 > 0)


def report_lost_spread(source: str, columns: list[str]) -> None:
    if columns:
        logger.warning(
            f"{source}, column {listed(columns)}: the values differ too little for their size, and float32 keeps only "
            "7 digits, so the differences are blurred or lost. Subtract a constant, here and in the files to predict."
        )
