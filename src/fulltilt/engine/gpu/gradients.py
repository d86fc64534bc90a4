"""Forward pass, loss and backward pass as one graph."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.backends import cudnn
from torch.optim import Optimizer

from fulltilt.engine import context, internals
from fulltilt.engine.fallback import FallbackError
from fulltilt.engine.gpu.accumulators import renew_accumulators
from fulltilt.engine.gpu.checking import Attempts, Snapshot, host_random_state, require_close
from fulltilt.engine.gpu.recorder import Recorder, Replay
from fulltilt.engine.gpu.watch import Watch
from fulltilt.engine.optimizers import parameters_of

Eager = Callable[[Any, Any], Tensor]  # replaces the gradients, and returns the loss
Gradients = list[Tensor | None]

# Some backward kernels add in no fixed order, so even two eager steps differ.
FLOAT32_TOLERANCE, MIXED_TOLERANCE = 1e-3, 3e-2
# Tuning takes as long as many steps for each new shape, and cuDNN keeps its first choice.
MOST_TUNED_SHAPES = 4


@dataclass(frozen=True)
class _Graph:
    key: object
    watch: Watch
    replay: Replay
    x: Tensor
    y: Tensor
    loss: Tensor
    parameters: list[Tensor]
    gradients: Gradients


class GradientGraph:
    """Replays the usual batch shape, and takes every other step eagerly. `roots` are the model and the loss."""

    def __init__(self, roots: Sequence[object], optimizer: Optimizer, recorder: Recorder, is_mixed: bool) -> None:
        self._roots, self._optimizer, self._recorder = roots, optimizer, recorder
        self._tolerance = MIXED_TOLERANCE if is_mixed else FLOAT32_TOLERANCE
        self._attempts = Attempts("The forward and backward passes run")
        self._graph: _Graph | None = None
        self._tuned: set[object] = set()

    def __call__(self, eager: Eager, x: Any, y: Any) -> Tensor:
        key = self._key(x, y)
        if self._graph is not None and key == self._graph.key:
            if not self._graph.watch.has_changed():
                self._attempts.note_replay()
                return _replay(self._graph, x, y)
            self._forget("the model or the loss keeps changing between steps")
        with self._tuning(x):
            if key is None or not self._attempts.is_due(key):
                return eager(x, y)
            if self._graph is not None:
                self._forget("the batches keep changing shape")
                return eager(x, y)
            return self._step_and_record(eager, key, x, y)

    def holds_the_gradients(self) -> bool:
        """Whether the parameters' gradients are those that every replay refills."""
        graph = self._graph
        return graph is not None and all(map(operator.is_, (p.grad for p in graph.parameters), graph.gradients))

    def _forget(self, reason: str) -> None:
        self._graph = None
        self._attempts.start_over(reason)

    def _key(self, x: Any, y: Any) -> object:
        """What a graph holds fixed, apart from what its watch covers. None for a step that must be eager."""
        device = self._recorder.device
        for part in (x, y):
            if type(part) is not Tensor or part.device != device or part.requires_grad:
                return None
            if part.layout != torch.strided or part.is_nested:
                return None
        if context.fallback_reason() or context.function_modes():
            return None
        if internals.dispatch_mode_count() or internals.has_global_module_hooks():
            return None
        if torch.is_autocast_enabled(device.type) or torch.is_anomaly_enabled() or not torch.is_grad_enabled():
            return None
        settings = torch.backends.cuda.matmul.fp32_precision, cudnn.conv.fp32_precision, _is_deterministic()  # type: ignore[attr-defined]
        return x.shape, x.dtype, y.shape, y.dtype, settings, list(map(id, parameters_of(self._optimizer)))

    @contextmanager
    def _tuning(self, x: Any) -> Iterator[None]:
        shape, before = getattr(x, "shape", None), cudnn.benchmark
        if isinstance(shape, torch.Size) and len(self._tuned) < MOST_TUNED_SHAPES:
            self._tuned.add(shape)
        cudnn.benchmark = before or (isinstance(shape, torch.Size) and shape in self._tuned and not _is_deterministic())
        try:
            yield
        finally:
            cudnn.benchmark = before

    def _step_and_record(self, eager: Eager, key: object, x: Tensor, y: Tensor) -> Tensor:
        """The step that counts is an eager one. It shows whether a graph may be tried, and what it has to give."""
        generator, parameters, before = self._recorder.generator, parameters_of(self._optimizer), None
        with self._attempts.giving_up_on_failure():
            watch = self._watch(parameters)
            graph_x, graph_y = x.clone(), y.clone()
            before = Snapshot([*watch.tensors, graph_x, graph_y], generator)
            drawn = host_random_state(generator)
        if before is None:
            return eager(x, y)
        with self._recorder.noting_waits() as waits:
            loss = eager(x, y)
        gradients = [parameter.grad for parameter in parameters]

        with self._attempts.giving_up_on_failure():
            if waits:
                raise FallbackError("the step waits for the GPU, as `.item()` and `if tensor:` do")
            if watch.has_changed():
                raise FallbackError("the step changes a Python attribute or variable")
            if host_random_state(generator) != drawn:
                raise FallbackError("the step draws random numbers on the CPU")
            if any(gradient.layout != torch.strided for gradient in _present(gradients)):
                raise FallbackError("a gradient is sparse")
            if not all(tensor.isfinite().all() for tensor in [loss, *_present(gradients)]):
                return loss  # as while float16 finds its scale; nothing could be compared, so a later step tries
            if not (torch.equal(x, graph_x) and torch.equal(y, graph_y)):
                raise FallbackError("the step writes to its batch")

            after = Snapshot(watch.tensors, generator)
            try:
                renew_accumulators(parameters)
                replay, graph_loss = self._recorder.record(lambda: eager(graph_x, graph_y))
                graph_gradients = [parameter.grad for parameter in parameters]
                graph = _Graph(key, watch, replay, graph_x, graph_y, graph_loss, parameters, graph_gradients)
                self._check(graph, before, loss, gradients)
                after.require_match(self._tolerance)
                self._graph = graph
            finally:
                after.restore()
                _assign(parameters, gradients)
        return loss

    def _watch(self, parameters: list[Tensor]) -> Watch:
        if type(self._optimizer).zero_grad is not Optimizer.zero_grad:
            raise FallbackError("the optimizer has a zero_grad of its own")
        watch, cleared = Watch([*self._roots, *parameters], self._recorder.device), set(map(id, parameters))
        if any(tensor.requires_grad and id(tensor) not in cleared for tensor in watch.tensors):
            raise FallbackError("a tensor that requires a gradient is not in the optimizer")
        return watch

    def _check(self, graph: _Graph, before: Snapshot, loss: Tensor, gradients: Gradients) -> None:
        if [each is None for each in graph.gradients] != [each is None for each in gradients]:
            raise FallbackError("the parameters that get a gradient differ from step to step")
        for result in [graph.loss, *_present(graph.gradients)]:
            result.fill_(math.nan)  # so that only the replay can make them right
        before.restore()
        graph.replay()
        require_close([graph.loss], [loss], self._tolerance)
        require_close(_present(graph.gradients), _present(gradients), self._tolerance)


def _replay(graph: _Graph, x: Tensor, y: Tensor) -> Tensor:
    graph.x.copy_(x)
    graph.y.copy_(y)
    graph.replay()
    _assign(graph.parameters, graph.gradients)
    return graph.loss.clone()


def _assign(parameters: list[Tensor], gradients: Gradients) -> None:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if parameter.grad is not gradient:
            parameter.grad = gradient


def _present(gradients: Gradients) -> list[Tensor]:
    return [gradient for gradient in gradients if gradient is not None]


def _is_deterministic() -> bool:
    return bool(cudnn.deterministic) or torch.are_deterministic_algorithms_enabled()
