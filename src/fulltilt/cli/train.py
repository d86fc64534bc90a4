"""`fulltilt train`."""

import logging
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fulltilt.cli.arguments import TrustCode
from fulltilt.cli.start_up import lasting_imports
from fulltilt.errors import InputError
from fulltilt.tasks.options import Options

if TYPE_CHECKING:
    from fulltilt.data.samples import Hints
    from fulltilt.tasks.starts import Start

logger = logging.getLogger(__name__)

_MAX_RATE = 1e36  # Adam's first step is ten times the rate, and must fit in float32
_DEMO_EPOCHS = 10  # fewer than the recipe's, to be done in well under a minute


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
        typer.Option(metavar="NAME", help="A built-in network, timm:NAME or FILE.py:FUNCTION. Default: by the data."),
    ] = None,
    pretrained: Annotated[bool, typer.Option("--pretrained", help="Start from trained weights, for photos.")] = False,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For --pretrained: a local file, in place of the download.")
    ] = None,
    size: Annotated[
        int | None,
        typer.Option(
            min=4, max=2048, metavar="PIXELS", help="A picture's longer side. Default: up to 64, or a backbone's own."
        ),
    ] = None,
    earlier_run: Annotated[
        Path | None, typer.Option("--from", metavar="RUN", help="Go on from this run's weights, on new data.")
    ] = None,
    trust_code: TrustCode = False,
    task: Annotated[
        Literal["classification", "regression", "multi-label"] | None,
        typer.Option(help="Whether to predict a class, a number or tags. Default: from the labels."),
    ] = None,
    balance: Annotated[bool, typer.Option("--balance", help="Make rare classes count as much as common ones.")] = False,
    minutes: Annotated[
        float | None, typer.Option(metavar="N", help="Fit the whole command, with its schedule, into this time.")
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
        list[str] | None,
        typer.Option(
            metavar="COLUMN", help="The column or array to predict, `folder`, or columns of 0 and 1 as A,B,C."
        ),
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
    """Train a model and store it as a run."""
    started = time.perf_counter()
    if demo == (data is not None):
        raise InputError("Give either DATA or --demo.")
    if epochs is not None and steps is not None:
        raise InputError("Give --epochs or --steps, not both.")
    if lr is not None and not 0 < lr <= _MAX_RATE:
        raise InputError(f"--lr must be above 0 and at most {_MAX_RATE:g}, such as 1e-3, not {lr}.")
    if minutes is not None and not 0 < minutes < math.inf:
        raise InputError(f"--minutes must be above 0, not {minutes}.")
    if demo and (group or window):
        raise InputError("The demo's digits have no groups or windows. Drop --group and --window.")
    if demo and epochs is None and steps is None and minutes is None:
        epochs = _DEMO_EPOCHS
    if earlier_run and (model or pretrained or weights or size):
        raise InputError(
            "--from brings its own network and size. Drop it, or --model, --pretrained, --weights and --size."
        )

    from fulltilt.data.samples import Hints

    if label and len(label) > 1 and task != "multi-label":
        logger.warning(f"Only the last --label counts, {label[-1]!r}. For several tags, give --task multi-label.")
    labels = label and (",".join(label) if task == "multi-label" else label[-1])
    columns = tuple(use or ()), tuple(ignore or ())
    hints = Hints(
        kind, labels or None, separator, decimal, header, encoding, sheet, *columns, size, group, window, task
    )
    options = Options(
        model=model,
        pretrained=pretrained or weights is not None,
        weights=weights,
        earlier_run=earlier_run,
        trust_code=trust_code,
        balance=balance,
        epochs=epochs,
        steps=steps,
        deadline=minutes and started + 60 * minutes,
        batch_size=batch_size,
        learning_rate=lr,
        seed=seed,
        out=out,
        name="demo" if data is None else data.resolve().name.lstrip(".").partition(".")[0] or "run",
        strategy=strategy,
        precision=precision,
        resume=resume,
        checkpoint_every=checkpoint_every,
    )
    _train(data, hints, options, (device, workers, threads), started)


def _train(
    data: Path | None, hints: "Hints", options: Options, where: tuple[str, int | None, int | None], started: float
) -> None:
    from fulltilt.data.demo import read_demo
    from fulltilt.data.reading import read_splits

    # If it can be, the data is read before torch is imported, so that bad data is refused at once.
    start = _start(options) if options.shapes_the_data else None
    reading_started, has_size = time.perf_counter(), hints.size is not None
    hints = start.hints(hints) if start else hints
    splits = read_demo(hints) if data is None else read_splits(data, hints)
    reading_seconds = time.perf_counter() - reading_started
    if has_size and splits.encoding.kind != "image":
        raise InputError(f"--size is for images, but {data} is {splits.encoding.kind} data. Drop it.")

    with lasting_imports():
        from fulltilt.cli.summary import summary
        from fulltilt.doctor.fallback import explain_cpu_fallback
        from fulltilt.engine.internals import load_compiler
        from fulltilt.tasks.job import train_model
        from fulltilt.training.runtime import thread_count
        from fulltilt.training.strategies import strategy_named
        from fulltilt.training.workers.placement import place

        load_compiler()

    device, workers, threads = where
    cpu_only = strategy_named(options.strategy).needs_shared_memory
    placement = place(device, workers, threads, cpu_only=cpu_only)
    if device == "auto" and not cpu_only and placement.device.type == "cpu":
        explain_cpu_fallback()
    with thread_count(threads):
        outcome = train_model(splits, start or _start(options), placement)
    if outcome is not None:
        print(summary(outcome, elapsed=time.perf_counter() - started, reading_seconds=reading_seconds))


def _start(options: Options) -> "Start":
    with lasting_imports():
        from fulltilt.tasks.starts import Start

    return Start.of(options)
