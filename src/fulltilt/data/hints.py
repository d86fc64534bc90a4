"""What the user said about the data. It imports nothing heavy, so that the command line starts at once."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from fulltilt.data.formats.endings import Kind

TaskName = Literal["classification", "regression", "multi-label"]
SplitMethod = Literal["random", "time", "file-order"]
BY_FOLDER = "folder"  # what --label takes to say that the folders are the classes


@dataclass(frozen=True, kw_only=True)
class Hints:
    """Each has a flag of the same name. None: work it out."""

    kind: Kind | None = None
    task: TaskName | None = None
    label: str | None = None  # a column's name or number, an array's name, or several columns with commas between
    label_from: str | None = None  # a regular expression for the files' paths
    group: str | None = None  # a column, or a regular expression for the files' names
    split: SplitMethod | None = None
    window: Annotated[int, Meta(ge=2, le=100_000)] | None = None  # in rows of a recording
    size: Annotated[int, Meta(ge=4, le=2048)] | None = None  # of a picture's longer side
    use: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    category: tuple[str, ...] = ()
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    encoding: str | None = None  # of text
    sheet: str | None = None
