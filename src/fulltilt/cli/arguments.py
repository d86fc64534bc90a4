"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A folder that `fulltilt train` made.")]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Allow running the model.py of a run that was trained elsewhere.")
]
