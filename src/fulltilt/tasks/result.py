"""A score, with the samples that it is from."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fulltilt.data.samples import Samples
from fulltilt.data.terms import SCORED_NOUNS
from fulltilt.targets.base import Scores


@dataclass(frozen=True)
class Result:
    split: str  # a key of SCORED_NOUNS
    samples: Samples
    scores: Scores
    caveat: Sequence[str] = ()  # if people are on both sides. It names them
    folds: Sequence[float] = ()  # the main figure of each

    @property
    def heading(self) -> str:
        return f"{SCORED_NOUNS[self.split].capitalize()} {self.scores.title}"

    def figures(self) -> dict[str, Any]:
        if not self.folds:
            return self.scores.figures()
        return self.scores.figures() | {
            "each": list(self.folds),
            "mean": statistics.mean(self.folds),
            "deviation": statistics.stdev(self.folds),
        }

    def summary(self) -> list[str]:
        lines = self.scores.summary()
        if self.folds:
            spread = statistics.mean(self.folds), statistics.stdev(self.folds), min(self.folds), max(self.folds)
            line = "mean {}, standard deviation {}, from {} to {}".format(*map(self.scores.as_text, spread))
            lines.insert(2, f"over the {len(self.folds)} folds: {line}")
        return lines
