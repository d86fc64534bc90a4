"""Samples that are arrays already: from NumPy, MATLAB and .ts files, or from a program."""

import logging
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from msgspec.structs import replace as replace_field

from fulltilt.data.discovery.array_roles import Axis, Pair, contents_of, find_pairs
from fulltilt.data.discovery.features import offset_for
from fulltilt.data.discovery.labels import format_of, with_labels
from fulltilt.data.discovery.names import most_held_out
from fulltilt.data.discovery.request import NoLabelsError, Request
from fulltilt.data.discovery.shapes import kind_of, shape_as, with_signal_length
from fulltilt.data.formats.archives import shown
from fulltilt.data.formats.arrays import Arrays
from fulltilt.data.formats.ts import read_ts
from fulltilt.data.manifest import Manifest, Values
from fulltilt.data.numbers import NumberReader, finite_or_nan
from fulltilt.data.origin import Feature, Origin
from fulltilt.data.table import Column, Dialect, Table, numbered
from fulltilt.data.terms import Array
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_ENDS = {0: "first", -1: "last"}


def read_arrays(arrays: Arrays, source: str, request: Request) -> Manifest:
    """To train, every split that the arrays' names show. Otherwise the test split, or the only one."""
    known = request.known
    request.require_kind(source, "table", "signal", "image")
    request.warn_of_unused_flags(source, "arrays", "label")
    pairs = find_pairs(
        arrays, source, (known.label_array or known.label_column) if known else request.hints.label, insist=not known
    )
    split = most_held_out(pairs) if known else "train" if "train" in pairs else next(iter(pairs))
    if known and split != "test" and len(pairs) > 1:
        logger.warning(f"{source} has no test split, so its {split} split is used.")
    if (first := pairs.pop(split)).labels is None and request.needs_labels:
        raise NoLabelsError(
            f"{source}: no array is clearly the labels. Name it y, or y_train and y_test, or train with --label NAME. "
            f"It has: {contents_of(arrays)}."
        )
    manifest = read_pair(first, request)
    for split, pair in pairs.items() if not known else ():
        if pair.labels is None:
            logger.warning(f"{pair.source} has no labels, so it is not used.")
        else:
            manifest = manifest.followed_by(read_pair(pair, request.to_score(manifest.origin)).as_split(split))
    return manifest


def read_pair(pair: Pair, request: Request, axis: Axis | None = None) -> Manifest:
    known = request.known
    if known and not all(feature.is_number for feature in known.features):
        raise InputError(f"{pair.source} holds arrays, but the model was trained on categories or text. Give a table.")
    if known and not request.needs_labels:
        return Manifest.of(known, _in_shape(pair, known, known.sample_axis, is_counted=False))
    labels = pair.label_column(axis := pair.sample_axis(known.sample_axis if known else axis))
    origin = known or _origin_of(pair, axis, labels, request)
    manifest = Manifest.of(origin, _in_shape(pair, origin, axis, is_counted=True))
    manifest = with_labels(manifest, labels, request, f"{pair.source}: the array {pair.label_name!r}")
    return with_signal_length(manifest, request.earlier) if origin.kind == "signal" and not known else manifest


def read_ts_file(path: Path, request: Request) -> Manifest:
    known, source = request.known, shown(path)
    request.require_kind(source, "signal")
    request.warn_of_unused_flags(source, "signals in the .ts format", "encoding")
    file = (
        read_ts(path, None, known.dialect.encoding, known.shape[0]) if known else read_ts(path, request.hints.encoding)
    )
    values = [[finite_or_nan(channel, source) for channel in signal] for signal in file.signals]
    signals = Values(source, values, lines=np.array(file.lines))
    if known and not request.needs_labels:
        return Manifest.of(known, signals)
    if file.labels is None:
        raise NoLabelsError(f"{source} has no labels. Set @classLabel true, and end each row with :LABEL.")
    labels, subject = Column.of("label", file.labels), f"{source}: the label"
    if known:
        return with_labels(Manifest.of(known, signals), labels, request, subject)
    logger.info(f"{source}: {len(labels):,} signals in the .ts format ({file.encoding} text).")
    origin = Origin(
        kind="signal",
        label_column="label",
        label_format=format_of(labels, request.hints.task or ("regression" if file.has_targets else None)),
        dialect=Dialect(header=False, encoding=file.encoding),
        columns=("label",),  # a table that is given later has the label first, as UCR's files do
    )
    return with_signal_length(with_labels(Manifest.of(origin, signals), labels, request, subject), request.earlier)


def _origin_of(pair: Pair, axis: Axis, labels: Column, request: Request) -> Origin:
    inputs, name = np.moveaxis(pair.inputs, axis, 0), labels.name
    kind = request.hints.kind or kind_of(inputs)
    shape = shape_as(kind, inputs.shape[1:], pair.source)
    logger.info(
        f"{pair.source}: {len(inputs):,} samples, read as {kind} data by their shape, with the labels in {name!r}. "
        "--kind and --label choose otherwise."
    )
    origin = Origin(
        kind=kind, shape=shape, label_array=name, sample_axis=axis, label_format=format_of(labels, request.hints.task)
    )
    if kind == "image":
        return origin
    names = [numbered(place) for place in range(shape[0])] if kind == "table" else []
    columns = inputs.reshape(len(inputs), -1).T if inputs.dtype.itemsize > 4 else np.zeros((len(names), 0))
    features = tuple(Feature(each, "", offset=offset_for(own)) for each, own in zip(names, columns, strict=False))
    if (earlier := request.earlier) and earlier.kind == kind == "table" and len(earlier.features) == len(names):
        features = tuple(replace_field(each, name=own) for each, own in zip(earlier.features, names, strict=True))
    return replace(origin, label_column=name, dialect=Dialect(header=False), columns=(*names, name), features=features)


def _in_shape(pair: Pair, origin: Origin, axis: Axis | None, *, is_counted: bool) -> Values:
    """Images come back in the origin's shape, and finite. Rows may hold NaN, and signals may have any length."""
    shape = (len(origin.features),) if origin.kind == "table" else origin.shape
    for any_length in (False, True):
        if is_counted:
            fitted = _fitted(np.moveaxis(pair.inputs, axis or 0, 0), shape, pair.matlab, any_length=any_length)
        else:
            fitted = _unlabelled(pair, shape, axis, any_length=any_length)
        if fitted is not None:
            if origin.kind == "table" and any(each.offset or each.categories for each in origin.features):
                columns = zip(origin.features, fitted.T, strict=True)
                table = Table.of_columns(
                    pair.source, [Column(each.name, pa.chunked_array([own])) for each, own in columns]
                )
                return Values(pair.source, NumberReader(table, ".").values(origin.features))
            return Values(pair.source, _values(fitted, pair.source))
    raise InputError(
        f"{pair.source} has shape {pair.inputs.shape}, but the model takes samples of shape {shape}. "
        "Give samples of the size that it was trained on."
    )


def _unlabelled(pair: Pair, shape: tuple[int, ...], axis: Axis | None, *, any_length: bool) -> Array | None:
    """With no labels to count the samples, either end may hold them, or the array may be one sample."""
    ends = {}
    for end in (0, -1) if pair.inputs.ndim > 1 else (0,):
        fitted = _fitted(np.moveaxis(pair.inputs, end, 0), shape, pair.matlab, any_length=any_length)
        if fitted is not None and not (any_length and fitted.shape[-1] == 1):  # a vector is not many one-step signals
            ends[end] = fitted
    if not ends:
        return _fitted(pair.inputs[np.newaxis], shape, pair.matlab, any_length=any_length)
    subject = f"{pair.source} has shape {pair.inputs.shape}"
    if len(ends) == 1 or len(ends[0]) == len(ends[-1]) == 1:
        end, fitted = next(iter(ends.items()))
        if axis not in (None, end) and len(fitted) > 1 and pair.inputs.ndim > 1:
            logger.warning(f"{subject}, so samples are taken along its {_ENDS[end]} axis, unlike in training.")
        return fitted
    if axis is not None:
        logger.info(f"{subject}. Samples are taken along its {_ENDS[axis]} axis, as in training.")
        return ends[axis]
    if pair.matlab:
        raise InputError(
            f"{subject}, so its samples could lie along the first or the last axis, and the run does not say which. "
            "Save it as .npy or .npz with the samples along the first axis."
        )
    logger.warning(f"{subject}, so either end could count samples. The first is used, as is usual in NumPy.")
    return ends[0]


def _fitted(inputs: Array, shape: tuple[int, ...], matlab: bool, *, any_length: bool) -> Array | None:
    """Samples along the first axis, rearranged to `shape`, if they can be."""
    count, *found = inputs.shape
    if any_length:
        if len(shape) != 2 or not found:
            return None
        lengths = [size for size in found if size != shape[0]] or found
        shape = (shape[0], max(lengths))
    if len(shape) == 1 or not found:
        return inputs.reshape(count, -1) if math.prod(found) == math.prod(shape) and len(shape) == 1 else None
    if len(found) == 1 and len(shape) == 3 and found[0] == math.prod(shape):  # flattened pictures
        if matlab:
            return inputs.reshape(count, shape[0], shape[2], shape[1]).swapaxes(2, 3)
        return inputs.reshape(count, *shape)
    for option in (inputs, np.moveaxis(inputs, -1, 1)):
        if [size for size in option.shape[1:] if size != 1] == [size for size in shape if size != 1]:
            return option.reshape(count, *shape)
    return None


def _values(inputs: Array, source: str) -> Array:
    if inputs.ndim < 4:
        return np.ascontiguousarray(finite_or_nan(inputs, source))
    if inputs.dtype == np.uint8:
        return np.ascontiguousarray(inputs)
    with np.errstate(over="ignore"):
        pixels = inputs.astype(np.float32, order="C")
    if not np.isfinite(pixels).all():
        raise InputError(f"{source} holds NaN or infinite pixels. Replace them, or remove those images.")
    return pixels
