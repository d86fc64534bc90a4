"""Ways to set samples aside: at random with every class in proportion, by whole groups, or the latest."""

from dataclasses import replace

import numpy as np

from fulltilt.data.manifest import Manifest
from fulltilt.data.tags import are_tags
from fulltilt.data.terms import Array

_FEWEST_OF_A_COMBINATION = 5
_COMMON_SHARE = 0.02
_SMALLEST_GAP, _GAP_SHARE = 2, 0.05  # two, since a window may overlap the next two


def at_random(labels: Array, count: int, seed: int, groups: Array | None = None) -> Array:
    """About `count` samples, in whole groups if there are any. Every class keeps at least one in the rest."""
    classes = np.unique(strata_of(labels), return_inverse=True)[1]
    if groups is not None and len((numbered := np.unique(groups, return_inverse=True))[0]) < len(groups):
        return _whole_groups(numbered[1], classes, count, seed)[numbered[1]]
    return _in_proportion(classes, count, seed)


def latest(manifest: Manifest, count: int) -> tuple[Array, Array]:
    """About `count` samples, and a gap beside them. Where the classes follow each other, each gives its latest."""
    times, classes = manifest.times, np.unique(strata_of(manifest.main_labels), return_inverse=True)[1]
    assert times is not None
    are_classes, share = manifest.origin.label_format.task == "classification", count / len(times)
    series = np.zeros(len(times), int) if manifest.series is None else manifest.series
    held, is_common = _last_part(times, share), np.bincount(classes) >= _COMMON_SHARE * len(times)
    if are_classes and (is_common[np.setdiff1d(classes, classes[~held])].any() or np.ptp(classes[held]) == 0):
        for each in range(len(is_common)):
            held[classes == each] = _last_part(times[classes == each], share)
        series = series * len(is_common) + classes
    gap = next_to(held, replace(manifest, series=series))
    trained = ~held & ~gap
    is_needed = ~np.isin(classes, classes[trained]) if are_classes else np.full(len(times), not trained.any())
    return held & ~is_needed, gap & ~is_needed


def strata_of(labels: Array) -> Array:
    """Numbers count as classes by their quarter, and rare combinations of tags as one."""
    if labels.dtype.kind == "f":
        return np.digitize(labels, np.quantile(labels, [0.25, 0.5, 0.75]))
    if not are_tags(labels):
        return labels
    _, which, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return np.where(sizes[which] < _FEWEST_OF_A_COMBINATION, -1, which)


def _last_part(times: Array, share: float) -> Array:
    """Samples of one moment stay together."""
    return np.asarray(times >= np.sort(times)[-max(1, round(share * len(times)))])


def next_to(held: Array, manifest: Manifest) -> Array:
    """The samples just before and just after these, in time."""
    assert manifest.times is not None
    series = np.zeros(len(held)) if manifest.series is None else manifest.series
    forwards, places, gap = np.lexsort((manifest.times, series)), np.arange(len(held)), np.zeros(len(held), bool)
    stretches = max(1, np.count_nonzero(np.diff(held[forwards].astype(int), prepend=0) > 0))
    width = max(_SMALLEST_GAP, round(_GAP_SHARE * held.sum() / stretches))
    for order in (forwards, forwards[::-1]):
        last_held = np.maximum.accumulate(np.where(held[order], places, -1))
        gap[order] |= (last_held >= 0) & (places - last_held <= width) & (series[order][last_held] == series[order])
    return gap & ~held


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


def commonest_in(groups: Array, classes: Array) -> Array:
    """Each group's commonest class, which stands for it where classes are kept in proportion. Both count from 0."""
    pairs, sizes = np.unique(groups * (kinds := classes.max() + 1) + classes, return_counts=True)
    commonest, by_size = np.zeros(groups.max() + 1, int), pairs[np.argsort(sizes, kind="stable")]
    commonest[by_size // kinds] = by_size % kinds
    return commonest


def _whole_groups(groups: Array, classes: Array, count: int, seed: int) -> Array:
    """Whether each group is held out."""
    commonest, kinds = commonest_in(groups, classes), classes.max() + 1
    wanted = max(1, round(count * len(commonest) / len(groups)))
    held = _in_proportion(commonest if len(commonest) >= wanted + kinds else 0 * commonest, wanted, seed)
    for lost in np.setdiff1d(classes, classes[~held[groups]]):
        held[groups[classes == lost][0]] = False
    return held
