"""One number for each sample. The model predicts it standardised."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from fulltilt.data.samples import Samples
from fulltilt.data.terms import Array
from fulltilt.errors import InputError
from fulltilt.targets.base import Mistake, Objective, Scores
from fulltilt.targets.figures import bootstrap_interval
from fulltilt.targets.plots import draw_predicted_against_true
from fulltilt.training.step.losses import Loss
from fulltilt.training.step.metrics import Metric


@dataclass(frozen=True)
class Regression(Objective):
    name = "regression"
    output_name = "value"

    mean: float
    std: float

    def __post_init__(self) -> None:
        if len(self.labels) != 1 or not math.isfinite(self.mean) or not 0 < self.std < math.inf:
            raise ValueError("a regression needs one output, a mean and a deviation")

    @classmethod
    def learn(cls, train: Samples) -> Self:
        return cls(("value",), float(train.labels.mean()), float(train.labels.std()) or 1.0)

    def describe(self) -> str:
        return "a number to predict"

    def describe_labels(self, train: Samples) -> str:
        low, median, high = map(as_text, np.quantile(train.labels, [0, 0.5, 1]))
        return f"Target: from {low} to {high}, with a median of {median}"

    def targets_of(self, samples: Samples) -> Array:
        targets: Array = ((samples.labels - self.mean) / self.std).astype(np.float32)
        return targets[:, np.newaxis]

    def loss(self, balance: Samples | None = None) -> Loss:
        if balance is not None:
            raise InputError(f"--balance weights classes, but the label of {balance.source} is a number. Drop it.")
        return F.mse_loss

    def metrics(self) -> dict[str, Metric]:
        return {"r2": _r2_of_scores}

    def decode(self, scores: Tensor) -> Tensor:
        return scores * self.std + self.mean

    def answers(self, condensed: Array) -> tuple[list[str], list[float]]:
        return list(map(as_text, condensed[:, 0].tolist())), [math.nan] * len(condensed)

    def score(self, condensed: Array, samples: Samples) -> "ValueScores":
        return ValueScores(samples.labels, condensed[:, 0])


@dataclass(frozen=True)
class ValueScores(Scores):
    title = "R2"
    mistake_size = "error"

    true: Array
    predicted: Array

    def figures(self) -> dict[str, Any]:
        errors, terms = self.predicted - self.true, _terms(self.true, self.predicted)
        return {
            "r2": float(_r2(terms.sum(0))),
            "mae": float(np.abs(errors).mean()),
            "rmse": float(np.sqrt(np.square(errors).mean())),
            "samples": len(self.true),
            "interval": bootstrap_interval(terms, _r2),
            "baseline": 0.0,
        }

    def summary(self) -> list[str]:
        found, usual_error = self.figures(), np.abs(self.true - self.true.mean()).mean()
        return [
            f"{found['r2']:.4f} on {found['samples']:,} samples",
            "95% interval {:.3f} to {:.3f}".format(*found["interval"]),
            f"mean absolute error {as_text(found['mae'], 4)}, root mean square error {as_text(found['rmse'], 4)}",
            f"always guessing the mean gives an R2 of 0 and a mean absolute error of {as_text(usual_error, 4)}",
        ]

    def plot(self) -> tuple[str, bytes]:
        return "predicted.png", draw_predicted_against_true(self.true, self.predicted)

    def mistakes(self) -> list[Mistake]:
        errors = self.predicted - self.true
        return [
            Mistake(row, as_text(self.true[row], 15), as_text(self.predicted[row]), float(errors[row]))
            for row in np.argsort(-np.abs(errors), kind="stable").tolist()
        ]


def as_text(value: float, digits: int = 7) -> str:
    """A large number keeps all its whole digits, since its differences may lie in the last ones."""
    return f"{value:.0f}" if 10**digits <= abs(value) < 1e15 else f"{value:.{digits}g}"


def _terms(true: Array, predicted: Array) -> Array:
    centred = true - true.mean()
    return np.stack([np.ones(len(true)), centred, centred**2, (predicted - true) ** 2], 1)


def _r2(sums: Array) -> Array:
    """0 where the true values are all the same."""
    count, total, squares, errors = sums
    spread = squares - total**2 / count
    varies = spread > 1e-12 * squares
    return np.where(varies, 1 - errors / np.where(varies, spread, 1), 0)


def _r2_of_scores(scores: Tensor, targets: Tensor) -> float:
    return float(_r2(_terms(targets.double().numpy().ravel(), scores.double().numpy().ravel()).sum(0)))
