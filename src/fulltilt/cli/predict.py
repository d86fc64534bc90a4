"""`fulltilt predict`."""

import math
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fulltilt.cli.arguments import Run, TrustCode
from fulltilt.cli.start_up import lasting_imports
from fulltilt.data.cells import as_csv

if TYPE_CHECKING:
    from fulltilt.data.samples import Samples
    from fulltilt.tasks.deciding import Deciding
    from fulltilt.tasks.trained_model import TrainedModel


def predict(
    run: Run,
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", help="Files, folders or archives of the kind that the run was trained on."),
    ],
    every_label: Annotated[bool, typer.Option("--all", help="Add a column with each class's probability.")] = False,
    threshold: Annotated[
        float | None,
        typer.Option(metavar="P", help="The probability from which a tag, or the second of two classes, is given."),
    ] = None,
    unknown: Annotated[
        bool, typer.Option("--unknown", help="Leave the label empty for an input unlike the training data.")
    ] = False,
    trust_code: TrustCode = False,
) -> None:
    """Print a prediction for every sample, as CSV."""
    with lasting_imports():
        from fulltilt.data.samples import in_batches
        from fulltilt.kinds.reading import read_to_predict
        from fulltilt.tasks.deciding import Deciding
        from fulltilt.tasks.loading import load_trained
        from fulltilt.training.runtime import thread_count

    with thread_count(), redirect_stdout(sys.stderr):  # a model file may print
        trained = load_trained(run, trust_code=trust_code)
        deciding = Deciding(run, trained, threshold, unknown)
        is_number, labels = trained.task.objective.name == "regression", trained.task.labels
        header = ["input", *labels] if is_number else ["input", "label", "probability", *labels * every_label]
        parts = in_batches(read_to_predict(path, trained.task.encoding) for path in inputs)
        rows = [row for samples in parts for row in _rows(trained, deciding, samples, every_label)]
    sys.stdout.write(as_csv([header, *rows]))
    sys.stdout.flush()  # here, where a pipe that was closed early is handled quietly


def _rows(trained: "TrainedModel", deciding: "Deciding", samples: "Samples", every_label: bool) -> Iterator[list[str]]:
    outputs, objective = trained.outputs(samples, condensed=not every_label), trained.task.objective
    answers = deciding.answers(samples, objective.condense(outputs) if every_label else outputs)
    for row, (label, probability) in enumerate(zip(*answers, strict=True)):
        if objective.name == "regression":
            cells = label.split("|") if label else [""] * len(objective.labels)
        else:
            probabilities = [probability, *outputs[row][: None if every_label else 0]]
            cells = [label, *("" if math.isnan(each) else f"{each:.6f}" for each in probabilities)]
        yield [samples.manifest.name_of(row), *cells]
