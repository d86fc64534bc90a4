"""Tables whose columns have declared types: Parquet, Feather, JSON and data frames."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulltilt.data import tags
from fulltilt.data.formats.endings import ending_of
from fulltilt.data.formats.text import read_utf8
from fulltilt.data.table import Column, Dialect, Table, check_size
from fulltilt.errors import InputError, describe

logger = logging.getLogger(__name__)

_INDEX = "__index_level_"  # the row numbers that pandas adds


def read_typed(path: Path, given: Dialect, usual: Dialect) -> Table:
    from pyarrow import parquet

    name = {"parquet": "Parquet", "feather": "Feather", "arrow": "Arrow"}.get(ending_of(path.name), "JSON")
    try:
        if name == "JSON":
            return _table(str(path), _from_json(read_utf8(path, given.encoding)[0][:]), is_declared=False)
        with path.open("rb") as stream:  # given a name, pyarrow might take it for an address
            if name != "Parquet":
                reader = pa.ipc.open_file if stream.peek(6).startswith(b"ARROW1") else pa.ipc.open_stream
                return _table(str(path), reader(stream).read_all())
            file = parquet.ParquetFile(stream)
            check_size(path, file.metadata.num_rows, file.metadata.num_columns)
            return _table(str(path), file.read())
    except (InputError, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as {name} ({describe(error)}). Write or download it again.") from None


def read_frame(frame: Any, source: str) -> Table:
    """Of pandas, Polars or pyarrow."""
    try:
        is_pandas = hasattr(frame, "iloc")  # whose index may be the time, but is no column if it only counts the rows
        return _table(source, pa.Table.from_pandas(frame) if is_pandas else pa.table(frame))
    except (pa.ArrowException, ValueError) as error:
        raise InputError(
            f"{source} cannot be read ({describe(error)}). Give each column one name and one type."
        ) from None


def _from_json(content: bytes) -> Any:
    """JSON Lines, a list of such records, pandas' forms, or an object with a label for each file's name."""
    try:
        records = json.loads(content)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        records = json.loads(b"[%b]" % b",\n".join(line for line in content.splitlines() if line.strip()))
    if isinstance(records, dict) and isinstance(rows := records.get("data"), list) and rows:
        names = records.get("columns")  # as pandas writes with orient="split"
        records = [dict(zip(names, row, strict=True)) if isinstance(row, list) and names else row for row in rows]
    elif isinstance(records, dict) and all(isinstance(each, dict) and "0" in each for each in records.values()):
        rows = dict.fromkeys(row for each in records.values() for row in each)  # as pandas writes by default
        records = [{name: each.get(row) for name, each in records.items()} for row in rows]
    if isinstance(records, dict):
        is_mapping = len(records) > 1 and all(map(ending_of, records))
        records = [{"input": name, "label": value} for name, value in records.items()] if is_mapping else [records]
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise ValueError("it is no list of records, with one for each sample")
    names = dict.fromkeys(name for record in records for name in record)
    return pa.table({name: _of_one_type([record.get(name) for record in records]) for name in names})


def _of_one_type(values: list[Any]) -> Any:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):  # such as numbers with "NA" among them
        return pa.array([None if value is None else str(value) for value in values])


def _table(source: str, table: Any, is_declared: bool = True) -> Table:
    # Hugging Face stores each class as a number, and the names in the schema.
    features = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    columns: list[Column] = []
    for name, cells in zip(table.column_names, table.columns, strict=True):
        if isinstance(feature := features.get(name), dict) and feature.get("names") and pa.types.is_integer(cells.type):
            places = pc.if_else(pc.less(cells, 0), None, cells).combine_chunks()
            cells = pa.chunked_array([pa.DictionaryArray.from_arrays(places, list(map(str, feature["names"])))])
        if not name.startswith(_INDEX) or pa.types.is_temporal(cells.type):
            columns += _columns(source, "index" if name.startswith(_INDEX) else name, cells)
    for column in columns if not is_declared else ():  # JSON's text is often numbers and gaps in quotes
        column.declared = None
    return Table.of_columns(source, columns)


def _columns(source: str, name: str, cells: Any) -> Iterator[Column]:
    """Numbers and times keep their type, and so do the bytes of files. All else becomes text."""
    sort, types = cells.type, pa.types
    if getattr(sort, "extension_name", None) == "arrow.uuid" or types.is_fixed_size_binary(sort):
        storage = cells.cast(getattr(sort, "storage_type", sort))
        yield Column.of(name, [value.hex() if value else "" for value in storage.to_pylist()], "text")
    elif isinstance(sort, pa.BaseExtensionType):
        yield from _columns(
            source, name, pa.chunked_array([chunk.storage for chunk in cells.chunks], sort.storage_type)
        )
    elif types.is_dictionary(sort):
        chunks = [chunk.dictionary.cast(pa.string()).take(chunk.indices) for chunk in cells.chunks]
        yield Column(name, pa.chunked_array(chunks, pa.string()).fill_null(""), "categories")
    elif types.is_string(sort) or types.is_large_string(sort) or types.is_string_view(sort):
        yield Column(name, cells.cast(pa.string()).fill_null(""), "text")
    elif types.is_binary(sort) or types.is_large_binary(sort) or types.is_binary_view(sort):
        yield Column(name, cells.cast(pa.large_binary()))
    elif types.is_struct(sort):
        for field, inner in zip(sort, cells.flatten(), strict=True):
            yield from _columns(source, f"{name}.{field.name}", inner)
    elif types.is_nested(sort):
        yield from _from_lists(source, name, cells)
    elif types.is_integer(sort) or types.is_floating(sort) or types.is_timestamp(sort) or types.is_date(sort):
        yield Column(name, cells.cast(pa.float32()) if types.is_float16(sort) else cells)
    else:
        yield Column(name, cells.cast(pa.string()).fill_null(""))


def _from_lists(source: str, name: str, cells: Any) -> Iterator[Column]:
    """Lists of numbers of one length are so many columns, and other lists of words or whole numbers are tags."""
    item = getattr(cells.type, "value_type", pa.null())
    is_whole, is_plain = pa.types.is_integer(item), not (pa.types.is_nested(item) or pa.types.is_null(item))
    lengths = pc.list_value_length(cells).fill_null(0).unique().to_pylist() if is_plain else []
    if (is_whole or pa.types.is_floating(item)) and len(lengths) == 1 and lengths[0] > 1:
        check_size(source, len(cells), lengths[0])
        values = np.asarray(pc.list_flatten(cells)).reshape(len(cells), -1)
        yield from (Column(f"{name}[{place}]", pa.chunked_array([each])) for place, each in enumerate(values.T))
    elif is_plain and not pa.types.is_floating(item):
        yield Column.of(
            name, ["" if each is None else tags.joined(map(str, each)) for each in cells.to_pylist()], "text"
        )
    else:
        logger.warning(f"{source}: left out the column {name!r}, whose lists are nested or differ in length.")
