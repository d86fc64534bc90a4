"""Pictures as the rows of a table, with a column for each pixel."""

from dataclasses import replace

from fulltilt.data.arrays.splits import shape_as
from fulltilt.data.media.images import ImageEncoding, as_images
from fulltilt.data.samples import Hints, Splits
from fulltilt.data.signals.encoding import label_beside_values
from fulltilt.data.tabular.encoding import learn_table
from fulltilt.data.tabular.features import is_named_as_id
from fulltilt.data.tabular.numeric import is_mostly_numbers
from fulltilt.data.tabular.table import Table
from fulltilt.errors import InputError


def read_pixel_table(table: Table, hints: Hints) -> Splits:
    ignored = [table.chosen(name, "--ignore") for name in hints.ignore]
    label = label_beside_values(table, hints, ignored)
    has_index = table.header is not None and not table.header[0]
    others = [column for column in table.columns[has_index:] if column not in label.columns]
    # Even those that are always black.
    pixels = [column.name for column in others if is_mostly_numbers(column) and not is_named_as_id(column.name)]
    columns, rows = learn_table(
        table, replace(hints, label=",".join(column.name for column in label.columns), use=tuple(pixels))
    )
    if words := next((feature.name for feature in columns.features if feature.categories is not None), None):
        raise InputError(f"{table.path}: column {words!r} holds words, and no pixels. Leave it out with --ignore.")
    images = as_images(rows, shape_as("image", columns.shape, str(table.path)))
    splits = ImageEncoding.splits_of(images, None, None, hints, label_format=label.format)
    assert isinstance(splits.encoding, ImageEncoding)
    return replace(splits, encoding=replace(splits.encoding, pixel_table=columns))
