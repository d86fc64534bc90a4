"""What makes two runs the same run: all that affects the weights, but not the workers or the devices."""

from collections import Counter
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fulltilt.engine.optimizers import members_of
from fulltilt.training.batches.feeding import Feeder
from fulltilt.training.batches.fingerprints import Fingerprint, checksum, differences
from fulltilt.training.batches.order import Request, Sequential
from fulltilt.training.batches.samplers import ORDER_SETTING
from fulltilt.training.batches.streams import Stream
from fulltilt.training.job import Job
from fulltilt.training.replica import Replica
from fulltilt.training.runs.history import history_from
from fulltilt.training.step.losses import Loss, function_of

PREVIEWED_SAMPLES = 64
LENGTHS = ("steps", "epochs")
MAY_CHANGE = ("micro_batch_size", "metrics", f"validation {ORDER_SETTING}")  # on resuming, but not between workers

_HOW_IT_RUNS = {"params", "foreach", "fused", "capturable", "differentiable", "param_names"}
# What a run had that was stored before these could be set.
_DEFAULTS: Fingerprint = {"clip_norm": "None", "training sampler": "none"}


class Identity:
    def __init__(self, job: Job, replica: Replica, train: Feeder, val: Feeder | None) -> None:
        self._job, self._replica = job, replica
        self._feeders = {"training": train} | ({"validation": val} if val else {})

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """To be read before the first step."""
        job, plan, schedule = self._job, self._job.plan, self._replica.schedule
        found = _DEFAULTS | {
            "training samples": str(job.train.source.samples),
            "validation samples": str(job.val.source.samples if job.val else 0),
            "batch size": str(plan.order.batch_size),
            "steps" if plan.steps else "epochs": str(plan.steps or plan.epochs),
            "seed": str(plan.seed),
            "strategy": job.strategy,
            "precision": job.precision,
            "clip_norm": _plain(job.clip_norm),
            "micro_batch_size": _plain(job.micro_batch_size),
            "metrics": _plain(list(job.metrics)),
            "schedule": schedule.name,
            "schedule interval": str(schedule.interval),
            "optimizer": name_of_optimizer(self._replica.optimizer),
            "loss": _name_of(job.loss),
            "weights": str(sum(parameter.numel() for parameter in job.model.parameters())),
            "layers": checksum(torch.frombuffer(bytearray(_layers_of(job.model).encode()), dtype=torch.uint8)),
        }
        for index, group in enumerate(self._replica.initial_groups):
            for name, value in group.items():
                if name not in _HOW_IT_RUNS and (text := _plain(value)):
                    found[("learning rate" if name == "lr" else name) + (f" of group {index}" if index else "")] = text
        for owner, settings in {"loss": _settings_of(job.loss), "schedule": schedule.settings}.items():
            found |= {f"{owner} {name}": text for name, value in settings.items() if (text := _plain(value))}
        for part, feeder in self._feeders.items():
            found |= {f"{part} {name}": value for name, value in feeder.data.order.settings().items()}
        return found | self._of_data()

    def differences_from(self, theirs: Fingerprint) -> dict[str, str]:
        """A phrase for each, but not for values that change by themselves, as a Dataset's own generator makes them."""
        found = differences(_DEFAULTS | theirs, self.fingerprint)
        previewed = {name for name, value in self.fingerprint.items() if isinstance(value, list)}
        if previewed.isdisjoint(found):
            return found
        for feeder in self._feeders.values():
            feeder.data.source.forget_previews()
            if isinstance(feeder.data.order, Stream):
                feeder.data.order.close()
        fickle = previewed.intersection(differences(self.fingerprint, self._of_data()))
        # In another order, the first batch holds other samples.
        fickle |= {name for name in previewed if f"{name.split()[0]} {ORDER_SETTING}" in found}
        return {name: phrase for name, phrase in found.items() if name not in fickle}

    def schedule_can_go_on(self, checkpoint: dict[str, Any], theirs: Fingerprint) -> bool:
        is_changed = any(name.startswith("schedule ") for name in differences(theirs, self.fingerprint))
        if self._replica.schedule.follows_from_settings and not is_changed:
            return True  # whatever a callback has done to the rates
        history, _ = history_from(checkpoint, self._job.plan.order)
        return self._replica.schedule.would_have_given(history, checkpoint.get("rates"))

    def _of_data(self) -> Fingerprint:
        found: Fingerprint = {}
        most = min(PREVIEWED_SAMPLES, len(self._job.plan.order.peek()))
        for part, feeder in self._feeders.items():
            request, source = feeder.data.order.peek(), feeder.data.source
            if isinstance(feeder.data.order, Sequential):  # its own first batch may be one sample shorter
                request = Request(1, 0, np.arange(min(most, source.samples or 0)))
            (preview,) = feeder.preview(request, [range(min(most, len(request)))])
            found |= {f"{part} {name}": value for name, value in source.fingerprint(preview).items()}
        return found


def name_of_optimizer(optimizer: Any) -> str:
    return " and ".join(type(member).__name__ for member in members_of(optimizer))


def _layers_of(model: nn.Module) -> str:
    """Not the model's repr, which may hold addresses, and which changes between PyTorch's releases."""
    shapes = [f"{name} {tuple(value.shape)} {value.requires_grad}" for name, value in model.named_parameters()]
    kinds = [
        f"{name} {type(layer).__name__} {_plain(getattr(layer, 'p', ''))}" for name, layer in model.named_modules()
    ]
    return "\n".join(shapes + kinds)


def _name_of(function: Loss) -> str:
    function = function_of(function)
    return getattr(function, "__name__", type(function).__name__)


def _settings_of(loss: object) -> dict[str, object]:
    if isinstance(loss, partial):
        return loss.keywords
    names = ("weight", "pos_weight", "ignore_index", "reduction", "label_smoothing", "delta", "beta")
    return {name: getattr(loss, name) for name in names if hasattr(loss, name)}


def _plain(value: object) -> str:
    """Empty for what has no lasting description."""
    if isinstance(value, Tensor):
        return "" if value.requires_grad else f"{float(value):g}" if value.numel() == 1 else checksum(value)
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_plain, value))})"
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:.12g}"
    if isinstance(value, Counter):  # of milestones
        return _plain(sorted(value.elements()))
    return str(value) if isinstance(value, bool | str | None) else ""
