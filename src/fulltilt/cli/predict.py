"""`fulltilt predict`."""

import csv
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from fulltilt.cli.arguments import Run, TrustCode
from fulltilt.cli.start_up import lasting_imports

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SIGNED_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


def predict(
    run: Run,
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", help="Files, folders or archives of the kind that the run was trained on."),
    ],
    trust_code: TrustCode = False,
) -> None:
    """Print a label for every sample, as CSV."""
    with lasting_imports():
        from fulltilt.tasks.loading import load

    with redirect_stdout(sys.stderr):  # a model file may print
        predictions = load(run, trust_code=trust_code).predict(inputs)
    rows = csv.writer(sys.stdout, lineterminator="\n")
    rows.writerow(["input", "label", "probability"])
    rows.writerows([_as_text(row.input), _as_text(row.label), f"{row.probability:.6f}"] for row in predictions)
    sys.stdout.flush()  # here, where a pipe that was closed early is handled quietly


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if cell.startswith(_FORMULA_STARTS) and not _SIGNED_NUMBER.fullmatch(cell) else cell
