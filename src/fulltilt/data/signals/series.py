"""Series of any length, with gaps, to one array of one length without them."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fulltilt.data.cells import listed
from fulltilt.data.samples import Array
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

MAX_LENGTH = 100_000
MAX_VALUES = 500_000_000


@dataclass(frozen=True)
class Series:
    """Signals as a file has them: each a sequence of channels, with NaN for a gap or for padding at the end."""

    signals: Sequence[Iterable[Array]] | Array
    source: str
    lines: Sequence[int] | None = None

    def lengths(self) -> Array:
        """Of each signal's longest channel."""
        lengths = np.array([max(len(_unpadded(channel)) for channel in signal) for signal in self.signals])
        if empty := np.flatnonzero(lengths == 0).tolist():
            where = f"line {listed(self.lines[row] for row in empty)}" if self.lines else f"index {listed(empty)}"
            raise InputError(f"{self.source}, {where}: the signal has no values. Remove it.")
        return lengths

    def common_length(self) -> int:
        """Long enough to lose detail of few signals, without letting one very long one set the cost."""
        length = int(np.percentile(self.lengths(), 95, method="higher"))
        if length > MAX_LENGTH:
            raise InputError(
                f"{self.source} has signals of {length:,} steps, over the limit of {MAX_LENGTH:,}. "
                "Cut them into windows, or lower their sampling rate."
            )
        return length

    def stretched(self, channels: int, length: int) -> Array:
        """As (signals, channels, length), float32 and finite."""
        lengths = self.lengths()
        if len(lengths) * channels * length > MAX_VALUES:
            raise InputError(f"{self.source} is over the limit of {MAX_VALUES:,} values. Use a part of it.")
        out = np.zeros((len(lengths), channels, length), np.float32)
        gaps = blank = 0
        for row, signal in zip(out, self.signals, strict=True):
            for target, channel in zip(row, map(_unpadded, signal), strict=True):
                known = np.flatnonzero(~np.isnan(channel))
                gaps += len(channel) - len(known)
                if len(known) == len(channel) == length:
                    target[:] = channel
                elif len(known):
                    target[:] = np.interp(np.linspace(0, len(channel) - 1, length), known, channel[known])
                else:
                    blank += 1
        if other := int((lengths != length).sum()):
            logger.warning(
                f"{self.source}: signals have {lengths.min():,} to {lengths.max():,} steps. "
                f"{other:,} are stretched or squeezed to {length:,}."
            )
        if gaps:
            logger.warning(f"{self.source}: {gaps:,} gaps are filled in from the values on either side.")
        if blank:
            logger.warning(f"{self.source}: {blank:,} channels have no values, and are filled with zeros.")
        return out


def _unpadded(channel: Array) -> Array:
    if not len(channel) or not np.isnan(channel[-1]):
        return channel
    return channel[: np.flatnonzero(~np.isnan(channel)).max(initial=-1) + 1]
