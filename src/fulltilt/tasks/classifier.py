"""A trained model with its preprocessing and label names."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fulltilt.data.samples import Array, Samples
from fulltilt.tasks.task import UNKNOWN_CLASS, Task

logger = logging.getLogger(__name__)

_MIN_SAMPLES_TO_CAPTURE = 2000  # fewer are done before the capture would be


@dataclass(frozen=True)
class Score:
    accuracy: float
    samples: int


class Classifier:
    """`captured` runs the same model on the engine. It only ever gets full batches, so it is traced once."""

    def __init__(self, model: nn.Module, task: Task, captured: Callable[[Tensor], Tensor], batch_size: int) -> None:
        self.model = model.eval()
        self.task = task
        self._captured = captured
        self._batch_size = batch_size

    def classify(self, inputs: Array, source: object) -> tuple[Tensor, Tensor]:
        """The highest probability for each input, and its class. `source` names the inputs in messages."""
        self.task.check_inputs(inputs, source)
        weight = next(self.model.parameters())
        best = []
        with torch.no_grad():
            for start in range(0, len(inputs), self._batch_size):
                batch = self.task.prepare(torch.from_numpy(inputs[start : start + self._batch_size]))
                worth_capturing = len(inputs) >= _MIN_SAMPLES_TO_CAPTURE and len(batch) == self._batch_size
                forward = self._captured if worth_capturing else self.model
                best.append(forward(batch.to(weight)).softmax(1).max(1))
        return torch.cat([top.values for top in best]).cpu(), torch.cat([top.indices for top in best]).cpu()

    def score(self, samples: Samples) -> Score:
        """The share of samples labelled correctly. A label that the model never saw counts as a miss."""
        _, predicted = self.classify(samples.inputs, samples.source)
        classes = self.task.classes_of(samples)
        if (unknown := classes == UNKNOWN_CLASS).any():
            logger.warning(
                f"{samples.source}: {unknown.sum():,} samples have labels that the training data lacks, "
                f"such as {samples.labels[unknown][0]}. They count as wrong."
            )
        return Score(float(np.mean(predicted.numpy() == classes)), len(samples))
