"""Setting samples aside, with every class in proportion."""

import numpy as np

from fulltilt.data.samples import Samples


def hold_out(samples: Samples, count: int, seed: int) -> tuple[Samples, Samples]:
    """Divide into the rest and at most `count` held-out samples. Every class keeps at least one in the rest."""
    shuffled = np.random.default_rng(seed).permutation(len(samples))
    _, classes, sizes = np.unique(samples.labels[shuffled], return_inverse=True, return_counts=True)
    by_class = shuffled[np.argsort(classes, kind="stable")]
    candidates = np.delete(by_class, np.cumsum(sizes) - 1)
    count = min(count, len(candidates))
    # Even steps through the class-sorted list give each class its share, with no remainders to settle.
    picks = (2 * np.arange(count) + 1) * len(candidates) // max(2 * count, 1)
    held = np.zeros(len(samples), dtype=bool)
    held[candidates[picks]] = True
    return samples.select(~held), samples.select(held)
