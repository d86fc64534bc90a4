"""Reports how much a model gains, what runs each of its layers, and how much of a step's time that is."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fulltilt.engine import entry, extension, internals

if TYPE_CHECKING:
    from fulltilt.engine.profiler import Work
    from fulltilt.engine.trials import Race

HEADINGS = ("Layer", "Does", "Output", "Count", "Time", "Runs on")
NOTEWORTHY_SHARE = 0.005  # a view, or a call that returns no tensor, is listed only if it takes this much
LARGEST_FALLBACKS = 5
MOST_NAMES = 10  # in one cell


def explain(model: nn.Module, *inputs: Any, **named_inputs: Any) -> str:
    """The speed beside plain PyTorch's, a table of what runs each layer on these inputs, and a verdict.

    Wherever PyTorch runs a layer, the table says why. The model runs forward and backward in the mode that it is in:
    six times, and more often if that fits into two seconds. Its class, its gradients, its buffers and the global random
    generators are left as they were.
    """
    if isinstance(model, DistributedDataParallel):
        model = model.module
    reason = "it is compiled already" if internals.is_compiled(model) else entry.fallback_reason(inputs, named_inputs)
    if reason:
        return f"PyTorch runs the whole model: {reason}."
    from fulltilt.engine.trials import Trials  # it needs the extension

    trials = Trials(model, inputs, named_inputs)
    race, all_work = trials.race(), trials.profile()
    python_seconds = _fit_to_replay(all_work, race)
    total = python_seconds + sum(work.seconds for work in all_work)
    rows = [row for row in _grouped(all_work) if row.first.computes or row.seconds >= NOTEWORTHY_SHARE * total]
    passes = "forward and backward" if trials.has_backward else "forward only"
    return "\n".join(
        [
            _comparison(race, passes),
            f"Kernels: {extension.kernels.name}, on {torch.get_num_threads()} threads",
            *_table([HEADINGS, *(row.cells(total) for row in rows)]),
            "",
            *_verdict(all_work, python_seconds, total, passes),
        ]
    )


def _fit_to_replay(all_work: "list[Work]", race: "Race") -> float:
    """Makes the times add up as in a replay that no observer slows down. Returns the time that is left over."""
    outside_plans = race.engine - race.in_plans
    on_kernels, in_pytorch = (sum(work.seconds for work in all_work if bool(work.kernel) == on) for on in (True, False))
    for work in all_work:
        if work.seconds:
            work.seconds *= race.in_plans / on_kernels if work.kernel else min(1, outside_plans / in_pytorch)
    return max(0, outside_plans - in_pytorch)


def _comparison(race: "Race", passes: str) -> str:
    times = f"{_in_milliseconds(race.engine)} against {_in_milliseconds(race.plain)}, {passes}"
    line = f"Speed: {race.plain / race.engine:.2f}x that of plain PyTorch ({times})."
    return line + " The engine steps aside for calls like this one, so PyTorch will run them." * race.steps_aside


def _in_milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.{1 if seconds >= 0.01 else 2 if seconds >= 0.001 else 3}f} ms"


@dataclass
class _Row:
    """The same work in any number of repeated blocks. It goes by the name of the first."""

    first: "Work"
    count: int = 0
    seconds: float = 0.0

    def cells(self, total: float) -> tuple[str, ...]:
        work = self.first
        names = dict.fromkeys(call.layer for call in work.calls)
        inner = [name for name in names if name and not any(other.startswith(f"{name}.") for other in names)]
        layers = _listed(", ", inner) or "(model)"
        output = "" if work.output is None else "x".join(map(str, work.output)) or "scalar"
        runner = work.kernel or f"PyTorch: {work.reason}"
        return layers, _does(work), output, str(self.count), f"{self.seconds / total:.1%}", runner


def _does(work: "Work") -> str:
    return _listed(" + ", [call.name for call in work.calls])


def _listed(separator: str, names: list[str]) -> str:
    return separator.join(names if len(names) <= MOST_NAMES else [*names[:3], f"{len(names) - 3} more"])


def _grouped(all_work: "list[Work]") -> list[_Row]:
    rows: dict[object, _Row] = {}
    for work in all_work:
        layers = tuple(call.family for call in work.calls)
        row = rows.setdefault((layers, _does(work), work.output, work.kernel, work.reason), _Row(work))
        row.count += 1
        row.seconds += work.seconds
    return list(rows.values())


def _verdict(all_work: "list[Work]", python_seconds: float, total: float, passes: str) -> list[str]:
    on_kernels = sum(work.seconds for work in all_work if work.kernel)
    others: dict[str, float] = defaultdict(float)
    for work in all_work:
        if not work.kernel:
            others[f"{_does(work)} ({work.reason})"] += work.seconds
    others["Python between the calls"] = python_seconds
    names = sorted(others, key=others.__getitem__, reverse=True)[:LARGEST_FALLBACKS]
    largest = ", ".join(f"{name} {others[name] / total:.0%}" for name in names)
    step = f"{_in_milliseconds(total)}, {passes}"
    return [
        f"Verdict: {on_kernels / total:.0%} of the step's time is on the kernels ({step}).",
        f"The largest parts that are not: {largest}.",
    ]


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
