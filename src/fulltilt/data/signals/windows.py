"""Cuts a recording into windows of a fixed number of rows."""

import logging
from itertools import pairwise

import numpy as np

from fulltilt.data.samples import Array
from fulltilt.data.signals.series import MAX_VALUES
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_WINDOWS_IN_BLOCK = range(2, 9)  # laid end to end
_FEWEST_BLOCKS = 50


def stretches(keys: Array) -> list[range]:
    """The runs of equal values."""
    edges = [0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist(), len(keys)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def overlapping(runs: list[range], length: int) -> tuple[list[int], list[int]]:
    """Where the training windows start, half a window apart, and the block of each. No window leaves its block, so
    holding out whole blocks leaves no row on both sides."""
    spans = np.clip(sum(map(len, runs)) // (_FEWEST_BLOCKS * length), _WINDOWS_IN_BLOCK[0], _WINDOWS_IN_BLOCK[-1])
    size = int(spans) * length
    blocks = [run[at : at + size] for run in runs for at in range(0, len(run), size)]
    found = [
        (start, number) for number, block in enumerate(blocks) for start in _starts(block, length, max(1, length // 2))
    ]
    return [start for start, _ in found], [number for _, number in found]


def end_to_end(runs: list[range], length: int, *, to_the_end: bool) -> list[int]:
    """With `to_the_end`, a last window reaches back to take in the rows that are left over."""
    starts = [
        [
            *_starts(run, length, length),
            *[run.stop - length] * (to_the_end and len(run) > length and len(run) % length > 0),
        ]
        for run in runs
    ]
    return [start for each in starts for start in each]


def cut(values: Array, starts: list[int], length: int, source: str) -> Array:
    """From (rows, channels) to (windows, channels, length). Gaps are filled in, in place."""
    if len(starts) * values.shape[1] * length > MAX_VALUES:
        raise InputError(f"{source} is over the limit of {MAX_VALUES:,} values in windows. Use a part of it.")
    if not starts:
        return np.empty((0, values.shape[1], length), np.float32)
    if (gaps := np.isnan(values)).any():
        logger.warning(f"{source}: {gaps.sum():,} gaps are filled in from the values on either side.")
        for channel, missing in zip(values.T, gaps.T, strict=True):
            known = np.flatnonzero(~missing)
            channel[missing] = np.interp(np.flatnonzero(missing), known, channel[known]) if len(known) else 0
    return np.ascontiguousarray(np.lib.stride_tricks.sliding_window_view(values, length, axis=0)[starts])


def _starts(run: range, length: int, hop: int) -> range:
    return range(run.start, run.stop - length + 1, hop)
