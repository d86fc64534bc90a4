"""A job on one worker's device, checked and ready for its first step."""

import math

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulltilt.engine.step import SplitStep
from fulltilt.errors import InputError
from fulltilt.training import identity
from fulltilt.training.checks import try_out
from fulltilt.training.feeding import Feeder
from fulltilt.training.fingerprints import Fingerprint
from fulltilt.training.history import Stopwatch
from fulltilt.training.job import Job
from fulltilt.training.runtime import seeded
from fulltilt.training.sources import first_rows


class Prepared:
    """Making one checks that the parts fit, and trains nothing."""

    def __init__(self, job: Job, device: torch.device, workers: int) -> None:
        self.job, self.device = job, device
        self.stopwatch = Stopwatch()
        model = job.model.to(device)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError("The model has no parameters to train. Give it a layer with weights that are not frozen.")
        dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.get_default_dtype())
        self.feeder = Feeder(job.train, device, dtype)
        self.val_feeder = Feeder(job.val, device, dtype) if job.val else None

        rows = max(2, math.ceil(job.plan.size_of(1) / (workers if job.strategy in ("sync", "local-sgd") else 1)))
        known_targets = [source.targets for source in identity.sources_of(job).values() if source.targets is not None]
        with seeded(job.plan.seed, device):
            previews = identity.preview(job, rows)
            first, *others = (self.feeder.place(first_rows(batch, rows)) for batch in previews.values())
            self.trial = try_out(model, job.loss, first, known_targets)
            for other in others:
                if other[0].shape[1:] != first[0].shape[1:]:
                    try_out(model, job.loss, other, [])

        # Only now, since the trial pass is what gives lazy layers their parameters.
        self.optimizer = job.optimizer(list(model.parameters()))
        self.step = SplitStep(model, job.loss, self.optimizer, job.precision)
        self._optimized: list[Tensor] = [p for group in self.optimizer.param_groups for p in group["params"]]
        # The optimizer may also train some of the loss's.
        self.parameters: list[Tensor] = list({id(p): p for p in [*model.parameters(), *self._optimized]}.values())
        self._base_rates = [group["lr"] for group in self.optimizer.param_groups] if job.schedule else []
        self._previews = previews

    def identity(self) -> Fingerprint:
        return identity.identify(self.job, self.optimizer, self._previews)

    def trainable(self) -> list[Tensor]:
        return list({id(p): p for p in self._optimized if p.requires_grad}.values())

    def rate_at(self, step: int) -> float | None:
        """That of the first parameter group."""
        if self.job.schedule is None:
            rate = self.optimizer.param_groups[0].get("lr")
            return None if rate is None else float(rate)
        return float(self._base_rates[0] * self.job.schedule(step, self.job.plan.steps))

    def set_rate(self, step: int, optimizer: Optimizer | None = None) -> None:
        if self.job.schedule is not None:
            for group, rate in zip((optimizer or self.optimizer).param_groups, self._base_rates, strict=True):
                group["lr"] = rate * self.job.schedule(step, self.job.plan.steps)
