"""Which changes leave a picture's label alone, as the classes' average pictures show."""

from collections import Counter

import numpy as np

from fulltilt.data.samples import Samples
from fulltilt.data.terms import Array
from fulltilt.kinds.learning import spread_sample

_VALUES = 4_000_000
_MOST_CLASSES, _RANGES_OF_A_NUMBER = 50, 12
_MOST_LOPSIDEDNESS = 2.5  # where chance alone gives about 1
_MOST_EXPLAINED = 0.6  # of the squared difference between two classes


def is_worth_mirroring(train: Samples) -> bool:
    """Not where all the objects face one way, as digits do. Mirrored pictures would then only cost time."""
    differences = (group - group[..., ::-1] for group in _by_class(train))
    ratios = [np.square(each.sum(0)).sum() / (np.square(each).sum() + 1e-12) for each in differences]
    return bool(np.mean(ratios) < _MOST_LOPSIDEDNESS)


def harmless_shifts(train: Samples, rows: int, columns: int) -> tuple[int, int]:
    """These, but 0 along an axis where a shift makes one class look like another. Their place is then the label."""
    means = np.stack([group.mean(0) for group in _by_class(train)])
    rows, columns = (
        most * (_explained(means, axis, most) < _MOST_EXPLAINED) for axis, most in [(2, rows), (3, columns)]
    )
    return rows, columns


def _explained(means: Array, axis: int, most: int) -> float:
    """The largest share of any two classes' difference that a shift of up to `most` takes away."""

    def distances(shift: int) -> Array:
        places = (np.arange(means.shape[axis]) + shift).clip(0, means.shape[axis] - 1)
        moved, still = (each.reshape(len(means), -1).astype(np.float64) for each in (means.take(places, axis), means))
        return np.asarray(np.square(moved).sum(1)[:, None] + np.square(still).sum(1) - 2 * moved @ still.T + 1e-6)

    apart = distances(0)
    return max((float((1 - distances(shift) / apart).max()) for shift in range(1, most + 1)), default=0)


def _by_class(train: Samples) -> list[Array]:
    """Some pictures of each of the commonest labels."""
    labels = train.manifest.main_labels[chosen := spread_sample(train, _VALUES)]
    if labels.dtype.kind == "f":
        labels = np.digitize(labels, np.quantile(labels, np.arange(1, _RANGES_OF_A_NUMBER) / _RANGES_OF_A_NUMBER))
    commonest = Counter(labels.tolist()).most_common(_MOST_CLASSES)
    return [train.take(chosen[labels == label]).astype(np.float32) for label, _ in commonest]
