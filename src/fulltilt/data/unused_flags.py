"""Says so when a flag for tables meets data that is none."""

import logging
from pathlib import Path

from fulltilt.data.archives import shown
from fulltilt.data.samples import Hints

logger = logging.getLogger(__name__)

_TABLE_FLAGS = ("label", "separator", "decimal", "header", "encoding", "sheet", "use", "ignore", "window")


def warn_of_unused_flags(path: Path, hints: Hints, content: str, used: tuple[str, ...] = ()) -> None:
    given = [name for name in _TABLE_FLAGS if name not in used and getattr(hints, name) not in (None, ())]
    if flags := ["--no-header" if getattr(hints, name) is False else f"--{name}" for name in given]:
        logger.warning(f"{shown(path)} holds {content}, so these flags have no effect: {', '.join(flags)}. Drop them.")
