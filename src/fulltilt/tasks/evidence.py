"""What a run keeps of its scored samples, so that it can be compared with another run. It imports no torch."""

from pathlib import PurePath
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from xxhash import xxh3_64_hexdigest

from fulltilt.data.manifest import Files
from fulltilt.data.samples import Samples
from fulltilt.data.seen import own_hashes
from fulltilt.data.terms import Array

EVIDENCE_FILE = "scored.json"
FORMAT_VERSION = 1
_MOST_BLOCKS, _MOST_CHECKED = 200, 1000


class Scored(Struct, frozen=True):
    samples: str  # a checksum of their places, labels and file names, which no preprocessing changes
    inputs: str  # one of what the model was given
    blocks: Annotated[list[tuple[float, float]], Meta(min_length=1)]  # the score is the ratio of these two sums


class Evidence(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    splits: dict[str, Scored]


def evidence_of(samples: Samples, terms: Array) -> Scored:
    """`terms` has a numerator and a denominator for each sample. A group lies in one block."""
    manifest, groups = samples.manifest, samples.manifest.numbered_groups
    block_of = (np.arange(len(samples)) if groups is None else groups) % _MOST_BLOCKS
    sums = np.stack([np.bincount(block_of, column) for column in terms.T], 1)
    some = samples.select(np.arange(len(samples)) % -(-len(samples) // _MOST_CHECKED) == 0)
    are_files = isinstance(manifest.inputs[0], Files)
    names = [PurePath(some.manifest.name_of(row)).name for row in range(len(some) * are_files)]
    identity = ascii([len(samples), some.manifest.rows.tolist(), some.labels.tolist(), names])
    checksums = xxh3_64_hexdigest(identity.encode()), xxh3_64_hexdigest(own_hashes(some).tobytes())
    return Scored(*checksums, list(map(tuple, sums.tolist())))
