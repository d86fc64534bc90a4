"""`fulltilt train`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from fulltilt.cli.start_up import lasting_imports
from fulltilt.errors import InputError

_MAX_RATE = 1e36  # Adam's first step is ten times the rate, and must fit in float32


def train(
    data: Annotated[Path | None, typer.Argument(metavar="DATA", help="A folder of IDX files, gzipped or not.")] = None,
    *,
    demo: Annotated[bool, typer.Option("--demo", help="Train on 5,000 MNIST digits, with no download.")] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="A new or empty folder for the run. Default: runs/NAME-N.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="deep-mnist (the default), mlp, or FILE.py:FUNCTION.")
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Passes over the data. Default: from its size.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="Updates, in place of --epochs.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, metavar="N", help="Samples per step. Default: 50.")] = None,
    lr: Annotated[
        float | None, typer.Option(metavar="X", help="A constant rate for Adam. Default: warm up, then decay.")
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="Fixes the weights, sample order and dropout.")
    ] = 0,
    device: Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda:0 and so on.")] = "auto",
    threads: Annotated[
        int | None, typer.Option(min=1, max=1024, metavar="N", help="CPU threads. Default: the cores available.")
    ] = None,
) -> None:
    """Train a classifier and store it as a run."""
    started = time.perf_counter()
    if demo == (data is not None):
        raise InputError("Give either a DATA folder or --demo.")
    if epochs is not None and steps is not None:
        raise InputError("Give --epochs or --steps, not both.")
    if lr is not None and not 0 < lr <= _MAX_RATE:
        raise InputError(f"--lr must be above 0 and at most {_MAX_RATE:g}, such as 1e-3, not {lr}.")

    from fulltilt.data.demo import read_demo
    from fulltilt.data.reading import read_splits

    # Before torch is imported, so that bad data is refused at once.
    reading_started = time.perf_counter()
    splits = read_demo() if data is None else read_splits(data)
    reading_seconds = time.perf_counter() - reading_started

    with lasting_imports():
        import torch._dynamo  # noqa: F401 (torch would load it on first use, and it is half of torch's start-up)

        from fulltilt.cli.summary import summary
        from fulltilt.tasks.job import Options, train_classifier
        from fulltilt.training.runtime import choose_device, thread_count

    options = Options(model, epochs, steps, batch_size, lr, seed, out)
    name = "demo" if data is None else data.resolve().name
    with thread_count(threads):
        outcome = train_classifier(splits, name, options, choose_device(device))
    print(summary(outcome, elapsed=time.perf_counter() - started, reading_seconds=reading_seconds))
