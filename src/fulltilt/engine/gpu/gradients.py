"""Forward pass, loss and backward pass as one graph."""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cudnn
from torch.optim import Optimizer

from fulltilt.engine import context, internals
from fulltilt.engine.fallback import FallbackError
from fulltilt.engine.gpu.accumulators import renew_accumulators
from fulltilt.engine.gpu.checking import Attempts, Snapshot, require_close
from fulltilt.engine.gpu.recorder import Recorder, Replay
from fulltilt.engine.gpu.script import Forward, Script
from fulltilt.engine.optimizers import clear_gradients, parameters_of
from fulltilt.engine.precision import Precision

Gradients = list[Tensor | None]

# Some backward kernels add in no fixed order, so even two eager steps differ.
FLOAT32_TOLERANCE, MIXED_TOLERANCE = 1e-3, 3e-2
# Tuning takes as long as many steps for each new shape, and cuDNN keeps its first choice.
MOST_TUNED_SHAPES = 4
_PARALLEL = nn.parallel.DistributedDataParallel, nn.DataParallel, nn.SyncBatchNorm


@dataclass(frozen=True)
class _Graph:
    replay: Replay
    x: Tensor
    y: Tensor
    loss: Tensor
    parameters: list[Tensor]
    gradients: Gradients


class GradientGraph:
    """Replays the usual batch shape, and takes every other step eagerly. `roots` are the model and the loss.

    Of steps that are alike, the second is written down as a script. The third has to follow that, and is recorded.
    """

    def __init__(self, roots: Sequence[object], optimizer: Optimizer, recorder: Recorder, precision: Precision) -> None:
        self._roots, self._optimizer, self._recorder, self._precision = roots, optimizer, recorder, precision
        self._tolerance = MIXED_TOLERANCE if precision.is_mixed else FLOAT32_TOLERANCE
        self._attempts = Attempts("The forward and backward passes run", warm_up_steps=1)
        self._script: Script | None = None
        self._script_key: object = None
        self._graph: _Graph | None = None
        self._tuned: set[object] = set()

    def __call__(self, forward: Forward, x: Any, y: Any) -> Tensor:
        """The gradients must have been cleared. `forward` gives the loss."""
        key = self._key(x, y)
        with self._tuning(x):
            if self._script is not None and key == self._script_key:
                if self._script.holds():
                    return self._follow(self._script, forward, x, y)
                self._forget("the model's tensors keep changing between steps")
            if key is not None and self._attempts.is_due(key):
                if self._script is None:
                    return self._write_script(key, forward, x, y)
                self._forget("the batches keep changing shape")
            return self._eager(forward, x, y)

    def holds_the_gradients(self) -> bool:
        """Whether the parameters' gradients are those that every replay refills."""
        graph = self._graph
        return graph is not None and all(map(operator.is_, (p.grad for p in graph.parameters), graph.gradients))

    def _forget(self, reason: str) -> None:
        self._script = self._graph = None
        self._attempts.start_over(reason)

    def _key(self, x: Any, y: Any) -> object:
        """What a graph holds fixed, apart from what its script covers. None for a step that must be eager."""
        device = self._recorder.device
        for part in (x, y):
            if type(part) is not Tensor or part.device != device or part.requires_grad:
                return None
            if part.layout != torch.strided or part.is_nested:
                return None
        if context.fallback_reason() or internals.function_mode_count() or internals.dispatch_mode_count():
            return None
        if x is y or internals.saved_tensor_hooks():
            return None
        if torch.is_autocast_enabled(device.type) or torch.is_anomaly_enabled() or not torch.is_grad_enabled():
            return None
        settings = torch.backends.cuda.matmul.fp32_precision, cudnn.conv.fp32_precision, _is_deterministic()  # type: ignore[attr-defined]
        batch = [(part.shape, part.stride(), part.dtype) for part in (x, y)]
        return batch, settings, list(map(id, parameters_of(self._optimizer)))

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

    def _eager(self, forward: Forward, x: Any, y: Any) -> Tensor:
        with self._precision.autocast():
            loss = forward(x, y)
        return self._backward(loss)

    def _backward(self, loss: Tensor) -> Tensor:
        self._precision.backward(loss)
        return loss.detach()

    def _write_script(self, key: object, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        if reason := self._obstacle():
            self._attempts.give_up(reason)
            return self._eager(forward, x, y)
        with self._recorder.noting_waits() as waits:
            with self._precision.autocast():
                script, loss = Script.heard_in(forward, x, y)
            loss = self._backward(loss)
        cleared = set(map(id, parameters_of(self._optimizer)))
        if waits:  # then even a result's shape may depend on values
            self._attempts.give_up("the step waits for the GPU, as `.item()` and `if tensor:` do")
        elif isinstance(script, str):
            self._attempts.give_up(script)
        elif any(tensor.requires_grad and id(tensor) not in cleared for tensor in script.given.values()):
            self._attempts.give_up("a tensor that requires a gradient is not in the optimizer")
        else:
            self._script, self._script_key = script, key
        return loss

    def _obstacle(self) -> str | None:
        if type(self._optimizer).zero_grad is not Optimizer.zero_grad:
            return "the optimizer has a zero_grad of its own"
        layers = (layer for root in self._roots if isinstance(root, nn.Module) for layer in root.modules())
        own = next((layer for layer in layers if isinstance(layer, _PARALLEL) or internals.is_compiled(layer)), None)
        return None if own is None else f"a {type(own).__name__} has to run its own code at every step"

    def _follow(self, script: Script, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        try:
            with self._precision.autocast():
                departure = script.follow(forward, x, y)
        except BaseException:
            self._forget("the step keeps failing")
            raise
        if departure is not None:
            self._forget(departure[0])
            return self._backward(departure[1])
        if self._graph is None:
            return self._step_and_record(script, x, y)
        self._attempts.note_replay()
        return _replay(self._graph, x, y)

    def _step_and_record(self, script: Script, x: Tensor, y: Tensor) -> Tensor:
        """The step that counts is an eager one. It shows what the graph has to give."""
        generator, parameters, before = self._recorder.generator, parameters_of(self._optimizer), None
        self._script = None  # unless all goes well
        with self._attempts.giving_up_on_failure():
            graph_x, graph_y = x.clone(), y.clone()
            before = Snapshot([*script.given.values(), graph_x, graph_y], generator)
        loss = self._eager(script.run, x, y)
        if before is None:
            return loss
        gradients = [parameter.grad for parameter in parameters]

        with self._attempts.giving_up_on_failure():
            if any(gradient.layout != torch.strided for gradient in _present(gradients)):
                raise FallbackError("a gradient is sparse")
            if not all(tensor.isfinite().all() for tensor in [loss, *_present(gradients)]):
                self._script = script
                return loss  # as while float16 finds its scale; nothing could be compared, so a later step tries
            if not (torch.equal(x, graph_x) and torch.equal(y, graph_y)):
                raise FallbackError("the step writes to its batch")

            after = Snapshot(script.given.values(), generator)
            try:
                clear_gradients(self._optimizer)
                renew_accumulators(parameters)
                replay, graph_loss = self._recorder.record(lambda: self._eager(script.run, graph_x, graph_y))
                graph_gradients = [parameter.grad for parameter in parameters]
                graph = _Graph(replay, graph_x, graph_y, graph_loss, parameters, graph_gradients)
                self._check(graph, before, loss, gradients)
                after.require_match(self._tolerance)
                self._script, self._graph = script, graph
            finally:
                after.restore()
                _assign(parameters, gradients)
        return loss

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
