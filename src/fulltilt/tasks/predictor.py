"""What `fulltilt.load` returns: the public face of a classifier."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from fulltilt.tasks.classifier import Classifier
from fulltilt.training.runtime import thread_count

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Prediction:
    input: str
    label: str
    probability: float


class Predictor:
    """Labels the samples in files, prepared as the training data was."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier

    @property
    def model(self) -> nn.Module:
        """The trained network, in evaluation mode. It takes inputs that are already standardised."""
        return self._classifier.model

    @property
    def labels(self) -> tuple[str, ...]:
        """The label of each of the model's outputs."""
        return self._classifier.task.labels

    def predict(self, paths: StrPath | Iterable[StrPath]) -> list[Prediction]:
        """The likeliest label for every sample in the files, in order."""
        predictions = []
        with thread_count():
            for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
                if not isinstance(path, str | os.PathLike):
                    raise TypeError("predict takes paths. Save an array as .npy, or a data frame as CSV, first.")
                samples = self._classifier.task.encoding.read_inputs(Path(path))
                names = map(samples.name_of, range(len(samples)))
                probabilities, classes = self._classifier.classify(samples)
                for name, index, probability in zip(names, classes.tolist(), probabilities.tolist(), strict=True):
                    predictions.append(Prediction(name, self.labels[index], probability))
        return predictions
