"""One number or several for each sample. The model predicts them standardised."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from fulltilt.data.cells import printable
from fulltilt.data.samples import Samples
from fulltilt.data.terms import Array
from fulltilt.errors import InputError
from fulltilt.targets.base import Mistake, Objective, Scores
from fulltilt.targets.figures import Interval, bootstrap_interval, note_on, over_groups
from fulltilt.targets.plots import draw_predicted_against_true
from fulltilt.training.step.losses import Loss
from fulltilt.training.step.metrics import Metric


@dataclass(frozen=True)
class Regression(Objective):
    name = "regression"
    output_name = "value"

    mean: float | tuple[float, ...]  # one for each number, if there are several
    std: float | tuple[float, ...]

    def __post_init__(self) -> None:
        mean, std = np.atleast_1d(self.mean, self.std)
        if not (len(self.labels) == len(mean) == len(std) and np.isfinite([mean, std]).all() and std.min() > 0):
            raise ValueError("a regression needs a mean and a deviation for each output")

    @classmethod
    def learn(cls, train: Samples) -> Self:
        mean, std = train.labels.mean(0), np.where(train.labels.std(0), train.labels.std(0), 1)
        if train.labels.ndim == 1:
            return cls(("value",), float(mean), float(std))
        return cls(train.manifest.origin.label_columns, tuple(mean.tolist()), tuple(std.tolist()))

    def describe(self) -> str:
        return "a number to predict" if len(self.labels) == 1 else f"{len(self.labels)} numbers to predict"

    def describe_labels(self, train: Samples) -> str:
        quantiles = np.quantile(_columns(train.labels), [0, 0.5, 1], axis=0).T
        ranges = ["from {0} to {2}, with a median of {1}".format(*map(as_text, each)) for each in quantiles]
        named = map(" ".join, zip(self.labels, ranges, strict=True))
        return f"Target: {ranges[0] if len(ranges) == 1 else '; '.join(named)}"

    def targets_of(self, samples: Samples) -> Array:
        targets: Array = ((_columns(samples.labels) - self.mean) / self.std).astype(np.float32)
        return targets

    def loss(self, balance: Samples | None = None) -> Loss:
        if balance is not None:
            raise InputError(f"--balance weights classes, but the label of {balance.source} is a number. Drop it.")
        return F.mse_loss

    def metrics(self) -> dict[str, Metric]:
        return {"r2": _r2_of_scores}

    def decode(self, scores: Tensor) -> Tensor:
        return scores * scores.new_tensor(self.std) + scores.new_tensor(self.mean)

    def answers(self, condensed: Array, threshold: float | None = None) -> tuple[list[str], list[float]]:
        return list(map(_joined, condensed.tolist())), [math.nan] * len(condensed)

    def as_answers(self, labels: Array) -> list[str]:
        return [_joined(row, 15) for row in _columns(labels).tolist()]

    def adopted(self, scores: Tensor, other: Self) -> Tensor:
        return (other.decode(scores) - scores.new_tensor(self.mean)) / scores.new_tensor(self.std)

    def score(self, condensed: Array, samples: Samples) -> Scores:
        manifest = samples.manifest
        names = self.labels if len(self.labels) > 1 else manifest.origin.label_columns or self.labels
        pairs = zip(names, _columns(samples.labels).T, condensed.T, strict=True)
        each = {name: ValueScores(name, true, predicted, manifest.numbered_groups) for name, true, predicted in pairs}
        return each[names[0]] if len(each) == 1 else SeveralScores(each, manifest.numbered_groups)


class _ByR2(Scores):
    key, title = "r2", "R2"
    meaning = "R2 is the share of the true values' variance that the model explains: 1 is perfect, and 0 is no help."
    mistake_size = "error"

    def as_text(self, figure: float) -> str:
        return f"{figure:.3f}"


@dataclass(frozen=True)
class ValueScores(_ByR2):
    name: str
    true: Array
    predicted: Array
    groups: Array | None = None

    def ratio_terms(self) -> Array:
        """In units of the variance."""
        *_, squares, errors = _terms(self.true, self.predicted).T
        return np.asarray(np.column_stack([squares - errors, squares]) / (squares.mean() or np.inf))

    def figures(self) -> dict[str, Any]:
        errors, terms = self.predicted - self.true, _terms(self.true, self.predicted)
        return {
            "r2": float(_r2(terms.sum(0))),
            "mae": float(np.abs(errors).mean()),
            "rmse": float(np.sqrt(np.square(errors).mean())),
            "samples": len(self.true),
            "interval": _interval(terms, _r2, self.groups),
            "baseline": 0.0,
        }

    def summary(self) -> list[str]:
        found, usual_error = self.figures(), np.abs(self.true - self.true.mean()).mean()
        return [
            f"{found['r2']:.4f} on {found['samples']:,} samples",
            "95% interval {:.3f} to {:.3f}".format(*found["interval"]) + note_on(self.groups),
            f"mean absolute error {as_text(found['mae'], 4)}, root mean square error {as_text(found['rmse'], 4)}",
            f"always guessing the mean gives an R2 of 0 and a mean absolute error of {as_text(usual_error, 4)}",
        ]

    def plot(self) -> tuple[str, bytes]:
        return "predicted.png", draw_predicted_against_true({self.name: (self.true, self.predicted)})

    def mistakes(self) -> list[Mistake]:
        errors = self.predicted - self.true
        return [
            Mistake(row, as_text(self.true[row], 15), as_text(self.predicted[row]), float(errors[row]))
            for row in np.argsort(-np.abs(errors), kind="stable").tolist()
        ]


@dataclass(frozen=True)
class SeveralScores(_ByR2):
    """Each number counts the same, whatever its units."""

    each: dict[str, ValueScores]
    groups: Array | None = None

    def ratio_terms(self) -> Array:
        return np.asarray(np.mean([each.ratio_terms() for each in self.each.values()], axis=0))

    def figures(self) -> dict[str, Any]:
        terms = np.concatenate([_terms(each.true, each.predicted) for each in self.each.values()], 1)
        return {
            "r2": float(_mean_r2(terms.sum(0))),
            "samples": len(terms),
            "interval": _interval(terms, _mean_r2, self.groups),
            "baseline": 0.0,
            "numbers": {name: each.figures() for name, each in self.each.items()},
        }

    def summary(self) -> list[str]:
        found = self.figures()
        return [
            f"{found['r2']:.4f} on {found['samples']:,} samples, as the mean over {len(self.each)} numbers",
            "95% interval {:.3f} to {:.3f}".format(*found["interval"]) + note_on(self.groups),
            *(
                f"{printable(name)}: {own['r2']:.4f}, with a mean absolute error of {as_text(own['mae'], 4)}"
                for name, own in found["numbers"].items()
            ),
        ]

    def plot(self) -> tuple[str, bytes]:
        panels = {name: (each.true, each.predicted) for name, each in self.each.items()}
        return "predicted.png", draw_predicted_against_true(panels)

    def mistakes(self) -> list[Mistake]:
        """The error is the largest of a sample's, in deviations."""
        true, predicted = np.stack([(each.true, each.predicted) for each in self.each.values()], 2)
        errors = (np.abs(predicted - true) / np.where(true.std(0), true.std(0), 1)).max(1)
        return [
            Mistake(row, _joined(true[row], 15), _joined(predicted[row]), float(errors[row]))
            for row in np.argsort(-errors, kind="stable").tolist()
        ]


def as_text(value: float, digits: int = 7) -> str:
    """A large number keeps all its whole digits, since its differences may lie in the last ones."""
    return f"{value:.0f}" if 10**digits <= abs(value) < 1e15 else f"{value:.{digits}g}"


def _joined(values: Iterable[float], digits: int = 7) -> str:
    return "|".join(as_text(value, digits) for value in values)


def _columns(labels: Array) -> Array:
    return labels.reshape(len(labels), -1)


def _interval(terms: Array, figure: Callable[[Array], Array], groups: Array | None) -> Interval:
    return over_groups(bootstrap_interval(terms, figure), terms, figure, groups, -math.inf)


def _terms(true: Array, predicted: Array) -> Array:
    centred = true - true.mean()
    return np.stack([np.ones(len(true)), centred, centred**2, (predicted - true) ** 2], 1)


def _r2(sums: Array) -> Array:
    """0 where the true values are all the same."""
    count, total, squares, errors = sums
    spread = squares - total**2 / count
    varies = spread > 1e-12 * squares
    return np.where(varies, 1 - errors / np.where(varies, spread, 1), 0)


def _mean_r2(sums: Array) -> Array:
    return np.asarray(np.mean(list(map(_r2, np.split(sums, len(sums) // 4))), axis=0))


def _r2_of_scores(scores: Tensor, targets: Tensor) -> float:
    pairs = zip(targets.double().numpy().T, scores.double().numpy().T, strict=True)
    return float(np.mean([_r2(_terms(*pair).sum(0)) for pair in pairs]))
