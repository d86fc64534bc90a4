"""A trained model with its preprocessing and label names."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fulltilt.data.samples import Samples
from fulltilt.errors import FulltiltError, InputError, describe
from fulltilt.tasks.scores import Scores
from fulltilt.tasks.task import UNKNOWN_CLASS, Task

logger = logging.getLogger(__name__)


class Classifier:
    """`forward` runs the same model on the engine."""

    def __init__(self, model: nn.Module, task: Task, forward: Callable[[Tensor], Tensor], batch_size: int) -> None:
        self.model = model.eval()
        self.task = task
        self._forward = forward
        self._batch_size = batch_size

    def classify(self, samples: Samples) -> tuple[Tensor, Tensor]:
        """The highest probability for each sample, and its class."""
        self.task.check_inputs(samples)
        weight = next(self.model.parameters())
        probabilities, classes = (weight.new_empty(len(samples), dtype=dtype) for dtype in (torch.float32, torch.int64))
        with torch.no_grad():
            for start in range(0, len(samples), self._batch_size):
                part = slice(start, start + self._batch_size)
                batch = self.task.prepare(samples.take(part))
                try:
                    # A lone sample goes twice, for models that squeeze() their batch dimension away.
                    scores = self._forward((torch.cat([batch, batch]) if len(batch) == 1 else batch).to(weight))
                    probabilities[part], classes[part] = scores[: len(batch)].softmax(1).max(1)
                except Exception as error:
                    raise FulltiltError(
                        f"The model failed on {len(batch)} samples of {samples.source} ({describe(error)}). "
                        "It must give a row of scores for each sample, in a batch of any size."
                    ) from error
        probabilities, classes = probabilities.cpu(), classes.cpu()
        if len(unscored := probabilities.isnan().nonzero()):
            raise InputError(
                f"The model's scores for {samples.name_of(int(unscored[0]))} are not finite. "
                "Look for huge values in that sample."
            )
        return probabilities, classes

    def score(self, samples: Samples) -> Scores:
        """A label that the model never saw counts as a miss."""
        _, predicted = self.classify(samples)
        classes = self.task.classes_of(samples)
        if (unknown := classes == UNKNOWN_CLASS).any():
            logger.warning(
                f"{samples.source}: {unknown.sum():,} samples have labels that the training data lacks, "
                f"such as {samples.labels[unknown][0]}. They count as wrong."
            )
        return Scores(self.task.labels, classes, predicted.numpy())
