"""Short hashes of samples, by which equal ones are found, and a run knows what it has been trained on."""

import logging
import math
from pathlib import Path

import numpy as np
import safetensors.numpy
from xxhash import xxh3_64_intdigest

from fulltilt.data.samples import Samples
from fulltilt.data.terms import Array
from fulltilt.errors import InputError, describe
from fulltilt.json_files import require_known_format

logger = logging.getLogger(__name__)

SEEN_FILE = "seen.safetensors"
FORMAT_VERSION = 1
_BYTES_AT_ONCE = 1 << 22
_SAMPLE_ROWS = 20_000
_EQUALS_BY_CHANCE = 0.5
_QUIET_SHARE = 0.1  # of the steps, in which some channel changes
_EARLIER, _MIXER = 16, np.uint64(0x9E3779B97F4A7C15)


def hashes_of(samples: Samples) -> Array:
    """Of each input. One that may repeat by chance is hashed with those before it, and so has no equal."""
    by_chance = _may_repeat(samples, hashes := own_hashes(samples), 0)
    return np.where(by_chance, _with_earlier(hashes), hashes) if by_chance.any() else hashes


def are_telling(hashes: Array) -> Array:
    """An input's own hash is even. Those that stand for an input that may repeat by chance are odd."""
    return np.asarray(hashes % 2 == 0)


def to_remember(samples: Samples, hashes: Array) -> Array:
    """These, and the complement of the own hash of each input that may repeat by chance."""
    found, length = [hashes, ~own_hashes(samples.select(~are_telling(hashes)))], samples.inputs.shape[-1]
    if samples.manifest.origin.windowed:  # no window starts in the second half of a block's last
        second = own_hashes(samples, offset := length - length // 2)
        found.append(np.where(_may_repeat(samples, second, offset), ~second, second))
    return np.concatenate(found)


def are_copies(samples: Samples, hashes: Array, own: Array | None = None) -> Array:
    """Whether each sample has one of these hashes. A window has if it holds the half of another anywhere."""
    every, length = [own_hashes(samples) if own is None else own], samples.inputs.shape[-1]
    if samples.manifest.origin.windowed:
        every += (own_hashes(samples, offset) for offset in range(1, length - length // 2 + 1))
    return np.asarray(np.isin(np.stack(every), hashes).any(axis=0))


def are_among(samples: Samples, remembered: Array) -> Array:
    """A sample that may be equal by chance counts if it follows the same ones again, or if most others are copies."""
    own = own_hashes(samples)
    found = are_copies(samples, remembered, own)
    if (is_equal := np.isin(~own, remembered) & ~found).any():
        are_most = found.sum() > np.count_nonzero(~is_equal) / 2
        found |= is_equal if are_most else np.isin(_with_earlier(own), remembered)
    return found


def unseen_among(samples: Samples, run: Path) -> tuple[Samples, int, bool]:
    """Those to score, how many the run was trained on, and whether that is all. Then all are scored."""
    if (hashes := read_seen(run)) is None:
        return samples, 0, False
    if (is_seen := are_among(samples, hashes)).all():
        logger.warning(f"{run} was trained on all {len(samples):,} samples, so this is a training score.")
        return samples, len(samples), True
    if is_seen.any():
        logger.info(f"Left out {is_seen.sum():,} of {len(samples):,} samples, which {run} was trained on.")
    return samples.select(~is_seen), int(is_seen.sum()), False


def seen_as_bytes(hashes: Array) -> bytes:
    """Sorted, so that nothing tells which sample a hash belongs to."""
    return safetensors.numpy.save({"hashes": np.unique(hashes)}, {"format_version": str(FORMAT_VERSION)})


def read_seen(run: Path) -> Array | None:
    """None, with a warning, for a run that has no such file."""
    if not (path := run / SEEN_FILE).exists():
        logger.warning(f"{run} has no record of what it was trained on. Such samples would flatter the score.")
        return None
    try:
        with safetensors.safe_open(path, "numpy") as file:
            version, hashes = int(file.metadata()["format_version"]), file.get_tensor("hashes")
    except (safetensors.SafetensorError, OSError, ValueError, TypeError, LookupError) as error:
        raise InputError(f"{path} is damaged ({describe(error)}). Copy the run again, or delete that file.") from None
    require_known_format(path, "hashes", version, FORMAT_VERSION)
    return np.asarray(hashes, np.uint64)


def own_hashes(samples: Samples, offset: int = 0) -> Array:
    inputs, hashes = _telling_part(samples, offset), list[int]()
    step = max(1, _BYTES_AT_ONCE // inputs[:1].nbytes)
    for start in range(0, len(samples), step):
        part = np.ascontiguousarray(inputs[samples.rows[start : start + step]])
        hashes += map(xxh3_64_intdigest, part.reshape(len(part), -1).view(f"V{part[:1].nbytes}").ravel().tolist())
    return np.array(hashes, np.uint64) & ~np.uint64(1)


def _telling_part(samples: Samples, offset: int) -> Array:
    """A window counts by a half, since the next one starts there."""
    inputs = samples.inputs
    return inputs[..., offset : offset + inputs.shape[-1] // 2] if samples.manifest.origin.windowed else inputs


def _with_earlier(hashes: Array) -> Array:
    """Each mixed with the last few that differ from their neighbours, and with its place in a run of equal ones."""
    starts = np.flatnonzero(is_new := np.append(True, hashes[1:] != hashes[:-1]))
    padded, mixed = np.append(np.zeros(_EARLIER, np.uint64), hashes[starts]), hashes[starts]
    for start in range(_EARLIER):
        mixed = mixed * _MIXER + padded[start : start + len(starts)]
    runs = np.cumsum(is_new) - 1
    return np.asarray((mixed[runs] + 2 * (np.arange(len(hashes)) - starts[runs]).astype(np.uint64)) | np.uint64(1))


def _may_repeat(samples: Samples, hashes: Array, offset: int) -> Array:
    """Whether a sample's values are all so common that new data will have its equal too.

    Such are the rows of a few yes-or-no columns, and the windows in which nothing happens.
    """
    origin, found = samples.manifest.origin, np.zeros(len(samples), bool)
    if origin.kind != "table" and not origin.windowed:
        return found
    inputs, rows = _telling_part(samples, offset), np.arange(len(samples))
    some = samples.rows[:: math.ceil(len(samples) / _SAMPLE_ROWS)]
    equals = np.full(len(rows), float(np.count_nonzero(np.diff(np.sort(hashes))) + 1))
    for place in np.ndindex(inputs.shape[1:]):
        column = inputs[:, *place]
        values, counts = np.unique(np.nan_to_num(column[some]), return_counts=True)
        at = np.searchsorted(values, own := np.nan_to_num(column[samples.rows[rows]])).clip(max=len(values) - 1)
        equals *= (counts[at] - 2) * (values[at] == own) / max(1, len(some) - 2)  # besides the sample and its equal
        rows, equals = rows[equals >= _EQUALS_BY_CHANCE], equals[equals >= _EQUALS_BY_CHANCE]
        if not len(rows):
            break
    if origin.windowed:
        changes = (inputs[..., 1:] != inputs[..., :-1]).any(axis=1).sum(axis=1)
        found = changes[samples.rows] < _QUIET_SHARE * inputs.shape[-1]
    found[rows] = True
    return found
