"""Times a training step of other people's models beside tuned PyTorch, and prints a Markdown table.

It needs torchvision, timm and transformers.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from machine import describe_machine, print_row
from outside_models import FURTHER, MODELS, TUNED_ON, Model
from training import summarise

import fulltilt as ft
from fulltilt._native import Kernels
from fulltilt.engine.lazy.observing import Stopwatch, stopwatch

WARM_UP, ROUNDS = 2, 7
LONG_SEQUENCE = (1, 8, 4096, 64)


class Result(NamedTuple):
    theirs: float
    ours: float
    first_step: float
    memory_ratio: float
    share_outside: float

    @property
    def speedup(self) -> float:
        return self.theirs / self.ours


def trainer(entry: Model, way: str, precision: str = "float32") -> Callable[[], float]:
    """A function that takes a step and returns its seconds. For PyTorch, bfloat16 means autocast."""
    torch.manual_seed(0)
    model, x = entry.build().train(), entry.batch()
    y = torch.randint(10, x.shape[:1])
    if way == "channels-last":
        layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        model, x = model.to(memory_format=layout), x.contiguous(memory_format=layout)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=way != "fulltilt" or None)

    def in_pytorch(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    step = ft.TrainStep(model, F.cross_entropy, optimizer, precision=precision) if way == "fulltilt" else in_pytorch

    def timed() -> float:
        start = time.perf_counter()
        if not step(x, y).isfinite():
            raise RuntimeError(f"The loss of {way} is not finite")
        return time.perf_counter() - start

    return timed


def pytorch_layouts(entry: Model) -> list[str]:
    return ["plain", *["channels-last"] * (len(entry.batch_shape) > 3)]


def median_seconds(steps: list[Callable[[], float]]) -> list[float]:
    """They take turns, so a noisy machine slows them alike."""
    rounds = [[step() for step in steps] for _ in range(WARM_UP + ROUNDS)][WARM_UP:]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def race(name: str) -> tuple[float, float]:
    """The seconds of the faster PyTorch and of fulltilt."""
    entry = MODELS[name]
    ours, *theirs = median_seconds([trainer(entry, way) for way in ("fulltilt", *pytorch_layouts(entry))])
    return min(theirs), ours


def train_alone(name: str, way: str) -> tuple[float, int]:
    """The first step's seconds, and the process's peak memory."""
    step = trainer(MODELS[name], way)
    first, *_ = [step() for _ in range(3)]
    return first, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def share_outside_kernels(name: str) -> float:
    """The part of a replayed step that is neither in a plan nor in the update's kernel, as PyTorch's calls are."""
    stopwatch.set(watch := Stopwatch())
    step, adam, shares = trainer(MODELS[name], "fulltilt"), Kernels.adam, []

    def timed_adam(*arguments: Any) -> None:
        start = time.perf_counter()
        adam(*arguments)
        watch.seconds += time.perf_counter() - start

    with mock.patch.object(Kernels, "adam", timed_adam):
        for _ in range(WARM_UP + ROUNDS):
            watch.seconds = 0.0
            seconds = step()
            shares.append(1 - watch.seconds / seconds)
    return statistics.median(shares[WARM_UP:])


def attend_alone(way: str) -> float:
    """The megabytes that attention with dropout adds to the peak, forward and backward."""

    class Attend(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
            return F.scaled_dot_product_attention(*tensors, dropout_p=0.1)

    tensors = [torch.randn(LONG_SEQUENCE, requires_grad=True) for _ in range(3)]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    (ft.accelerate(Attend()) if way == "fulltilt" else Attend())(*tensors).sum().backward()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def in_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    """So that it inherits no caches or heap. The libraries are imported only once, since that takes seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "timm", "torchvision", "transformers.modeling_utils"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def measure(name: str) -> Result:
    (first_step, peak), (_, plain_peak) = (in_fresh_process(train_alone, name, way) for way in ("fulltilt", "plain"))
    share_outside = in_fresh_process(share_outside_kernels, name)
    return Result(*in_fresh_process(race, name), first_step, peak / plain_peak, share_outside)


def draw(results: dict[str, Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.4 + 0.24 * len(results)), layout="constrained")
    axes = figure.subplots()
    for family, colour in zip(TUNED_ON, ("#1f5fa8", "#d9822b", "#3d9970"), strict=True):
        if speedups := {name: results[name].speedup for name in TUNED_ON[family] | FURTHER[family] if name in results}:
            label = f"{family}: {statistics.geometric_mean(speedups.values()):.2f}x"
            axes.bar_label(
                axes.barh(list(speedups), speedups.values(), color=colour, label=label), fmt="%.2f", padding=3
            )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="Training speed in float32, with tuned PyTorch as 1", ylim=(len(results) - 0.4, -0.6))
    axes.set_title(describe_machine(), fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: all of {', '.join(MODELS)}")
    parser.add_argument("--chart", type=Path, metavar="FILE.png")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"no model is called {', '.join(unknown)}")
    print(describe_machine(), end="\n\n")
    headings = "PyTorch, ms", "fulltilt, ms", "Speed-up", "First step, s", "Peak memory", "Outside the kernels"
    print_row("Model", *headings, heading=True)
    results = {}
    for name in options.models or MODELS:
        r = results[name] = measure(name)
        print_row(
            name,
            f"{1e3 * r.theirs:.0f}",
            f"{1e3 * r.ours:.0f}",
            f"{r.speedup:.2f}x",
            f"{r.first_step:.1f}",
            f"{r.memory_ratio:.2f}x",
            f"{r.share_outside:.1%}",
        )
    print()
    for title, group in (("tuned on", TUNED_ON), ("chosen afterwards", FURTHER)):
        for family, models in group.items():
            if speedups := [results[name].speedup for name in models if name in results]:
                print(f"- {family}, {title}: {summarise(speedups)}.")
    ours, theirs = (in_fresh_process(attend_alone, way) for way in ("fulltilt", "plain"))
    print(
        f"- Attention with dropout on {LONG_SEQUENCE[2]:,} tokens: {ours:,.0f} MB, against PyTorch's {theirs:,.0f} MB."
    )
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
