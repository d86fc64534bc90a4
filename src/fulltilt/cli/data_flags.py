"""The flags that say how data is read, which `train` and `inspect` share."""

import logging
from typing import Annotated, Any

from typer import Option

from fulltilt.data.formats.endings import Kind
from fulltilt.data.hints import SplitMethod, TaskName
from fulltilt.tasks.options import Options

logger = logging.getLogger(__name__)

DataKind = Annotated[Kind | None, Option(help="What DATA is, where that is unclear.")]
Task = Annotated[
    TaskName | None, Option(help="Whether to predict a class, a number or tags. Default: from the labels.")
]
Label = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="The column or array to predict, `folder`, or several columns as A,B,C."),
]
LabelFrom = Annotated[
    str | None,
    Option(metavar="REGEX", help="Take each file's label from its path: the first group of this expression."),
]
Group = Annotated[
    str | None,
    Option(
        metavar="COLUMN|REGEX",
        help="Hold out whole speakers, patients or devices: a column, or a part of each file's name.",
    ),
]
Split = Annotated[
    SplitMethod | None,
    Option(help="Which samples to validate on. Default: the latest if they are in time order, else random."),
]
Seed = Annotated[
    int, Option(min=0, max=2**32 - 1, metavar="N", help="Fixes the split, the weights, the order and dropout.")
]
Size = Annotated[
    int | None,
    Option(min=4, max=2048, metavar="PIXELS", help="A picture's longer side. Default: up to 64, or a backbone's own."),
]
Window = Annotated[
    int | None,
    Option(min=2, max=100_000, metavar="N", help="Cut a recording over time into windows of this many rows."),
]
Use = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="Keep a column that would be left out, or join a sensor's file.")
]
Ignore = Annotated[list[str] | None, Option(metavar="COLUMN", help="Leave a column or a sensor's file out.")]
Category = Annotated[list[str] | None, Option(metavar="COLUMN", help="Read a column as categories, even of numbers.")]
Separator = Annotated[str | None, Option(metavar="CHAR", help="What divides a text file's cells.")]
Decimal = Annotated[str | None, Option(metavar="CHAR", help="A text file's decimal mark.")]
Header = Annotated[bool | None, Option(help="Whether a table's first row names its columns.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="A text file's encoding.")]
Sheet = Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook.")]


def options_from(arguments: dict[str, Any]) -> Options:
    """From a command's arguments, by their names."""
    if len(labels := arguments["label"] or []) > 1 and arguments["task"] not in ("multi-label", "regression"):
        logger.warning(
            f"Only the last --label counts, {labels[-1]!r}. For several, give --task multi-label or regression."
        )
        labels = labels[-1:]
    arguments["label"] = labels or None
    return Options.of(**arguments)
