"""Cross-validation: which samples each fold trains on, and which it is scored on."""

import numpy as np

from fulltilt.data.hold_out import commonest_in, latest, strata_of
from fulltilt.data.manifest import Manifest
from fulltilt.data.terms import Array
from fulltilt.errors import InputError

Fold = tuple[Array, Array]  # whether each sample is trained on, and whether it is scored


def dealt_out(manifest: Manifest, together: Array, count: int, seed: int) -> list[Fold]:
    """Samples with one value of `together` share a fold. The classes are dealt out evenly, as cards would be."""
    _, groups, sizes = np.unique(together, return_inverse=True, return_counts=True)
    if len(sizes) < count:
        noun = "different samples" if manifest.groups is None and manifest.blocks is None else "groups"
        raise InputError(f"--folds {count} needs as many {noun}, but {manifest.source} has {len(sizes)}. Give fewer.")
    classes = np.unique(strata_of(manifest.main_labels), return_inverse=True)[1]
    order = np.lexsort((np.random.default_rng(seed).permutation(len(sizes)), -sizes, commonest_in(groups, classes)))
    fold_of = np.empty(len(sizes), int)
    fold_of[order] = np.arange(len(sizes)) % count
    return [(fold_of[groups] != fold, fold_of[groups] == fold) for fold in range(count)]


def forward_in_time(manifest: Manifest, count: int) -> list[Fold]:
    """Of `count` + 1 stretches, each but the first is scored by a model that knows only the ones before it."""
    is_left, folds = np.ones(len(manifest), bool), list[Fold]()
    for stretches in range(count + 1, 1, -1):
        trained, held = np.zeros((2, len(manifest)), bool)
        held[is_left], gap = latest(manifest.select(is_left), max(1, int(is_left.sum()) // stretches))
        trained[is_left] = ~held[is_left] & ~gap
        if not held.any():
            raise InputError(
                f"{manifest.source} has too few moments for {count} folds in time. Give fewer, or --split random."
            )
        folds.append((trained, held))
        is_left = is_left & ~held
    return folds[::-1]
