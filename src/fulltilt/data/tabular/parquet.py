"""A Parquet file's columns. Lists, structures and bytes are left out."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from fulltilt.data.tabular.cells import listed
from fulltilt.data.tabular.grid import MAX_CELLS, Dialect, Grid
from fulltilt.errors import InputError, describe

logger = logging.getLogger(__name__)


def read_parquet(path: Path, given: Dialect, usual: Dialect) -> Grid:
    import pyarrow

    try:
        return Grid.of(path, Dialect(",", header=True), _rows(path))
    except (pyarrow.ArrowException, OSError) as error:
        if isinstance(error, MemoryError):
            raise
        raise InputError(f"{path} cannot be read as Parquet ({describe(error)}). Write or download it again.") from None


def _rows(path: Path) -> Iterator[tuple[int, Sequence[str]]]:
    """The header counts as line 0, so that lines are row numbers."""
    from pyarrow import parquet, string, types

    with path.open("rb") as stream:  # given a name, pyarrow might take it for an address
        file = parquet.ParquetFile(stream)
        if file.metadata.num_rows * file.metadata.num_columns > MAX_CELLS:
            raise InputError(f"{path} has more than the limit of {MAX_CELLS:,} cells. Use a part, or an .npz file.")
        unread = (types.is_nested, types.is_binary, types.is_large_binary, types.is_fixed_size_binary)
        skipped = [field.name for field in file.schema_arrow if any(test(field.type) for test in unread)]
        if skipped:
            logger.warning(f"{path}: left out columns of lists, structures or bytes: {listed(skipped)}.")
        names = [name for name in file.schema_arrow.names if name not in skipped]
        yield 0, ["" if name == "__index_level_0__" else name for name in names]
        done = 0
        for batch in file.iter_batches(columns=names):
            columns = [column.cast(string()).fill_null("").to_pylist() for column in batch.columns]
            yield from enumerate(zip(*columns, strict=True), done + 1)
            done += len(batch)
