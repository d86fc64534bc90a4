"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from fulltilt.errors import InputError

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A folder that `fulltilt train` made.")]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Allow running the model.py of a run that was trained elsewhere.")
]


def require_writable(file: Path, suffix: str, noun: str) -> None:
    if file.suffix.lower() != suffix or file.is_dir():
        raise InputError(f"{file} is not the name of {noun}. Give one that ends in {suffix}.")
    if not file.parent.is_dir():
        raise InputError(f"{file} cannot be written: there is no folder {file.parent}. Make it, or choose another.")
