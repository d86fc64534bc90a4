"""How `explain`, the benchmarks and the tests see the work that a model's calls turn into."""

import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from fulltilt import _native
from fulltilt.engine.graph.values import Node
from fulltilt.engine.plans.arrays import Array
from fulltilt.engine.plans.assembly import Within, assemble
from fulltilt.engine.plans.scheduling import Loop
from fulltilt.engine.plans.steps import Call


class Observer(Protocol):
    def label(self, func: object) -> object:
        """Called as the model makes a call, which may run later."""

    def note_nodes(self, nodes: Sequence[Node]) -> None:
        """Called with the fused nodes of a flush, before they run."""

    def note_step(self, labels: Sequence[Any], seconds: float) -> None:
        """Called for each step of a plan that has run. One that only changes a layout may have no labels."""

    def run_fallback(self, labels: Sequence[Any], reason: str, work: Callable[[], Any], inputs: object) -> Any: ...


class Stopwatch:
    """Adds up the time in the plans that were made while it was set. Unlike an observer, it lets them replay."""

    seconds = 0.0


observer: ContextVar[Observer | None] = ContextVar("observer", default=None)
stopwatch: ContextVar[Stopwatch | None] = ContextVar("stopwatch", default=None)
# While it is set, every other runner leaves its calls alone, and learns nothing from them.
sole_runner: ContextVar[object] = ContextVar("sole_runner", default=None)


class _TimedPlan:
    def __init__(self, plan: _native.Plan, watch: Stopwatch) -> None:
        self._run, self._watch = plan.run, watch

    def run(self, *arguments: Any) -> list[Any]:
        start = time.perf_counter()
        outputs = self._run(*arguments)
        self._watch.seconds += time.perf_counter() - start
        return outputs


class _ObservedPlan:
    def __init__(self, plan: _native.Plan, steps: Sequence[Call | Loop], watcher: Observer) -> None:
        self._plan, self._watcher = plan, watcher
        parts: list[Any] = [step.passes if isinstance(step, Loop) else [step] for step in steps]
        self._labels = [[label for part in each for label in part.works] for each in parts]

    def run(self, numbers: _native.Numbers, inputs: Any, all_reduce: Any, _: None) -> list[Any]:
        outputs = self._plan.run(numbers, inputs, all_reduce, seconds := list[float]())
        for step in zip(self._labels, seconds, strict=True):
            self._watcher.note_step(*step)
        return outputs


def plan_of(
    steps: Sequence[Call | Loop],
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    cost: int,
    within: Within | None = None,
    gradients: int = 0,
) -> Any:
    """The assembled plan, which reports to the observer or the stopwatch if there is one."""
    plan = assemble(steps, inputs, outputs, cost, within, gradients)
    if (watcher := observer.get()) is not None:
        return _ObservedPlan(plan, steps, watcher)
    return plan if (watch := stopwatch.get()) is None else _TimedPlan(plan, watch)
