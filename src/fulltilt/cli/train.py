"""`fulltilt train`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Annotated

import typer

from fulltilt.cli import data_flags as flags
from fulltilt.cli.arguments import TrustCode
from fulltilt.cli.start_up import lasting_imports
from fulltilt.tasks.options import Precision, Strategy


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
    size: flags.Size = None,
    from_: Annotated[
        Path | None, typer.Option("--from", metavar="RUN", help="Go on from this run's weights, on new data.")
    ] = None,
    trust_code: TrustCode = False,
    task: flags.Task = None,
    balance: Annotated[bool, typer.Option("--balance", help="Make rare classes count as much as common ones.")] = False,
    folds: Annotated[
        int | None, typer.Option(min=2, metavar="K", help="Cross-validate, and then train on all the samples.")
    ] = None,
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
    seed: flags.Seed = 0,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the run's newest checkpoint, if any.")] = False,
    checkpoint_every: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Steps between checkpoints. Default: by the clock.")
    ] = None,
    device: Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda:0 and so on.")] = "auto",
    precision: Annotated[
        Precision | None,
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
        Strategy,
        typer.Option(help="How workers combine what they learn."),
    ] = "sync",
    threads: Annotated[
        int | None,
        typer.Option(min=1, max=1024, metavar="N", help="CPU threads of each worker. Default: its share of the cores."),
    ] = None,
    kind: flags.DataKind = None,
    label: flags.Label = None,
    label_from: flags.LabelFrom = None,
    group: flags.Group = None,
    split: flags.Split = None,
    window: flags.Window = None,
    use: flags.Use = None,
    ignore: flags.Ignore = None,
    category: flags.Category = None,
    separator: flags.Separator = None,
    decimal: flags.Decimal = None,
    header: flags.Header = None,
    encoding: flags.Encoding = None,
    sheet: flags.Sheet = None,
) -> None:
    """Train a model and store it as a run."""
    options = flags.options_from(dict(locals()))
    from fulltilt.tasks.train import train_run

    @cache
    def say_why_there_is_no_gpu() -> None:
        from fulltilt.doctor.fallback import explain_cpu_fallback
        from fulltilt.training.runtime import choose_device
        from fulltilt.training.strategies import strategy_named

        if (
            device == "auto"
            and not strategy_named(strategy).needs_shared_memory
            and choose_device(device).type == "cpu"
        ):
            explain_cpu_fallback()

    @contextmanager
    def importing_torch() -> Iterator[None]:
        with lasting_imports():
            yield
        say_why_there_is_no_gpu()

    if done := train_run(data, options, importing_torch):
        print(done[1])
