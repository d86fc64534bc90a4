"""Setting samples aside, with every class in proportion."""

import numpy as np

from fulltilt.data.labels.tags import are_tags
from fulltilt.data.samples import Array, Samples

_FEWEST_OF_A_COMBINATION = 5


def hold_out(samples: Samples, count: int, seed: int) -> tuple[Samples, Samples]:
    """Divide into the rest and about `count` held-out samples. Every class keeps at least one in the rest."""
    classes = _strata(samples.labels)
    if samples.groups is None:
        held = _in_proportion(classes, count, seed)
    else:
        groups = np.unique(samples.groups, return_inverse=True)[1]
        held = _whole_groups(groups, np.unique(classes, return_inverse=True)[1], count, seed)[groups]
    return samples.select(~held), samples.select(held)


def _strata(labels: Array) -> Array:
    """Numbers count as classes by their quarter, and rare combinations of tags as one."""
    if labels.dtype.kind == "f":
        return np.digitize(labels, np.quantile(labels, [0.25, 0.5, 0.75]))
    if not are_tags(labels):
        return labels
    _, which, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return np.where(sizes[which] < _FEWEST_OF_A_COMBINATION, -1, which)


def _in_proportion(labels: Array, count: int, seed: int) -> Array:
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    _, classes, sizes = np.unique(labels[shuffled], return_inverse=True, return_counts=True)
    by_class = shuffled[np.argsort(classes, kind="stable")]
    candidates = np.delete(by_class, np.cumsum(sizes) - 1)
    count = min(count, len(candidates))
    # Even steps through the class-sorted list give each class its share, with no remainders to settle.
    picks = (2 * np.arange(count) + 1) * len(candidates) // max(2 * count, 1)
    held = np.zeros(len(labels), dtype=bool)
    held[candidates[picks]] = True
    return held


def _whole_groups(groups: Array, classes: Array, count: int, seed: int) -> Array:
    """Whether each group is held out. Its commonest class stands for it, to keep the classes in proportion."""
    pairs, sizes = np.unique(np.stack([groups, classes]), axis=1, return_counts=True)
    commonest, by_size = np.zeros(groups.max() + 1, int), np.argsort(sizes, kind="stable")
    commonest[pairs[0, by_size]] = pairs[1, by_size]
    wanted = max(1, round(count * len(commonest) / len(groups)))
    held = _in_proportion(commonest if len(commonest) >= wanted + classes.max() + 1 else 0 * commonest, wanted, seed)
    for lost in np.setdiff1d(classes, classes[~held[groups]]):
        held[groups[classes == lost][0]] = False
    return held
