"""The columns of a Parquet file or a data frame, but for those of lists, structures and bytes."""

import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fulltilt.data.cells import listed
from fulltilt.data.tabular.collecting import BLOCK_CELLS, Block, blocks_of, check_cells, collect
from fulltilt.data.tabular.grid import Dialect, Grid
from fulltilt.errors import InputError, describe

logger = logging.getLogger(__name__)

_INDEX = "__index_level_"  # the row numbers that pandas adds
_UNREAD = (pa.types.is_nested, pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary)


def read_parquet(path: Path, given: Dialect, usual: Dialect) -> Grid:
    from pyarrow import parquet

    try:
        with path.open("rb") as stream:  # given a name, pyarrow might take it for an address
            file = parquet.ParquetFile(stream)
            check_cells(path, file.metadata.num_rows * file.metadata.num_columns)
            return _grid(path, file.schema_arrow, lambda rows, names: file.iter_batches(rows, columns=names))
    except MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({describe(error)}). Write or download it again.") from None


def read_frame(frame: Any, source: str) -> Grid:
    """Of pandas, Polars or pyarrow."""
    try:
        table = pa.table(frame)
        return _grid(Path(source), table.schema, lambda rows, names: table.select(names).to_batches(rows))
    except (pa.ArrowException, ValueError) as error:
        raise InputError(
            f"{source} cannot be read ({describe(error)}). Give each column one name and one type."
        ) from None


def _grid(path: Path, schema: Any, batches: Callable[[int, list[str]], Iterable[Any]]) -> Grid:
    if skipped := [field.name for field in schema if any(test(field.type) for test in _UNREAD)]:
        logger.warning(f"{path}: left out columns of lists, structures or bytes: {listed(skipped)}.")
    names = [name for name in schema.names if name not in skipped and not name.startswith(_INDEX)]
    blocks = _blocks(names, batches(max(100, BLOCK_CELLS // len(names)), names) if names else ())
    return collect(path, Dialect(",", ".", header=True), blocks)


def _blocks(names: list[str], batches: Iterable[Any]) -> Iterator[Block]:
    """The header counts as line 0, so that lines are row numbers."""
    yield from blocks_of([(0, names)])
    done = 0
    for batch in batches:
        # A row of empty cells would be dropped.
        cells = pa.concat_arrays([column.cast(pa.string()).fill_null("NA") for column in batch.columns])
        by_row = cells.take(np.arange(len(cells)).reshape(len(names), -1).T.ravel())
        yield np.arange(len(batch)) + done + 1, pa.ListArray.from_arrays(np.arange(len(batch) + 1) * len(names), by_row)
        done += len(batch)
