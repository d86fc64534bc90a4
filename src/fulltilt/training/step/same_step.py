"""Refuses a job whose update would depend on how its batches are divided, as it does if a layer mixes the samples."""

import math
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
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
from fulltilt.training.step.calling import own_loss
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
            if "have been used in the graph" in str(error):
                raise InputError(
                    "Several workers cannot train with a loss that differentiates one output by another. "
                    f"Take that gradient in the model's `forward`, and return it. {_ADVICE}"
                ) from error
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


def require_same_loss(job: Job, replica: Replica, feeder: Feeder) -> None:
    """Takes one step on copies of the model: with a micro-batch at once, and with it in several parts."""
    is_exact = replica.known_loss and replica.loss is not own_loss
    if is_exact or replica.rows_at_once == replica.rehearsal.rows:
        return
    rows = replica.rehearsal.example.size
    step, parts = partial(_step_in_eval, job, replica, feeder, range(rows)), max(2, min(8, rows // 2))
    for seed in (0, 2):  # once may be a ReLU that rounding flipped
        try:
            found = first_difference(step(parts, seed), step(1, seed), step(1, seed + 1))
        except Exception:  # such as a model that gives no loss in eval(). Any real fault shows in the first step
            return
        if not found:
            return
    raise InputError(
        f"Micro-batches would not give this loss's update: {found} differs once the batch is divided. The loss or a "
        "layer compares the samples, or adds them up in a way that cannot be followed. Leave micro_batch_size out and "
        "use a smaller batch, or return a tensor with a row for each sample and end the loss in `mean` or `sum`."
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
    twin = _nudged_copy(job, replica, feeder, seed)
    with model_mode(twin.model, training=True), without_dropout(twin.modules), set_stance("force_eager"):
        if group is None:
            (batch,) = twin.rehearsal.examples(rows)
            reseed(0, feeder.device)
            value: Any = twin.checked_step.compute_gradients(batch)
        else:
            shares = Shares(twin.rehearsal, None, group.rank, 2)
            load = partial(feeder.preview, twin.rehearsal.request, [shares.own_shard_of(rows)])
            with closing(InParts(twin, feeder, group, shares)) as in_parts:
                value, _ = in_parts.compute(rows, 0, load, tuple)
    return Outcome(twin.modules, replica.modules, torch.as_tensor(value))


def _step_in_eval(job: Job, replica: Replica, feeder: Feeder, rows: range, parts: int, seed: int) -> Outcome:
    """In that mode batch norm and layers that keep a record do not notice the parts, as they are allowed to."""
    twin = _nudged_copy(job, replica, feeder, seed)
    for layer in twin.model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d) and layer.running_mean is None:
            layer.running_var = torch.ones(layer.num_features, dtype=feeder.dtype, device=feeder.device)
            layer.running_mean = 0 * layer.running_var
    # So that a loss's own noise counts as rounding does.
    twin.model.register_forward_hook(lambda *_, device=feeder.device: reseed(seed, device))
    with model_mode(twin.modules, training=False), set_stance("force_eager"), torch.enable_grad():
        twin.checked_step.forward(*twin.rehearsal.examples(rows))  # a layer may set itself up from its first batch
        shares = Shares(twin.rehearsal, math.ceil(len(rows) / parts), 0, 1)
        load = partial(feeder.preview, twin.rehearsal.request, shares.micro_batches_of(rows))
        with closing(InParts(twin, feeder, ProcessGroup.alone(feeder.device), shares)) as in_parts:
            in_parts.compute(rows, 0, load, tuple)
    return Outcome(twin.modules, replica.modules, None)


def _nudged_copy(job: Job, replica: Replica, feeder: Feeder, seed: int) -> Replica:
    """Its weights are off by about as much as rounding would make them."""
    model, loss = copy_of((replica.model, replica.loss))
    plain: dict[str, Any] = {"optimizer": torch.optim.SGD, "scheduler": None, "val": None, "metrics": {}}
    precision = "float32" if job.precision == "fast" else job.precision
    twin = Replica(replace(job, model=model, loss=loss, precision=precision, callbacks=(), **plain), feeder)
    reseed(seed, feeder.device)
    for weight in filter(Tensor.is_floating_point, twin.trainable()):
        weight.data.mul_(1 + max(1e-6, twin.rounding) * torch.randn_like(weight))
    return twin
