"""Which columns a model relies on: how far its score falls when a column's values are shuffled (Breiman, 2001)."""

import math
from dataclasses import replace

import numpy as np

from fulltilt.data.samples import Samples
from fulltilt.tasks.trained_model import TrainedModel

_MOST_PARTS = 60  # a wider table is shuffled in stretches of neighbouring columns
_VALUES, _FEWEST_SAMPLES, _MOST_SAMPLES = 400_000, 30, 1000
_MOST_REPEATS = 5


def reliance(trained: TrainedModel, samples: Samples) -> dict[str, float]:
    """The largest fall first. Empty unless the data has several named columns or channels."""
    if len(columns := list(trained.task.encoding.columns().items())) < 2:
        return {}
    step = math.ceil(len(columns) / _MOST_PARTS)
    stretches = [columns[start : start + step] for start in range(0, len(columns), step)]
    wanted = int(np.clip(_VALUES / (len(stretches) * samples.inputs[0].size), _FEWEST_SAMPLES, _MOST_SAMPLES))
    some, random, falls = samples.at_most(wanted), np.random.default_rng(0), {}
    rows = np.tile(np.arange(len(some)), min(_MOST_REPEATS, wanted // len(some)))
    inputs, manifest = some.inputs[some.rows[rows]], some.manifest.select(rows)

    def score(places: slice) -> float:
        shuffled = np.array(inputs)
        shuffled[:, places] = inputs[random.permutation(len(rows)), places]
        return trained.score(replace(some, manifest=manifest, inputs=shuffled, rows=np.arange(len(rows)))).main_figure()

    usual = score(slice(0))
    for stretch in stretches:
        (first, start), (last, end) = stretch[0], stretch[-1]
        falls[first if first == last else f"{first} to {last}"] = usual - score(slice(start.start, end.stop))
    return dict(sorted(falls.items(), key=lambda each: -each[1]))
