"""One worker's model, loss, optimizer and schedule."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulltilt.engine import timings
from fulltilt.engine.optimizers import Several, parameters_of
from fulltilt.engine.precision import MIXED
from fulltilt.engine.step import SplitStep
from fulltilt.errors import InputError
from fulltilt.training.batches.feeding import Feeder
from fulltilt.training.job import Job
from fulltilt.training.runs.history import History
from fulltilt.training.schedule import Schedule
from fulltilt.training.step.first_call import CheckedStep
from fulltilt.training.step.losses import KnownLoss, modules_in, moved_to
from fulltilt.training.step.rehearsal import Rehearsal
from fulltilt.training.step.validation import Validation


class Replica:
    """Making one checks the settings. Its first step checks that the model, the loss and the data fit together."""

    def __init__(self, job: Job, train: Feeder, val: Feeder | None = None, shards: int = 1) -> None:
        """`shards` is how many workers divide a batch."""
        self.model, self.loss = model, loss = job.model.to(train.device), moved_to(job.loss, train.device)
        self.modules = nn.ModuleList([model, *modules_in(loss)])
        self.micro_batch_size, self.clip_norm, self._make = job.micro_batch_size, job.clip_norm, job.optimizer
        if not any(parameter.requires_grad for parameter in self.modules.parameters()):
            raise InputError("The model has no parameters to train. Give it a layer with weights that are not frozen.")
        batch_size = len(train.data.order.peek())
        self.rows_at_once = min(batch_size, job.micro_batch_size or batch_size)  # over all workers
        self.rehearsal = Rehearsal(model, train, max(2, math.ceil(self.rows_at_once / shards)))
        self.rehearsal.shape_lazy_layers()
        self.known_loss = KnownLoss.of(loss, self.rehearsal, train.data.source.has_fixed_shapes)
        self.rounding = torch.finfo(MIXED.get(job.precision, train.dtype)).eps

        self.given: list[Tensor] = list(model.parameters())  # to `optimizer`
        self.optimizer = self._with_those_of_the_loss(self.make_optimizer(self.given))
        self.parameters = list({id(p): p for p in [*model.parameters(), *parameters_of(self.optimizer)]}.values())
        self.initial_groups = [dict(group) for group in self.optimizer.param_groups]  # before a scheduler changes them
        rising_metric = f"val_{next(iter(job.metrics), 'accuracy')}" if val else None
        self.schedule = Schedule(job.scheduler, self.optimizer, job.plan, rising_metric)
        self.step = SplitStep(model, loss, self.optimizer, job.precision, self.rehearsal.call, job.clip_norm)
        self.validation = Validation(self.modules, self.step, val, job.metrics, job.micro_batch_size) if val else None
        targets = [each.data.source.targets for each in (train, val) if each and each.data.source.targets is not None]
        self.checked_step = CheckedStep(self.step, targets)

    def make_optimizer(self, parameters: Sequence[Any]) -> Optimizer:
        made: Any = self._make(list(parameters))
        for each in (members := made if isinstance(made, tuple | list) and made else [made]):
            if not hasattr(each, "param_groups") or hasattr(each, "get_last_lr"):
                raise InputError(
                    f"`optimizer` must return an optimizer or a list of them, not a {type(each).__name__}. Check that "
                    "it ends in `return`, and give a scheduler apart, as in `scheduler=lambda optimizer, steps: ...`."
                )
            if isinstance(each, torch.optim.LBFGS):
                raise InputError("LBFGS evaluates a batch many times, which `fit` does not. Use fulltilt.TrainStep.")
        return Several(members) if len(members) > 1 else members[0]  # type: ignore[return-value]

    def _with_those_of_the_loss(self, optimizer: Optimizer) -> Optimizer:
        """They are not given at first, since `optimizer` may add them itself."""
        known = set(map(id, [*self.given, *parameters_of(optimizer)]))
        if not (
            missing := [each for each in self.modules.parameters() if each.requires_grad and id(each) not in known]
        ):
            return optimizer
        self.given += missing
        if set(map(id, missing)).isdisjoint(map(id, parameters_of(optimizer := self.make_optimizer(self.given)))):
            raise InputError(
                "The loss has weights that `optimizer` leaves out. Let it use the parameters that it is given, as "
                "`lambda params: torch.optim.Adam(params)` does, or freeze them with loss.requires_grad_(False)."
            )
        return optimizer

    def trainable(self) -> list[Tensor]:
        return list({id(p): p for p in parameters_of(self.optimizer) if p.requires_grad}.values())

    def state_dict(self) -> dict[str, Any]:
        """Without the optimizer's, which the strategy keeps."""
        return {
            "model": self.model.state_dict(),
            "beside_model": self._beside_model(),
            "precision": self.step.precision.state_dict(),
            "pacing": self.step.state_dict(),
            "timings": (known := timings.known()) and known.to_json(),
            "rates": torch.tensor([*self.schedule.rates, self.schedule.rate], dtype=torch.float64, device="cpu"),
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any], history: History) -> None:
        stored = state["model"] | state["beside_model"]
        for name in state["model"].keys() - self.model.state_dict().keys():
            owner, _, attribute = name.rpartition(".")
            if getattr(layer := self.model.get_submodule(owner), attribute, 0) is None:  # until the model first ran
                setattr(layer, attribute, stored[name].to(self.parameters[0].device))
        for name, buffer in self.model.named_buffers():
            if name in stored and stored[name].shape != buffer.shape:  # it has grown as the model ran
                buffer.data = stored[name].to(buffer)
        self.model.load_state_dict(state["model"])
        for name, tensor in self._beside_model().items():
            if name in stored:
                tensor.copy_(stored[name])
        self.step.precision.load_state_dict(state["precision"])
        self.step.load_state_dict(state.get("pacing", {}))
        self.schedule.replay(history)
        if "rates" in state:  # a callback may have changed them
            self.schedule.rates[:] = state["rates"][:-1].tolist()

    def _beside_model(self) -> dict[str, Tensor]:
        """Buffers that the state_dict leaves out, those of the loss, and parameters that only the optimizer knows."""
        listed = self.model.state_dict().keys()
        outside = self.parameters[len(list(self.model.parameters())) :]
        unlisted = {name: buffer for name, buffer in self.model.named_buffers() if name not in listed}
        of_loss = dict(modules_in(self.loss).named_buffers("/loss"))
        return unlisted | of_loss | {f"/{index}": parameter for index, parameter in enumerate(outside)}
