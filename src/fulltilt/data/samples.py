"""The samples of a manifest, as arrays of one shape."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

import numpy as np

from fulltilt.data.manifest import Manifest, Values
from fulltilt.data.terms import Array

_MOST_JOINED = 256


@dataclass(frozen=True)
class Samples:
    """`inputs` may be a mapped file, and may have other rows too, so `take` a batch at a time."""

    manifest: Manifest
    inputs: Array
    rows: Array  # of `inputs`, one for each sample
    expand: Callable[[Array], Array] | None = None  # for inputs that are held more compactly than a model takes them

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def labels(self) -> Array:
        return self.manifest.labels

    @property
    def source(self) -> str:
        return self.manifest.source

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one sample."""
        return self.take(slice(1)).shape[1:]

    def take(self, which: Array | slice) -> Array:
        inputs = np.asarray(self.inputs[self.rows[which]])
        return self.expand(inputs) if self.expand else inputs

    def select(self, mask: Array) -> Self:
        return replace(self, manifest=self.manifest.select(mask), rows=self.rows[mask])

    def at_most(self, count: int) -> Self:
        """A fixed random choice, in their order."""
        return self.select(np.random.default_rng(0).permutation(len(self)) < count)


def in_batches(inputs: Iterable[Samples]) -> Iterator[Samples]:
    """Lone samples are joined, since a batch takes little longer than one of them."""
    for (is_lone, _), run in groupby(enumerate(inputs), lambda each: (len(each[1]) == 1, each[0] // _MOST_JOINED)):
        parts = [samples for _, samples in run]
        if is_lone:
            joined = np.concatenate([samples.take(slice(None)) for samples in parts])
            values = Values(parts[0].source, joined, addresses=[samples.manifest.name_of(0) for samples in parts])
            parts = [Samples(Manifest.of(parts[0].manifest.origin, values), joined, np.arange(len(joined)))]
        yield from parts
