"""What `fulltilt.load` returns: the public face of a trained model."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from fulltilt.data.discovery.in_memory import is_one_input
from fulltilt.data.samples import Samples, in_batches
from fulltilt.data.terms import Array
from fulltilt.kinds.reading import read_to_predict
from fulltilt.targets.base import Objective
from fulltilt.tasks.deciding import Deciding
from fulltilt.tasks.trained_model import TrainedModel
from fulltilt.training.runtime import thread_count

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Prediction:
    """For tags, `label` joins them with |. For a regression, it is the values as text, and `probability` is NaN."""

    input: str
    label: str
    probability: float
    probabilities: dict[str, float] = field(repr=False, hash=False)  # of every class or tag. Empty for a regression
    value: float | None = None  # what a regression predicts, in the label's own units. Of several, the first
    values: dict[str, float] = field(default_factory=dict, repr=False, hash=False)  # each of those, by its name


class Predictor:
    """Predicts from inputs that it prepares as the training data was."""

    def __init__(self, run: Path, trained: TrainedModel) -> None:
        self._run, self._trained = run, trained

    @property
    def model(self) -> nn.Module:
        """The trained network, in evaluation mode. It takes inputs that are already standardised."""
        return self._trained.model

    @property
    def labels(self) -> tuple[str, ...]:
        """The label of each of the model's outputs."""
        return self._trained.task.labels

    def predict(self, paths: Any, *, threshold: float | None = None, unknown: bool = False) -> list[Prediction]:
        """One for each sample, in order. Give a path, a PIL image, an array, a data frame, or a list of them.

        `threshold` is the probability from which a tag, or the second of two classes, is given. With `unknown`, an
        input that is unlike the training data gets an empty label, NaN for its probability, and no value.
        """
        deciding = Deciding(self._run, self._trained, threshold, unknown)
        is_one = isinstance(paths, str | os.PathLike) or is_one_input(paths) or not isinstance(paths, Iterable)
        objective, predictions = self._trained.task.objective, list[Prediction]()
        with thread_count():
            for samples in in_batches(self._read([paths] if is_one else paths, is_one)):
                predictions += _predictions(objective, deciding, samples, self._trained.outputs(samples))
        return predictions

    def _read(self, inputs: Iterable[Any], is_one: bool) -> Iterator[Samples]:
        for place, given in enumerate(inputs):
            yield read_to_predict(given, self._trained.task.encoding, "input" if is_one else f"input[{place}]")


def _predictions(objective: Objective, deciding: Deciding, samples: Samples, outputs: Array) -> Iterator[Prediction]:
    answers = deciding.answers(samples, objective.condense(outputs))
    for row, (label, probability) in enumerate(zip(*answers, strict=True)):
        name, values = samples.manifest.name_of(row), outputs[row].tolist()
        if objective.name == "regression" and not label:
            yield Prediction(name, label, probability, {})
        elif objective.name == "regression":
            yield Prediction(name, label, probability, {}, values[0], dict(zip(objective.labels, values, strict=True)))
        else:
            yield Prediction(name, label, probability, dict(zip(objective.labels, values, strict=True)))
