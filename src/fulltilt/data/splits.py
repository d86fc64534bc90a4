"""Which samples are trained on and which are scored. A score comes only from samples that the model has not seen."""

import logging
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fulltilt.data.cells import listed
from fulltilt.data.folds import dealt_out, forward_in_time
from fulltilt.data.hints import SplitMethod
from fulltilt.data.hold_out import at_random, latest, next_to, strata_of
from fulltilt.data.manifest import Manifest
from fulltilt.data.samples import Samples
from fulltilt.data.seen import are_among, are_copies, are_telling, hashes_of, own_hashes, to_remember
from fulltilt.data.terms import SPLIT_NOUNS, Array, Split
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_MOST_FOR_VALIDATION = 2000  # these measure an accuracy of 98% to within 0.3 points
FEWEST_TO_HOLD_OUT, FEWEST_TO_SPARE = 50, 500  # the second is for data that has a test split


@dataclass(frozen=True, kw_only=True)
class Splitting:
    method: SplitMethod | None = None  # None: by time if the data has an order, and else at random
    seed: int = 0
    holds_out: bool = True
    seen: Array | None = None  # the hashes of what the starting weights were trained on
    separates_copies: bool = True


@dataclass(frozen=True)
class Division:
    train: Samples
    held_out: dict[Split, Samples]
    method: SplitMethod
    separates_copies: bool
    seen: Array  # the hashes of all that the model will have been trained on

    def describe(self) -> str:
        splits: dict[Split, Samples] = {"train": self.train, **self.held_out}
        return ", ".join(f"{len(samples):,} {SPLIT_NOUNS[split]}" for split, samples in splits.items())

    def caveat(self, split: Split) -> list[str]:
        """What a score does not show, if what may be speakers or patients are on both sides."""
        train, scored = self.train.manifest, self.held_out[split].manifest
        if train.groups is not None and scored.groups is not None:
            shared = np.setdiff1d(np.intersect1d(train.groups, scored.groups), [""]).tolist()
            return [f"this says little of new groups, since {listed(shared, 4)} are in training too"] * bool(shared)
        if train.likely_groups is None or scored.likely_groups is None:
            return []
        if not (shared := np.intersect1d(train.likely_groups, scored.likely_groups).tolist()):
            return []
        return [
            f"{listed(shared, 4)} are in training too. If they are speakers, patients or devices,",
            "this shows how the model does on more from them, and not on new ones.",
            f"To validate on new ones, give --group {shlex.quote(train.likely_group_flag)}",
        ]


def divide(given: Mapping[Split, Samples], how: Splitting) -> Division:
    """`given` has the data's own splits. Without a validation split, one is taken from the training samples."""
    train, held_out = given["train"], {split: given[split] for split in given if split != "train"}
    manifest, hashes = train.manifest, hashes_of(train)
    _report_contradictions(manifest, hashes)
    method = how.method or ("time" if manifest.times is not None and manifest.groups is None else "random")
    if how.seen is not None:
        for split, samples in held_out.items():
            held_out[split] = _without(samples, are_among(samples, how.seen), split, "that the earlier run trained on")
    for split in held_out if how.separates_copies else ():
        train, hashes, held_out[split] = _apart(train, hashes, held_out[split], own_hashes(held_out[split]), split)
    if "val" not in held_out and not how.holds_out:
        logger.info("No samples are set aside for validation, so the stored model is trained on all of them.")
    elif "val" not in held_out:
        trained, held = _hold_out(train, hashes, method, how, has_test="test" in held_out)
        train, val, hashes, val_hashes = train.select(trained), train.select(held), hashes[trained], hashes[held]
        if how.separates_copies:
            train, hashes, val = _apart(train, hashes, val, val_hashes, "val")
        held_out = {"val": val, **held_out}
    seen = to_remember(train, hashes)
    seen = seen if how.seen is None else np.append(seen, how.seen)
    return Division(
        train, {split: samples for split, samples in held_out.items() if samples}, method, how.separates_copies, seen
    )


def divide_into_folds(whole: Division, count: int, seed: int, seen: Array | None) -> list[Division]:
    """Its training samples. Those that the starting weights have `seen` are in every fold's training."""
    train, hashes = whole.train, hashes_of(whole.train)
    is_new = _may_be_held_out(train, whole.method, seen)
    manifest, divisions = train.manifest.select(is_new), []
    if whole.method == "random":
        groups = manifest.blocks if manifest.groups is None else manifest.numbered_groups
        folds = dealt_out(manifest, hashes[is_new] if groups is None else groups, count, seed)
    else:
        folds = forward_in_time(_in_order(manifest, whole.method), count)
    for fold in folds:
        trained, held = ~is_new, np.zeros(len(train), bool)
        trained[is_new], held[is_new] = fold
        own, known, val = _apart(train.select(trained), hashes[trained], train.select(held), hashes[held], "val")
        if not val:
            raise InputError(f"A fold of {train.source} has only copies of its training samples. Give fewer --folds.")
        divisions.append(Division(own, {"val": val}, whole.method, True, known))
    return divisions


def _in_order(manifest: Manifest, method: SplitMethod) -> Manifest:
    if method == "time" and manifest.times is None:
        raise InputError(f"{manifest.source} has no column of dates or times. Give --split file-order instead.")
    return manifest if manifest.times is not None else replace(manifest, times=manifest.rows)


def _may_be_held_out(train: Samples, method: SplitMethod, seen: Array | None) -> Array:
    """Not those that the starting weights have seen, nor their groups or their neighbours in time."""
    if seen is None or (is_new := ~are_among(train, seen)).all():
        return np.ones(len(train), bool)
    manifest = train.manifest
    groups = manifest.blocks if manifest.groups is None else manifest.groups
    is_new = is_new if groups is None else ~np.isin(groups, groups[~is_new])
    is_new = is_new if method == "random" else is_new & ~next_to(~is_new, _in_order(manifest, method))
    logger.info(f"The earlier run has seen all but {is_new.sum():,} samples, so only those may be held out.")
    return is_new


def _hold_out(
    train: Samples, hashes: Array, method: SplitMethod, how: Splitting, has_test: bool
) -> tuple[Array, Array]:
    """Which samples to train on, and which to validate on. Those in a gap between the two are neither."""
    manifest, is_new = train.manifest, _may_be_held_out(train, method, how.seen)
    groups = manifest.blocks if manifest.groups is None else manifest.groups
    # The data's own test split may share groups with the training split.
    count = _validation_size(manifest, has_test and groups is None) or len(train) // 5 * (groups is not None)
    count = count if is_new.all() else min(count, int(is_new.sum()) // 2)
    held, gap = np.zeros(len(train), bool), np.zeros(len(train), bool)
    if count and method == "random":
        together = hashes if groups is None and how.separates_copies else groups
        labels, together = manifest.main_labels[is_new], None if together is None else together[is_new]
        held[is_new] = at_random(labels, count, how.seed, together)
    elif count:
        held[is_new], gap[is_new] = latest(_in_order(manifest, method).select(is_new), count)
        logger.info(
            f"Held out for validation: the {'latest' if method == 'time' else 'last'} {held.sum():,} samples, with a "
            f"gap of {gap.sum():,} that are left out. --split random takes them from anywhere."
        )
    if groups is not None and count and not held.any():
        logger.warning("No group can be held out, since some class would then have no training samples.")
    elif manifest.groups is not None and method == "random" and held.any():
        logger.info(f"Held out for validation: the groups {listed(np.unique(manifest.groups[held]).tolist(), 8)}.")
    return ~held & ~gap, held


def _validation_size(manifest: Manifest, has_test: bool) -> int:
    """Without a test split they give the only honest score, so more are taken."""
    fewest, share = (FEWEST_TO_SPARE, 10) if has_test else (FEWEST_TO_HOLD_OUT, 5)
    return min(len(manifest) // share, _MOST_FOR_VALIDATION) if len(manifest) >= fewest else 0


def _apart(
    train: Samples, hashes: Array, held: Samples, held_hashes: Array, split: Split
) -> tuple[Samples, Array, Samples]:
    """Copies of held-out samples leave training, unless a class would then be lost. Then they are not scored."""
    is_copy = np.isin(hashes, held_hashes)
    if held and held.manifest.origin.windowed:
        is_copy |= are_copies(train, hashes_of(held)) & are_telling(hashes)
    if not is_copy.any():
        return train, hashes, held
    strata = strata_of(train.manifest.main_labels)
    is_needed = ~np.isin(strata, strata[~is_copy])
    train = _without(train, is_dropped := is_copy & ~is_needed, "train", f"that equal a {SPLIT_NOUNS[split]} sample")
    is_seen = np.isin(held_hashes, hashes[is_needed])
    if held.manifest.origin.windowed:
        is_seen |= are_copies(held, hashes[is_needed])
    return train, hashes[~is_dropped], _without(held, is_seen, split, "that equal a training sample")


def _without(samples: Samples, mask: Array, split: Split, reason: str) -> Samples:
    if mask.any():
        names = [samples.manifest.name_of(row) for row in np.flatnonzero(mask)[:3]]
        logger.warning(f"Left out {mask.sum():,} {SPLIT_NOUNS[split]} samples {reason}, such as {', '.join(names)}.")
    return samples.select(~mask)


def _report_contradictions(manifest: Manifest, hashes: Array) -> None:
    ordered = np.sort(hashes)
    rows = np.flatnonzero(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))
    rows = rows[np.argsort(hashes[rows], kind="stable")]
    earlier, later = rows[:-1], rows[1:]
    differ = (hashes[earlier] == hashes[later]) & (manifest.main_labels[earlier] != manifest.main_labels[later])
    if differ.any() and not manifest.origin.windowed:
        pairs = zip(earlier[differ][:3], later[differ][:3], strict=True)
        names = "; ".join(" = ".join(map(manifest.name_of, pair)) for pair in pairs)
        logger.warning(f"{differ.sum():,} inputs occur again with another label, such as {names}. Check those labels.")
