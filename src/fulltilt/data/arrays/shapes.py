"""Samples from NumPy and MATLAB files, in the shape that a model takes."""

import logging
import math
from pathlib import Path

import numpy as np

from fulltilt.data.arrays.roles import Pair, find_pairs, no_labels_message
from fulltilt.data.files import most_held_out
from fulltilt.data.float32 import finite_or_nan
from fulltilt.data.labels.columns import NoLabelsError
from fulltilt.data.samples import Array, Samples
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_ENDS = {0: "first", -1: "last"}


def read_array_samples(
    path: Path, shape: tuple[int, ...], labelled: bool, label: str | None = None, axis: int | None = None
) -> Samples:
    """The file's test split, or its only one. `label` is the array that training took its labels from,
    and `axis` the one along which the training arrays held their samples.

    Images come back in `shape` and finite. Rows and signals may hold NaN, and signals may have another length.
    """
    pairs = find_pairs(path, label)
    split = most_held_out(pairs)
    if split != "test" and len(pairs) > 1:
        logger.warning(f"{path} has no test split, so its {split} split is used.")
    if labelled and pairs[split].labels is None:
        raise NoLabelsError(no_labels_message(path))
    return samples_in_shape(pairs[split], shape, axis, labelled=labelled)


def samples_from_array(values: Array, shape: tuple[int, ...], source: str) -> Samples:
    return samples_in_shape(Pair(source, np.atleast_1d(values), None, None, matlab=False), shape, 0, labelled=False)


def samples_in_shape(pair: Pair, shape: tuple[int, ...], axis: int | None, *, labelled: bool) -> Samples:
    inputs, labels = pair.samples_first(axis) if labelled else (pair.inputs, np.empty(0, str))
    for any_length in (False, True):
        if labelled:
            fitted = _fitted(inputs, shape, pair.matlab, any_length=any_length)
        else:
            fitted = _unlabelled(pair, shape, axis, any_length=any_length)
        if fitted is not None:
            return Samples(_values(fitted, pair.source), labels, pair.source)
    raise InputError(
        f"{pair.source} has shape {pair.inputs.shape}, but the model takes samples of shape {shape}. "
        "Give samples of the size that it was trained on."
    )


def _unlabelled(pair: Pair, shape: tuple[int, ...], axis: int | None, *, any_length: bool) -> Array | None:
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
