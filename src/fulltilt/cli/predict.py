"""`fulltilt predict`."""

import csv
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fulltilt.cli.arguments import Run, TrustCode
from fulltilt.cli.start_up import lasting_imports
from fulltilt.data.cells import as_plain_cell

if TYPE_CHECKING:
    from fulltilt.data.samples import Samples
    from fulltilt.tasks.trained_model import TrainedModel


def predict(
    run: Run,
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", help="Files, folders or archives of the kind that the run was trained on."),
    ],
    every_label: Annotated[bool, typer.Option("--all", help="Add a column with each class's probability.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Print a prediction for every sample, as CSV."""
    with lasting_imports():
        from fulltilt.data.samples import in_batches
        from fulltilt.kinds.reading import read_to_predict
        from fulltilt.tasks.loading import load_trained
        from fulltilt.training.runtime import thread_count

    with thread_count(), redirect_stdout(sys.stderr):  # a model file may print
        trained = load_trained(run, trust_code=trust_code)
        is_number, labels = trained.task.objective.name == "regression", trained.task.labels
        header = ["input", *labels] if is_number else ["input", "label", "probability", *labels * every_label]
        parts = in_batches(read_to_predict(path, trained.task.encoding) for path in inputs)
        rows = [row for samples in parts for row in _rows(trained, samples, every_label)]
    csv.writer(sys.stdout, lineterminator="\n").writerows([list(map(as_plain_cell, header)), *rows])
    sys.stdout.flush()  # here, where a pipe that was closed early is handled quietly


def _rows(trained: "TrainedModel", samples: "Samples", every_label: bool) -> Iterator[list[str]]:
    outputs = trained.outputs(samples, condensed=not every_label)
    objective = trained.task.objective
    answers = objective.answers(objective.condense(outputs) if every_label else outputs)
    for row, (label, probability) in enumerate(zip(*answers, strict=True)):
        name, probabilities = samples.manifest.name_of(row), [probability, *outputs[row][: None if every_label else 0]]
        cells = label.split("|") if objective.name == "regression" else [label, *map("{:.6f}".format, probabilities)]
        yield list(map(as_plain_cell, [name, *cells]))
