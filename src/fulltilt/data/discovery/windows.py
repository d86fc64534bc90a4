"""Where a recording is cut into windows of a fixed number of rows."""

import logging
from itertools import pairwise

import numpy as np

from fulltilt.data.series import MAX_VALUES
from fulltilt.data.terms import Array
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_WINDOWS_IN_BLOCK = range(2, 9)  # laid end to end
_FEWEST_BLOCKS = 50


def stretches(keys: Array) -> list[range]:
    """The runs of equal values."""
    edges = [0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist(), len(keys)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def blocks_of(runs: list[range], length: int) -> list[range]:
    """No window leaves its block, so holding out whole blocks leaves no row on both sides."""
    spans = np.clip(sum(map(len, runs)) // (_FEWEST_BLOCKS * length), _WINDOWS_IN_BLOCK[0], _WINDOWS_IN_BLOCK[-1])
    return [run[at : at + spans * length] for run in runs for at in range(0, len(run), spans * length)]


def starts_in(runs: list[range], length: int, hop: int, *, to_the_end: bool = False) -> tuple[Array, Array]:
    """Each window's first row, and its run. With `to_the_end`, a last one reaches back for the rows that are left."""
    found = []
    for place, run in enumerate(runs):
        starts = range(run.start, run.stop - length + 1, hop)
        last = [run.stop - length] * (to_the_end and len(run) > length and len(run) % length > 0)
        found += [(start, place) for start in (*starts, *last)]
    starts_and_runs = np.array(found, int).reshape(-1, 2)
    return starts_and_runs[:, 0], starts_and_runs[:, 1]


def cut(values: Array, starts: Array, length: int, source: str) -> Array:
    """From (rows, channels) to (windows, channels, length). Gaps are filled in, in place."""
    if len(starts) * values.shape[1] * length > MAX_VALUES:
        raise InputError(f"{source} is over the limit of {MAX_VALUES:,} values in windows. Use a part of it.")
    if not len(starts):
        return np.empty((0, values.shape[1], length), np.float32)
    if (gaps := np.isnan(values)).any():
        logger.warning(f"{source}: {gaps.sum():,} gaps are filled in from the values on either side.")
        for channel, missing in zip(values.T, gaps.T, strict=True):
            known = np.flatnonzero(~missing)
            channel[missing] = np.interp(np.flatnonzero(missing), known, channel[known]) if len(known) else 0
    return np.ascontiguousarray(np.lib.stride_tricks.sliding_window_view(values, length, axis=0)[starts])
