"""`fulltilt train`."""

import time
from pathlib import Path
from typing import Annotated, Literal

import typer

from fulltilt.cli.start_up import lasting_imports
from fulltilt.errors import InputError

_MAX_RATE = 1e36  # Adam's first step is ten times the rate, and must fit in float32
_DEMO_EPOCHS = 10  # fewer than the recipe's, to be done in well under a minute
_FINE_TUNING_IMAGE_SIZE = 160  # half the work of the 224 pixels that the weights were trained on


def train(
    data: Annotated[
        Path | None,
        typer.Argument(metavar="DATA", help="Images, audio, signals or a table: a file, a folder or an archive."),
    ] = None,
    *,
    demo: Annotated[bool, typer.Option("--demo", help="Train on 5,000 MNIST digits, with no download.")] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="A new or empty folder for the run. Default: runs/NAME-N.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A built-in network, or FILE.py:FUNCTION. Default: from the kind of data."),
    ] = None,
    pretrained: Annotated[bool, typer.Option("--pretrained", help="Fine-tune ResNet-18, for few photos.")] = False,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For --pretrained: a local file, in place of the download.")
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Passes over the data. Default: from its size.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="Updates, in place of --epochs.")] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Samples per step. Default: from the size of the data.")
    ] = None,
    lr: Annotated[
        float | None,
        typer.Option(metavar="X", help="The peak learning rate. With --model: plain Adam at this constant rate."),
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="Fixes the weights, sample order and dropout.")
    ] = 0,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the run's newest checkpoint, if any.")] = False,
    checkpoint_every: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Steps between checkpoints. Default: by the clock.")
    ] = None,
    device: Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda:0 and so on.")] = "auto",
    precision: Annotated[
        Literal["float32", "fast", "bfloat16", "float16"] | None,
        typer.Option(
            help="fast is the quickest that is as accurate as bfloat16. The last two are for GPUs. "
            "Default: fast on a CPU, float32 on a GPU, or a resumed run's own."
        ),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Processes that train together. Default: 1, or one per GPU that helps."),
    ] = None,
    strategy: Annotated[
        Literal["sync", "local-sgd", "hogwild", "parameter-server"],
        typer.Option(help="How workers combine what they learn."),
    ] = "sync",
    threads: Annotated[
        int | None,
        typer.Option(min=1, max=1024, metavar="N", help="CPU threads of each worker. Default: its share of the cores."),
    ] = None,
    kind: Annotated[
        Literal["image", "audio", "signal", "table"] | None, typer.Option(help="What DATA is, where that is unclear.")
    ] = None,
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column or array to predict, or `folder`.")
    ] = None,
    group: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN|REGEX",
            help="Hold out whole speakers, patients or devices: a column, or a part of each file's name.",
        ),
    ] = None,
    window: Annotated[
        int | None,
        typer.Option(min=2, max=100_000, metavar="N", help="Cut a recording over time into windows of this many rows."),
    ] = None,
    use: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Keep a column that would be left out.")
    ] = None,
    ignore: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Leave a column out.")] = None,
    separator: Annotated[str | None, typer.Option(metavar="CHAR", help="What divides a text file's cells.")] = None,
    decimal: Annotated[str | None, typer.Option(metavar="CHAR", help="A text file's decimal mark.")] = None,
    header: Annotated[bool | None, typer.Option(help="Whether a table's first row names its columns.")] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="A text file's encoding.")] = None,
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="The sheet of a workbook.")] = None,
) -> None:
    """Train a classifier and store it as a run."""
    started = time.perf_counter()
    if demo == (data is not None):
        raise InputError("Give either DATA or --demo.")
    if epochs is not None and steps is not None:
        raise InputError("Give --epochs or --steps, not both.")
    if lr is not None and not 0 < lr <= _MAX_RATE:
        raise InputError(f"--lr must be above 0 and at most {_MAX_RATE:g}, such as 1e-3, not {lr}.")
    if demo and (group or window):
        raise InputError("The demo's digits have no groups or windows. Drop --group and --window.")
    if demo and epochs is None and steps is None:
        epochs = _DEMO_EPOCHS
    pretrained = pretrained or weights is not None
    if pretrained and model not in (None, "resnet18"):
        raise InputError(
            "--pretrained fine-tunes resnet18, so it cannot be given another --model. Drop one of the two."
        )

    from fulltilt.data.demo import read_demo
    from fulltilt.data.reading import read_splits
    from fulltilt.data.samples import Hints

    columns = tuple(use or ()), tuple(ignore or ())
    image_size = _FINE_TUNING_IMAGE_SIZE if pretrained else None
    hints = Hints(kind, label, separator, decimal, header, encoding, sheet, *columns, image_size, group, window)

    # Before torch is imported, so that bad data is refused at once.
    reading_started = time.perf_counter()
    splits = read_demo(hints) if data is None else read_splits(data, hints)
    reading_seconds = time.perf_counter() - reading_started

    with lasting_imports():
        from fulltilt.cli.summary import summary
        from fulltilt.doctor.fallback import explain_cpu_fallback
        from fulltilt.engine.internals import load_compiler
        from fulltilt.tasks.job import Options, train_classifier
        from fulltilt.training.runtime import thread_count
        from fulltilt.training.strategies import strategy_named
        from fulltilt.training.workers.placement import place

        load_compiler()

    how = strategy, precision, resume, checkpoint_every
    options = Options(model, epochs, steps, batch_size, lr, seed, out, pretrained, weights, *how)
    name = "demo" if data is None else data.resolve().name.lstrip(".").partition(".")[0]
    cpu_only = strategy_named(strategy).needs_shared_memory
    placement = place(device, workers, threads, cpu_only=cpu_only)
    if device == "auto" and not cpu_only and placement.device.type == "cpu":
        explain_cpu_fallback()
    with thread_count(threads):
        outcome = train_classifier(splits, name or "run", options, placement)
    if outcome is not None:
        elapsed = time.perf_counter() - started
        print(summary(outcome, elapsed=elapsed, reading_seconds=reading_seconds))
