"""Refuses a job whose update would depend on the number of workers, as it does if a layer mixes the samples."""

import math
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import set_stance

from fulltilt.engine.copying import copy_of
from fulltilt.engine.memory import is_out_of_memory
from fulltilt.engine.modes import model_mode
from fulltilt.engine.sharding.comparing import Outcome, first_difference
from fulltilt.engine.sharding.draws import without_dropout
from fulltilt.errors import InputError
from fulltilt.training.batches.feeding import Feeder
from fulltilt.training.job import Job
from fulltilt.training.replica import Replica
from fulltilt.training.runtime import reseed
from fulltilt.training.step.in_parts import InParts
from fulltilt.training.step.shares import Shares
from fulltilt.training.workers.process_group import ProcessGroup

_OUT_OF_MEMORY = "out of memory"
_ADVICE = 'Use workers=1, or strategy="local-sgd", in which each worker steps on its own samples.'


def require_same_step(job: Job, replica: Replica, feeder: Feeder, group: ProcessGroup) -> None:
    """Takes one step on copies of the model: with two workers' shards together, and with those divided."""
    rows, failures = min(replica.rows_at_once, 2 * math.ceil(replica.rows_at_once / group.size)), 0
    while rows > 1:
        try:
            step = partial(_step_on_a_copy, job, replica, feeder, range(rows))
            found = first_difference(step(group, failures), step(None, failures), step(None, failures + 1))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            found = _OUT_OF_MEMORY
        if not (differences := [each for each in group.all_gather(found) if each]):
            return
        if _OUT_OF_MEMORY in differences:
            rows //= 2
        elif (failures := failures + 1) > 1:  # once may be a ReLU that rounding flipped
            raise InputError(
                f"Several workers would not train this model as one does: {differences[0]} differs once the batch is "
                "divided. Some layer, hook or loss mixes the samples, keeps a record of them, or draws noise that "
                f"cannot be divided. {_ADVICE}"
            )


def require_same_buffers(replica: Replica, group: ProcessGroup) -> None:
    """For a layer that begins to keep a record of its samples only later."""
    if group.size > 1 and (buffers := dict(replica.modules.named_buffers())):
        own = torch.stack([each.to_dense().abs().float().nan_to_num(0, 0).sum().cpu() for each in buffers.values()])
        for name, mine, total in zip(buffers, own.tolist(), group.all_reduce_scalars(*own.tolist()), strict=True):
            if not math.isclose(mine * group.size, total, rel_tol=1e-3):
                raise InputError(f"The workers' samples have given them different values of {name[2:]}. {_ADVICE}")


def _step_on_a_copy(
    job: Job, replica: Replica, feeder: Feeder, rows: range, group: ProcessGroup | None, seed: int
) -> Outcome:
    model, loss = copy_of((replica.model, replica.loss))
    plain: dict[str, Any] = {"optimizer": torch.optim.SGD, "scheduler": None, "val": None, "metrics": {}}
    precision = "float32" if job.precision == "fast" else job.precision
    twin = Replica(replace(job, model=model, loss=loss, precision=precision, callbacks=(), **plain), feeder)
    reseed(seed, feeder.device)
    for weight in filter(Tensor.is_floating_point, twin.trainable()):
        weight.data.mul_(1 + max(1e-6, twin.rounding) * torch.randn_like(weight))
    with model_mode(model, training=True), without_dropout(twin.modules), set_stance("force_eager"):
        if group is None:
            (batch,) = twin.rehearsal.examples(rows)
            reseed(0, feeder.device)
            value: Any = twin.compute_gradients(batch)
        else:
            shares = Shares(twin.rehearsal, None, group.rank, 2)
            load = partial(feeder.preview, twin.rehearsal.request, [shares.own_shard_of(rows)])
            with closing(InParts(twin, feeder, group, shares)) as in_parts:
                value, _ = in_parts.compute(rows, 0, load, tuple)
    return Outcome(twin.modules, replica.modules, torch.as_tensor(value))
