"""Turns stored samples into the batches that the trainer takes."""

import numpy as np
import torch

from fulltilt.data.samples import Samples
from fulltilt.errors import InputError
from fulltilt.tasks.augmentation import Augmentation
from fulltilt.tasks.task import UNKNOWN_CLASS, Task
from fulltilt.training.plan import Indices
from fulltilt.training.sources import Batch

_AUGMENTATION_STREAM = 1  # keeps these draws apart from those that order the samples


class SampleSource:
    def __init__(self, task: Task, samples: Samples, augmentation: Augmentation | None = None, seed: int = 0) -> None:
        task.check_inputs(samples)
        classes = task.classes_of(samples)
        if unknown := np.unique(samples.labels[classes == UNKNOWN_CLASS]).tolist():
            raise InputError(
                f"The samples in {samples.source} include the label {unknown[0]}, which no training sample has. "
                "Add that class to the training data, or remove it here."
            )
        self.targets = torch.from_numpy(classes)
        self._task, self._samples, self._augmentation, self._seed = task, samples, augmentation, seed
        self._drawn_for, self._draws = -1, torch.empty(0)

    def __len__(self) -> int:
        return len(self._samples)

    def batch(self, indices: Indices, epoch: int = 0) -> Batch:
        inputs, chosen = self._task.prepare(self._samples.take(indices)), torch.from_numpy(indices)
        if self._augmentation:
            if epoch != self._drawn_for:
                random = np.random.default_rng([self._seed, epoch, _AUGMENTATION_STREAM])
                draws = random.random((len(self), self._augmentation.draws), np.float32)
                self._drawn_for, self._draws = epoch, torch.from_numpy(draws)
            inputs = self._augmentation.apply(inputs, self._draws[chosen])
        return inputs, self.targets[chosen]
