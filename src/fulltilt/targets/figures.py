"""The figures that several objectives report, and how far they could be off with so few samples."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fulltilt.data.terms import Array

Interval = tuple[float, float]  # that holds the true figure 95 times in 100

Z = 1.96
_RESAMPLES, _MOST_BLOCKS = 1000, 2000


@dataclass(frozen=True)
class LabelScore:
    """A share of no samples is None."""

    label: str
    samples: int
    precision: float | None
    recall: float | None
    f1: float | None

    @classmethod
    def of(cls, label: str, true: int, chosen: int, hits: int) -> "LabelScore":
        return cls(label, true, _share(hits, chosen), _share(hits, true), _share(2 * hits, true + chosen))


def label_table(scores: list[LabelScore]) -> list[list[str]]:
    rows = [["Label", "Samples", "Precision", "Recall", "F1"]]
    for each in scores:
        shares = ("-" if share is None else f"{share:.1%}" for share in (each.precision, each.recall, each.f1))
        rows.append([printable(each.label), f"{each.samples:,}", *shares])
    return rows


def printable(label: str) -> str:
    return label if label.isprintable() else repr(label)


def wilson_interval(share: float, samples: float) -> Interval:
    """Unlike the usual one, it has a width at 0 and at 100% too."""
    centre = (share + Z**2 / (2 * samples)) / (1 + Z**2 / samples)
    half = Z * math.sqrt(share * (1 - share) / samples + (Z / (2 * samples)) ** 2) / (1 + Z**2 / samples)
    return max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))


def bootstrap_interval(terms: Array, figure: Callable[[Array], Array]) -> Interval:
    """`terms` has a row for each sample, and `figure` takes their sums. Many samples are drawn in random blocks."""
    random, blocks = np.random.default_rng(0), min(len(terms), _MOST_BLOCKS)
    block_of = random.permutation(len(terms)) % blocks
    sums = np.stack([np.bincount(block_of, column) for column in terms.T])
    drawn = random.multinomial(blocks, np.full(blocks, 1 / blocks), _RESAMPLES)
    low, high = np.quantile(figure(sums @ drawn.T), [0.025, 0.975])
    return float(low), float(high)


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
