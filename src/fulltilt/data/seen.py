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
_SAMPLE_ROWS = 2000
_REPEATS_BY_CHANCE = 5


def hashes_of(samples: Samples) -> Array:
    """Of each input. A window counts by its first half, since the next one starts there."""
    hashes = _hashes(samples, 0)
    return _by_place(hashes) if _repeat_by_chance(samples) else hashes


def to_remember(samples: Samples, hashes: Array) -> Array:
    """With those of the windows' second halves, since no window follows the last of a block."""
    is_windowed, length = samples.manifest.origin.windowed, samples.inputs.shape[-1]
    return np.union1d(hashes, _hashes(samples, length - length // 2)) if is_windowed else hashes


def are_among(samples: Samples, hashes: Array) -> Array:
    """Whether each sample has one of these hashes. A window has if it holds the half of another anywhere."""
    own = _hashes(samples, 0)
    found = np.isin(own, hashes) | np.isin(_by_place(own), hashes)
    if samples.manifest.origin.windowed:
        offsets = range(1, (samples.inputs.shape[-1] + 1) // 2 + 1)
        found |= np.isin(np.stack([_hashes(samples, offset) for offset in offsets]), hashes).any(axis=0)
    return found


def unseen_among(samples: Samples, run: Path) -> tuple[Samples, int, bool]:
    """Those to score, how many the run was trained on, and whether that is all. Then all are scored."""
    if (hashes := read_seen(run)) is None:
        logger.warning(f"{run} has no record of what it was trained on. Such samples would flatter the score.")
        return samples, 0, False
    if (is_seen := are_among(samples, hashes)).all():
        logger.warning(f"{run} was trained on all {len(samples):,} samples, so this is a training score.")
        return samples, len(samples), True
    if is_seen.any():
        logger.info(f"Left out {is_seen.sum():,} of {len(samples):,} samples, which {run} was trained on.")
    return samples.select(~is_seen), int(is_seen.sum()), False


def seen_as_bytes(hashes: Array) -> bytes:
    """Sorted, so that nothing tells which sample a hash belongs to."""
    return safetensors.numpy.save({"hashes": np.sort(hashes)}, {"format_version": str(FORMAT_VERSION)})


def read_seen(run: Path) -> Array | None:
    """None for a run that has no such file."""
    if not (path := run / SEEN_FILE).exists():
        return None
    try:
        with safetensors.safe_open(path, "numpy") as file:
            version, hashes = int(file.metadata()["format_version"]), file.get_tensor("hashes")
    except (safetensors.SafetensorError, OSError, ValueError, TypeError, LookupError) as error:
        raise InputError(f"{path} is damaged ({describe(error)}). Copy the run again, or delete that file.") from None
    require_known_format(path, "hashes", version, FORMAT_VERSION)
    return np.asarray(hashes, np.uint64)


def _hashes(samples: Samples, offset: int) -> Array:
    inputs, hashes = samples.inputs, list[int]()
    if samples.manifest.origin.windowed:
        inputs = inputs[..., offset : offset + inputs.shape[-1] // 2]
    step = max(1, _BYTES_AT_ONCE // inputs[:1].nbytes)
    for start in range(0, len(samples), step):
        part = np.ascontiguousarray(inputs[samples.rows[start : start + step]])
        hashes += map(xxh3_64_intdigest, part.reshape(len(part), -1).view(f"V{part[:1].nbytes}").ravel().tolist())
    return np.array(hashes, np.uint64)


def _by_place(hashes: Array) -> Array:
    """Equal only for the same row of the same table."""
    return np.uint64(xxh3_64_intdigest(hashes.tobytes())) + np.arange(len(hashes), dtype=np.uint64)


def _repeat_by_chance(samples: Samples) -> bool:
    """A table of a few columns with a few values each has equal rows that are no copies, and new data will too."""
    if samples.manifest.origin.kind != "table":
        return False
    rows, equals = samples.inputs[samples.rows[:: math.ceil(len(samples) / _SAMPLE_ROWS)]], float(len(samples))
    for column in rows.T:
        counts = np.unique(column, return_counts=True)[1]
        if (equals := equals * int(counts @ (counts - 1)) / max(1, len(rows) * (len(rows) - 1))) < _REPEATS_BY_CHANCE:
            return False
    return True
