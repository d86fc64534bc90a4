"""A trained model with its preprocessing and its objective."""

import math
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

    def outputs(self, samples: Samples, *, condensed: bool = False) -> Array:
        """Decoded, with a row for each sample."""
        objective, outputs = self.task.objective, np.empty(0)
        for start in range(0, len(samples), self._batch_size):
            part = slice(start, start + self._batch_size)
            decoded = objective.decode(self._scores(samples, part))
            if len(unscored := (~decoded.isfinite()).nonzero()):
                raise InputError(
                    f"The model's scores for {samples.manifest.name_of(start + int(unscored[0, 0]))} are not finite. "
                    "Look for huge values in that sample."
                )
            rows = objective.condense(decoded.numpy()) if condensed else decoded.numpy()
            outputs = outputs if start else np.empty((len(samples), rows.shape[1]))
            outputs[part] = rows
        return outputs

    def calibrated(self, held_out: Samples, loss: Loss) -> "TrainedModel":
        objective, count = self.task.objective, min(_MOST_TO_CALIBRATE, len(held_out))
        some = held_out.select(np.random.default_rng(0).permutation(len(held_out)) < count)
        parts = (slice(start, start + self._batch_size) for start in range(0, count, self._batch_size))
        scores, targets = torch.cat([self._scores(some, part) for part in parts]), objective.targets_of(some)
        objective = objective.calibrated(scores.float(), torch.from_numpy(targets), loss)
        return TrainedModel(self.model, replace(self.task, objective=objective), self._batch_size)

    def score(self, samples: Samples) -> Scores:
        return self.task.objective.score(self.outputs(samples, condensed=True), samples)

    @torch.no_grad()
    def _scores(self, samples: Samples, part: slice) -> Tensor:
        """In float64, which keeps the last digits of a large label."""
        batch, weight = self.task.prepare(samples.take(part)), next(self.model.parameters())
        try:
            # A lone sample goes twice, for models that squeeze() their batch dimension away.
            scores: Tensor = self._forward((torch.cat([batch, batch]) if len(batch) == 1 else batch).to(weight))
            return scores[: len(batch)].reshape(len(batch), len(self.task.labels)).cpu().double()
        except Exception as error:
            raise FulltiltError(
                f"The model failed on {len(batch)} samples of {samples.source} ({describe(error)}). "
                "It must give a row of scores for each sample, in a batch of any size."
            ) from error
