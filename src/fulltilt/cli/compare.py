"""`fulltilt compare`."""

from pathlib import Path
from typing import Annotated

import typer


def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Folders that `fulltilt train` made.")],
) -> None:
    """Set runs side by side: their scores, their times, and the settings that differ."""
    from fulltilt.tasks.comparison import comparison

    print(comparison(runs))
