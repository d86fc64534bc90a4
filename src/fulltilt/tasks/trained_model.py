"""A trained model with its preprocessing and its objective."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from fulltilt.data.samples import Samples
from fulltilt.data.terms import Array
from fulltilt.engine.accelerate import on_engine
from fulltilt.errors import FulltiltError, InputError, describe
from fulltilt.targets.base import Scores
from fulltilt.tasks.task import Task
from fulltilt.training.step.losses import Loss

_BATCH_SIZE, _MOST_VALUES_IN_BATCH = 100, 4_000_000
_MOST_TO_CALIBRATE = 2000


class TrainedModel:
    def __init__(self, model: nn.Module, task: Task, most_at_once: int = _BATCH_SIZE) -> None:
        self.model, self.task, self._forward = model.eval(), task, on_engine(model)
        self._batch_size = max(2, min(most_at_once, _MOST_VALUES_IN_BATCH // math.prod(task.input_shape)))

    def batches(self, samples: Samples) -> Iterator[Tensor]:
        """As the model takes them."""
        for start in range(0, len(samples), self._batch_size):
            yield self.task.prepare(samples.take(slice(start, start + self._batch_size)))

    def scores(self, samples: Samples) -> Tensor:
        return torch.cat([self.scores_of(batch, samples.source) for batch in self.batches(samples)])

    def outputs(self, samples: Samples, *, condensed: bool = False) -> Array:
        """Decoded, with a row for each sample."""
        objective, outputs, start = self.task.objective, np.empty(0), 0
        for batch in self.batches(samples):
            decoded = objective.decode(self.scores_of(batch, samples.source))
            if len(unscored := (~decoded.isfinite()).nonzero()):
                raise InputError(
                    f"The model's scores for {samples.manifest.name_of(start + int(unscored[0, 0]))} are not finite. "
                    "Look for huge values in that sample."
                )
            rows = objective.condense(decoded.numpy()) if condensed else decoded.numpy()
            outputs = outputs if start else np.empty((len(samples), rows.shape[1]))
            outputs[start : (start := start + len(batch))] = rows
        return outputs

    def calibrated(self, held_out: Samples, loss: Loss) -> "TrainedModel":
        if self.task.objective.name == "regression":
            return self
        return self.calibrated_by(self.scores(some := held_out.at_most(_MOST_TO_CALIBRATE)), some, loss)

    def calibrated_by(self, scores: Tensor, held_out: Samples, loss: Loss) -> "TrainedModel":
        targets = torch.from_numpy(self.task.objective.targets_of(held_out))
        objective = self.task.objective.calibrated(scores.float(), targets, loss)
        return TrainedModel(self.model, replace(self.task, objective=objective), self._batch_size)

    def score(self, samples: Samples) -> Scores:
        return self.task.objective.score(self.outputs(samples, condensed=True), samples)

    @torch.no_grad()
    def scores_of(self, batch: Tensor, source: str) -> Tensor:
        """In float64, which keeps the last digits of a large label."""
        weight = next(self.model.parameters())
        try:
            # A lone sample goes twice, for models that squeeze() their batch dimension away.
            scores: Tensor = self._forward((torch.cat([batch, batch]) if len(batch) == 1 else batch).to(weight))
            return scores[: len(batch)].reshape(len(batch), len(self.task.labels)).cpu().double()
        except Exception as error:
            raise FulltiltError(
                f"The model failed on {len(batch)} samples of {source} ({describe(error)}). "
                "It must give a row of scores for each sample, in a batch of any size."
            ) from error
