"""Signals as files have them: each a sequence of channels, with NaN for a gap or for padding at the end."""

import logging

import numpy as np

from fulltilt.data.cells import listed
from fulltilt.data.manifest import Values
from fulltilt.data.terms import Array
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

MAX_LENGTH = 100_000
MAX_VALUES = 500_000_000


def lengths_of(signals: Values) -> Array:
    """Of each signal's longest channel."""
    if isinstance(values := signals.values, np.ndarray) and not np.isnan(values[..., -1]).any():
        return np.full(len(values), values.shape[-1])
    lengths = np.array([max(len(_unpadded(channel)) for channel in signal) for signal in signals.values])
    if not lengths.all():
        raise InputError(f"{where_are(signals, lengths == 0)}: the signal has no values. Remove it.")
    return lengths


def where_are(signals: Values, mask: Array) -> str:
    if signals.lines is None:
        return listed(map(signals.address, np.flatnonzero(mask).tolist()), 5)
    return f"{signals.source}, line {listed(signals.lines[np.flatnonzero(mask)].tolist())}"


def stretched(signals: Values, channels: int, length: int) -> Array:
    """As (signals, channels, length), float32 and finite."""
    values, source = signals.values, signals.source
    if isinstance(values, np.ndarray) and values.shape[1:] == (channels, length) and not np.isnan(values).any():
        return values
    lengths = lengths_of(signals)
    if len(lengths) * channels * length > MAX_VALUES:
        raise InputError(f"{source} is over the limit of {MAX_VALUES:,} values. Use a part of it.")
    out = np.zeros((len(lengths), channels, length), np.float32)
    gaps = blank = 0
    for row, signal in zip(out, values, strict=True):
        for target, channel in zip(row, map(_unpadded, signal), strict=True):
            known = np.flatnonzero(~np.isnan(channel))
            gaps, blank = gaps + len(channel) - len(known), blank + (not len(known))
            if len(known) == len(channel) == length:
                target[:] = channel
            elif len(known):
                target[:] = np.interp(np.linspace(0, len(channel) - 1, length), known, channel[known])
    if other := int((lengths != length).sum()):
        logger.warning(
            f"{source}: signals have {lengths.min():,} to {lengths.max():,} steps. "
            f"{other:,} are stretched or squeezed to {length:,}."
        )
    if gaps:
        logger.warning(f"{source}: {gaps:,} gaps are filled in from the values on either side.")
    if blank:
        logger.warning(f"{source}: {blank:,} channels have no values, and are filled with zeros.")
    return out


def _unpadded(channel: Array) -> Array:
    if not len(channel) or not np.isnan(channel[-1]):
        return channel
    return channel[: np.flatnonzero(~np.isnan(channel)).max(initial=-1) + 1]
