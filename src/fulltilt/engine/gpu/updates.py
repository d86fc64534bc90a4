"""The user's own Adam, AdamW or SGD on PyTorch's fused kernels, and as a graph while nothing but its rates change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from fulltilt.engine import internals
from fulltilt.engine.gpu.checking import Attempts, Snapshot
from fulltilt.engine.gpu.recorder import Recorder, Replay
from fulltilt.engine.optimizers import is_plain

Group = dict[str, Any]


@dataclass(frozen=True)
class _Graph:
    key: object
    replay: Replay


class FusedUpdate:
    """Outside a call, the optimizer's parameter groups are as the user made them."""

    def __init__(self, recorder: Recorder, gradients_stay: Callable[[], bool]) -> None:
        """`gradients_stay` says whether later steps will have their gradients at the same addresses as this one."""
        self._recorder, self._gradients_stay = recorder, gradients_stay
        self._attempts = Attempts("The optimizer runs", warm_up_steps=2)
        self._graph: _Graph | None = None
        self._rates: list[Tensor] = []  # on the device, where a replay reads them

    def __call__(self, optimizer: Optimizer) -> None:
        if not is_plain(optimizer):
            optimizer.step()
            return
        key = _key(optimizer) if self._gradients_stay() else None
        if self._graph is not None and key is not None:
            if key == self._graph.key:
                self._replay(optimizer, self._graph)
                return
            self._graph = None
            self._attempts.start_over("its settings keep changing")
        if not all(self._can_fuse(optimizer, group) for group in optimizer.param_groups):
            optimizer.step()
            return
        for state in optimizer.state.values():
            if "step" in state:  # on the CPU after loading, or after steps of the optimizer's own
                state["step"] = state["step"].to(self._recorder.device, torch.float32)
        self._set_rates(optimizer)
        if key is not None and self._attempts.is_due(key):
            with self._attempts.giving_up_on_failure():
                self._graph = _Graph(key, self._record(optimizer))
        self._step(optimizer)

    def _replay(self, optimizer: Optimizer, graph: _Graph) -> None:
        self._set_rates(optimizer)
        graph.replay()
        self._attempts.note_replay()
        torch.autograd.graph.increment_version([p for group in optimizer.param_groups for p in _updated(group)])
        internals.note_step(optimizer)

    def _record(self, optimizer: Optimizer) -> Replay:
        """Record and check, leaving the weights and the state as they were."""
        parameters = [p for group in optimizer.param_groups for p in _updated(group)]
        tensors = [*parameters, *(value for p in parameters for value in _state(optimizer, p))]
        before = Snapshot(tensors, self._recorder.generator)
        try:
            self._step(optimizer)
            after = Snapshot(tensors, self._recorder.generator)
            for rate in self._rates:
                rate.zero_()  # so that a graph which kept its rates fails the check
            replay, _ = self._recorder.record(lambda: self._step(optimizer))
            before.restore()
            self._set_rates(optimizer)
            replay()
            after.require_match(tolerance=0)  # the same kernel, with no sums in it
            return replay
        finally:
            before.restore()
            self._set_rates(optimizer)

    def _set_rates(self, optimizer: Optimizer) -> None:
        for index, group in enumerate(optimizer.param_groups):
            if index == len(self._rates):
                self._rates.append(torch.zeros((), dtype=torch.float32, device=self._recorder.device))
            rate = group["lr"]
            self._rates[index].fill_(rate.detach().reshape(()) if isinstance(rate, Tensor) else rate)

    def _step(self, optimizer: Optimizer) -> None:
        # Adam insists on this flag during a capture, and warns of it outside one. Its fused kernel ignores it.
        capturing = self._recorder.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        settings = {"fused": True, "foreach": False} | ({} if type(optimizer) is SGD else {"capturable": capturing})
        with _lending(optimizer.param_groups, [settings | {"lr": rate} for rate in self._rates]):
            optimizer.step()

    def _can_fuse(self, optimizer: Optimizer, group: Group) -> bool:
        settings = [value for _, value in _settings(group)]
        if group["fused"] is False or group["differentiable"] or any(isinstance(each, Tensor) for each in settings):
            return False
        parameters = _updated(group)
        if type(optimizer) is SGD and len({len(_state(optimizer, p)) for p in parameters}) > 1:
            return False  # its kernel starts every momentum or none
        averages = ([v for name, v in optimizer.state.get(p, {}).items() if name != "step"] for p in parameters)
        is_each_listed_once = len(set(map(id, parameters))) == len(parameters)
        return is_each_listed_once and all(map(self._are_alike, parameters, averages))

    def _are_alike(self, parameter: Tensor, averages: list[Any]) -> bool:
        tensors: list[Any] = [parameter, parameter.grad, *averages]
        return all(
            type(each) in (Tensor, nn.Parameter)
            and (each.device, each.dtype, each.layout) == (self._recorder.device, torch.float32, torch.strided)
            for each in tensors
        ) and any(
            all(each.is_contiguous(memory_format=layout) for each in tensors)
            for layout in (torch.contiguous_format, torch.channels_last)
        )


def _key(optimizer: Optimizer) -> object:
    """All that a replay holds fixed: the settings but for the rates, and the addresses."""
    key: list[object] = []
    for group in optimizer.param_groups:
        # Comparing a tensor would wait for the device. Such a group is never fused, so its key need only differ.
        key.append([(name, Tensor if isinstance(value, Tensor) else value) for name, value in _settings(group)])
        key.append([t.data_ptr() for p in _updated(group) for t in (p, p.grad, *_state(optimizer, p))])
    return key


def _settings(group: Group) -> list[tuple[str, object]]:
    names = ("momentum", "dampening", "nesterov", "eps", "amsgrad", "weight_decay", "decoupled_weight_decay")
    named = [(name, group.get(name)) for name in (*names, "maximize", "fused", "differentiable")]
    return named + [("beta", beta) for beta in group.get("betas", ())]


def _updated(group: Group) -> list[Any]:
    return [parameter for parameter in group["params"] if parameter.grad is not None]


def _state(optimizer: Optimizer, parameter: Tensor) -> list[Tensor]:
    return [value for value in optimizer.state.get(parameter, {}).values() if isinstance(value, Tensor)]


@contextmanager
def _lending(groups: list[Group], settings: list[Group]) -> Iterator[None]:
    own = [{name: group[name] for name in lent} for group, lent in zip(groups, settings, strict=False)]
    for group, lent in zip(groups, settings, strict=False):
        group.update(lent)
    try:
        yield
    finally:
        for group, values in zip(groups, own, strict=True):
            group.update(values)
