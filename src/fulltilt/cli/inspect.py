"""`fulltilt inspect`."""

import logging
import shlex
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fulltilt.cli import data_flags as flags
from fulltilt.cli.arguments import require_writable
from fulltilt.errors import InputError
from fulltilt.tasks.options import Options
from fulltilt.text_layout import aligned

if TYPE_CHECKING:
    from fulltilt.data.manifest import Manifest
    from fulltilt.data.terms import Split

_MOST_LABELS, _EXAMPLES = 50, 3


def inspect(
    data: Annotated[Path, typer.Argument(metavar="DATA", help="What you would give to `fulltilt train`.")],
    *,
    manifest: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write a row for each sample, to edit and to train on.")
    ] = None,
    task: flags.Task = None,
    size: flags.Size = None,
    seed: flags.Seed = 0,
    kind: flags.DataKind = None,
    label: flags.Label = None,
    label_from: flags.LabelFrom = None,
    group: flags.Group = None,
    split: flags.Split = None,
    window: flags.Window = None,
    use: flags.Use = None,
    ignore: flags.Ignore = None,
    category: flags.Category = None,
    separator: flags.Separator = None,
    decimal: flags.Decimal = None,
    header: flags.Header = None,
    encoding: flags.Encoding = None,
    sheet: flags.Sheet = None,
) -> None:
    """Show what `fulltilt train` would read, and why."""
    options = flags.options_from({name: value for name, value in locals().items() if name != "manifest"})
    if manifest is not None:
        require_writable(manifest, ".csv", "a CSV file")
        if manifest.exists():
            raise InputError(f"{manifest} exists, and may have been edited. Choose another name, or delete it.")
    from fulltilt.data.discovery.discover import unlabelled_files
    from fulltilt.data.discovery.request import NoLabelsError
    from fulltilt.data.discovery.written import as_csv

    try:
        rows, splits = _findings(data, options)
    except NoLabelsError:
        if manifest is None or (files := unlabelled_files(data, kind)) is None:
            raise
        rows, splits = (
            {"Data": [f"{len(files):,} files without labels. Fill them in, in the manifest."]},
            {"train": files},
        )
    if manifest is not None:
        manifest.write_bytes(as_csv(splits, manifest.parent))
        rows["Manifest"] = [f"To train on it, give {shlex.quote(str(manifest))} in place of DATA, with the same flags."]
    print(aligned(rows))


def _findings(data: Path, options: Options) -> "tuple[dict[str, list[str]], dict[Split, Manifest]]":
    """Reading's notices are this command's result. Before an error, they are shown as usual."""
    from fulltilt.data.splits import Splitting, divide
    from fulltilt.kinds.reading import read_to_train

    logger, notices = logging.getLogger("fulltilt"), BufferingHandler(2**31)
    handlers, logger.handlers = logger.handlers, [notices]
    try:
        given = read_to_train(data, options)
        division = divide(given.splits, Splitting(method=options.split, seed=options.seed))
    except InputError:
        for record in notices.buffer:
            typer.echo(record.getMessage(), err=True)
        raise
    finally:
        logger.handlers = handlers
    splits: dict[Split, Manifest] = {"train": division.train.manifest}
    splits |= {split: samples.manifest for split, samples in division.held_out.items()}
    said = [
        (record.levelno > logging.INFO, line) for record in notices.buffer for line in record.getMessage().split("\n")
    ]
    rows = {
        "Data": [given.encoding.describe()],
        "Samples": [division.describe()],
        **_labels(splits["train"]),
        "Examples": _examples(splits["train"]),
        "Why": [line for is_warning, line in said if not is_warning],
        "Check": [line for is_warning, line in said if is_warning] + _unknown_labels(splits),
        "Scores": next(filter(None, map(division.caveat, division.held_out)), []),
    }
    return {name: lines for name, lines in rows.items() if lines}, splits


def _labels(train: "Manifest") -> dict[str, list[str]]:
    from collections import Counter

    from fulltilt.data.cells import listed
    from fulltilt.data.tags import tags_in

    task, labels = train.origin.label_format.task, train.labels
    if task == "regression":
        ranges = (f"from {each.min():g} to {each.max():g}" for each in labels.reshape(len(labels), -1).T)
        names = train.origin.label_columns if labels.ndim > 1 else ["a number"]
        return {"Target": [f"{name} {each}" for name, each in zip(names, ranges, strict=True)]}
    counts = Counter(
        labels.tolist() if task == "classification" else (tag for label in labels for tag in tags_in(label))
    )
    each = listed((f"{label} ({counts[label]:,})" for label in sorted(counts)), _MOST_LABELS)
    return {"Labels": [f"{len(counts):,} {'classes' if task == 'classification' else 'tags'}: {each}"]}


def _unknown_labels(splits: "dict[Split, Manifest]") -> list[str]:
    from fulltilt.data.cells import listed

    if splits["train"].origin.label_format.task != "classification":
        return []
    labels = {split: set(map(str, manifest.labels.tolist())) for split, manifest in splits.items()}
    unknown = {split: sorted(own - labels["train"]) for split, own in labels.items()}
    return [f"Training lacks these {split} labels: {listed(own)}." for split, own in unknown.items() if own]


def _examples(train: "Manifest") -> list[str]:
    rows = sorted({round(place * (len(train) - 1) / (_EXAMPLES - 1)) for place in range(_EXAMPLES)})
    return [f"{train.name_of(row)} is {'|'.join(str(train.labels[row]).splitlines())}" for row in rows]
