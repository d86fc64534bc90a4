"""The reader for each format of table."""

from dataclasses import replace
from pathlib import Path

from fulltilt.data.formats.archives import shown
from fulltilt.data.formats.arff import read_arff
from fulltilt.data.formats.arrow import read_typed
from fulltilt.data.formats.delimited import read_delimited
from fulltilt.data.formats.endings import ending_of, form_by_ending
from fulltilt.data.formats.recordings import read_recording
from fulltilt.data.formats.workbook import read_workbook
from fulltilt.data.table import Dialect, Table

_READERS = {
    **dict.fromkeys(("xlsx", "xlsm"), read_workbook),
    **dict.fromkeys(("parquet", "feather", "arrow", "jsonl", "ndjson", "json"), read_typed),
    "arff": read_arff,
}


def read_cells(path: Path, given: Dialect, usual: Dialect) -> Table:
    """It has a header only if the format declares one. What is `given` holds, and what is `usual` settles doubts."""
    if form_by_ending(path.name) in ("recording", "arrays"):
        return replace(read_recording(path), source=shown(path))
    return replace(_READERS.get(ending_of(path.name), read_delimited)(path, given, usual), source=shown(path))
