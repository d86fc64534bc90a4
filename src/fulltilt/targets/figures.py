"""The figures that several objectives report, and how far they could be off with so few samples."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fulltilt.data.cells import printable
from fulltilt.data.terms import Array
from fulltilt.targets.ranking import Ranking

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
    roc_auc: float | None = None
    average_precision: float | None = None

    @classmethod
    def of(cls, label: str, true: int, chosen: int, hits: int, ranking: Ranking | None) -> "LabelScore":
        shares = _share(hits, chosen), _share(hits, true), _share(2 * hits, true + chosen)
        return cls(label, true, *shares, **(ranking.areas() if ranking else {}))


def label_table(scores: list[LabelScore]) -> list[list[str]]:
    rows = [["Label", "Samples", "Precision", "Recall", "F1"]]
    for each in scores:
        shares = ("-" if share is None else f"{share:.1%}" for share in (each.precision, each.recall, each.f1))
        rows.append([printable(each.label), f"{each.samples:,}", *shares])
    return rows


def wilson_interval(share: float, samples: float) -> Interval:
    """Unlike the usual one, it has a width at 0 and at 100% too."""
    centre = (share + Z**2 / (2 * samples)) / (1 + Z**2 / samples)
    half = Z * math.sqrt(share * (1 - share) / samples + (Z / (2 * samples)) ** 2) / (1 + Z**2 / samples)
    return max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))


def bootstrap_interval(terms: Array, figure: Callable[[Array], Array], groups: Array | None = None) -> Interval:
    """`terms` has a row for each sample, and `figure` takes their sums. Many samples are drawn in random blocks."""
    groups = np.arange(len(terms)) if groups is None else groups
    random, blocks = np.random.default_rng(0), min(count := int(groups.max()) + 1, _MOST_BLOCKS)
    block_of = (random.permutation(count) % blocks)[groups]
    sums = np.stack([np.bincount(block_of, column) for column in terms.T])
    drawn = random.multinomial(blocks, np.full(blocks, 1 / blocks), _RESAMPLES)
    low, high = np.quantile(figure(sums @ drawn.T), [0.025, 0.975])
    return float(low), float(high)


def over_groups(
    plain: Interval, terms: Array, figure: Callable[[Array], Array], groups: Array | None, lowest: float = 0
) -> Interval:
    """Widens the interval of independent samples to what drawing whole groups gives.

    Drawing from a few makes it too narrow, by what Student's t allows for (Hesterberg, 2015).
    """
    if groups is None or (count := int(groups.max()) + 1) < 2:
        return plain
    from scipy.special import stdtrit  # slow to import

    value, widening = float(figure(terms.sum(0))), stdtrit(count - 1, 0.975) / Z * math.sqrt(count / (count - 1))
    low, high = (value + widening * (end - value) for end in bootstrap_interval(terms, figure, groups))
    return float(max(lowest, min(plain[0], low))), float(min(1, max(plain[1], high)))


def note_on(groups: Array | None) -> str:
    """For an interval."""
    if groups is None:
        return ""
    return f", by drawing whole groups from the {groups.max() + 1:,}" if groups.max() else ", for this one group alone"


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
