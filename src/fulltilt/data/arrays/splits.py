"""A training set from a NumPy or MATLAB file, whose kind follows from the shape of a sample."""

import logging
import math
from dataclasses import replace
from pathlib import Path

from fulltilt.data.arrays.roles import Pair, find_pairs, no_labels_message
from fulltilt.data.arrays.shapes import samples_in_shape
from fulltilt.data.float32 import loses_spread, report_lost_spread
from fulltilt.data.labels.formats import learn_labels
from fulltilt.data.media.images import ImageEncoding
from fulltilt.data.samples import Array, Hints, Kind, Samples, Splits
from fulltilt.data.signals.encoding import SignalEncoding, is_smooth, unnamed_origin
from fulltilt.data.signals.series import Series
from fulltilt.data.tabular.encoding import TableEncoding
from fulltilt.data.tabular.origin import Origin
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_LEAST_SIDE = 8
_IMAGE_CHANNELS = (1, 3, 4)
_SAMPLE_ROWS = 200


def read_array_splits(path: Path, hints: Hints) -> Splits:
    pairs = find_pairs(path, hints.label, insist=True)
    first = pairs.pop("train", None) or pairs.pop(next(iter(pairs)))
    if first.labels is None or first.label_name is None:
        raise InputError(no_labels_message(path))
    axis = first.sample_axis()
    inputs, labels = first.samples_first(axis)
    label_format, labels = learn_labels(labels.astype(str).tolist(), f"{path}: array {first.label_name!r}", hints.task)
    origin = replace(unnamed_origin(first.label_name, label_format, labels), sample_axis=axis)
    kind = hints.kind or _kind_of(inputs)
    shape = shape_as(kind, inputs.shape[1:], first.source)
    train = replace(samples_in_shape(first, shape, axis, labelled=True), labels=labels)
    val, test = (_held_out(pairs.get(split), shape, axis, origin) for split in ("val", "test"))
    if kind == "table":
        columns = inputs.reshape(len(inputs), -1).T
        report_lost_spread(first.source, [str(place + 1) for place, cells in enumerate(columns) if loses_spread(cells)])
        splits = Splits(TableEncoding.of_numbers(shape[0], origin), train, val, test)
    elif kind == "signal":
        encoding = SignalEncoding.of_series(Series(train.inputs, train.source), shape[0], origin, hints)
        val, test = (None if samples is None else _stretched(samples, encoding) for samples in (val, test))
        splits = Splits(encoding, _stretched(train, encoding), val, test)
    else:
        splits = ImageEncoding.splits_of(train, val, test, hints, first.label_name, axis, label_format)
    logger.info(
        f"{first.source}: {len(labels):,} samples, read as {splits.encoding.describe()}, with the labels in "
        f"{first.label_name!r}. --kind and --label choose otherwise."
    )
    return splits


def _held_out(pair: Pair | None, shape: tuple[int, ...], axis: int, origin: Origin) -> Samples | None:
    if pair is None:
        return None
    if pair.labels is None:
        logger.warning(f"{pair.source} has no labels, so it is not used.")
        return None
    samples = samples_in_shape(pair, shape, axis, labelled=True)
    return replace(samples, labels=origin.read_labels(samples.labels, samples.source))


def _stretched(samples: Samples, encoding: SignalEncoding) -> Samples:
    return replace(samples, inputs=encoding.fitted(Series(samples.inputs, samples.source)))


def _kind_of(inputs: Array) -> Kind:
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
