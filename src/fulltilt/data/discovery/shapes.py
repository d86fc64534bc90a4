"""What kind of data arrays are, by their shape, and how long signals are taken to be."""

import math
from dataclasses import replace

import numpy as np

from fulltilt.data.formats.endings import Kind
from fulltilt.data.manifest import Manifest, Values
from fulltilt.data.origin import Origin
from fulltilt.data.series import MAX_LENGTH, lengths_of
from fulltilt.data.terms import Array
from fulltilt.errors import InputError

_LEAST_SIDE, _LEAST_SMOOTH_LENGTH = 8, 14
_IMAGE_CHANNELS = (1, 3, 4)
_SAMPLE_ROWS = 200


def kind_of(inputs: Array) -> Kind:
    sizes = [size for size in inputs.shape[1:] if size != 1]
    if len(sizes) > 2:
        return "image"
    if len(sizes) == 2:
        return "image" if inputs.ndim == 4 or _LEAST_SIDE <= min(sizes) >= max(sizes) / 2 else "signal"
    if sizes and inputs.ndim > 2:
        return "signal"
    rows = inputs[:: max(1, len(inputs) // _SAMPLE_ROWS)]
    return "signal" if sizes and is_smooth(rows) else "table"


def shape_as(kind: Kind, found: tuple[int, ...], source: str) -> tuple[int, ...]:
    sizes = [size for size in found if size != 1]
    if kind == "table":
        return (math.prod(found),)
    if kind == "signal" and 1 <= len(sizes) <= 2:
        return (min(sizes) if len(sizes) == 2 else 1, max(sizes))
    if kind == "image" and len(sizes) == 1:
        for channels in (1, 3):
            if channels * (side := math.isqrt(sizes[0] // channels)) ** 2 == sizes[0]:
                return (channels, side, side)
    if kind == "image" and len(sizes) == 2:
        return (1, *sizes)
    if kind == "image" and len(sizes) == 3:
        if sizes[2] in _IMAGE_CHANNELS or sizes[2] < min(sizes[:2]):
            return (sizes[2], *sizes[:2])
        return tuple(sizes)
    raise InputError(
        f"{source} has samples of shape {found}, which cannot be read as {kind} data. Reshape them, or choose --kind "
        "table, signal (channels x length) or image (height x width, with channels first or last)."
    )


def picture_shape(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Of a grey picture, or of one or several with their channels first or last."""
    if len(shape) not in (2, 3, 4):
        return None
    found = (1, *shape) if len(shape) == 2 else (shape[-1], *shape[-3:-1]) if shape[-1] in (1, 3) else shape[-3:]
    return found if found[0] in (1, 3) and min(found[1:]) >= _LEAST_SIDE else None


def is_smooth(rows: Array) -> bool:
    """Whether neighbouring values go together, on one scale. A table's columns have no order, and many scales."""
    values = np.ma.masked_invalid(rows.astype(np.float64))
    spread = values.std(axis=0).compressed()
    if rows.shape[1] < _LEAST_SMOOTH_LENGTH or not len(spread):
        return False
    centred = values - values.mean(axis=1, keepdims=True)
    together = (centred[:, 1:] * centred[:, :-1]).filled(0).sum() > 0.5 * (centred**2).filled(0).sum()
    return bool(together and spread.max() < 20 * np.median(spread))


def with_signal_length(manifest: Manifest, earlier: Origin | None) -> Manifest:
    """Long enough to lose detail of few training signals, without letting one very long one set the cost."""
    signals, rows = next(manifest.of_split("train").parts())
    assert isinstance(signals, Values)
    lengths, origin = lengths_of(signals)[rows], manifest.origin
    length = (
        earlier.shape[1] if earlier and earlier.kind == "signal" else int(np.percentile(lengths, 95, method="higher"))
    )
    if length > MAX_LENGTH:
        raise InputError(
            f"{signals.source} has signals of {length:,} steps, over the limit of {MAX_LENGTH:,}. "
            "Cut them into windows, or lower their sampling rate."
        )
    is_equal = bool(np.ptp(lengths) == 0) and not origin.is_recording
    return replace(manifest, origin=replace(origin, shape=(len(signals.values[0]), length), equal_length=is_equal))
