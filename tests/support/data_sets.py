"""Reads data as the commands do, and shows the result plainly."""

import json
from dataclasses import dataclass

import numpy as np

from fulltilt.data.hints import Hints
from fulltilt.data.manifest import Manifest, Values
from fulltilt.data.origin import Origin
from fulltilt.data.samples import Samples
from fulltilt.data.splits import Splitting, divide
from fulltilt.kinds.encoding import Encoding, stored_encoding
from fulltilt.kinds.reading import read_to_train


@dataclass(frozen=True)
class Splits:
    encoding: Encoding
    train: Samples
    val: Samples | None = None
    test: Samples | None = None


def read_splits(data, squares=None, **hints):
    """As the data's author divided it."""
    given = read_to_train(data, Hints(**hints), squares=squares)
    return Splits(given.encoding, **given.splits)


def read_divided(data, seed=0, seen=None, **hints):
    return divide(
        read_to_train(data, Hints(**hints)).splits, Splitting(method=hints.get("split"), seed=seed, seen=seen)
    )


def reloaded(encoding, **changes):
    """After a trip through a run's JSON."""
    return stored_encoding(encoding.kind, json.loads(json.dumps(encoding.stored())) | changes)


def samples_of(inputs, labels, kind="image"):
    manifest = Manifest.of(Origin(kind=kind), Values("data", inputs), labels=np.array(labels))
    return Samples(manifest, inputs, np.arange(len(inputs)))


def inputs_of(samples):
    return samples.take(slice(None))


def names_of(samples):
    return list(map(samples.manifest.name_of, range(len(samples))))
