"""`fulltilt evaluate`."""

import json
import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Annotated

import typer

from fulltilt.cli.arguments import Run, TrustCode, require_writable
from fulltilt.cli.start_up import lasting_imports
from fulltilt.data.cells import as_csv
from fulltilt.errors import InputError
from fulltilt.text_layout import aligned, table

if TYPE_CHECKING:
    from fulltilt.data.samples import Samples
    from fulltilt.targets.base import Scores

logger = logging.getLogger(__name__)

_MISTAKE_COLUMNS = "true", "predicted"


def evaluate(
    run: Run,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="Labelled data. If it has splits, the test split.")],
    mistakes: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="List the mistakes here, the most confident first.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write a report here, which shows the worst mistakes.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Score a run on labelled data, and show where it is wrong."""
    if mistakes is not None:
        _check_list(mistakes)
    if report is not None:
        _check_report(report, run)
    with lasting_imports():
        from fulltilt.data.seen import unseen_among
        from fulltilt.kinds.reading import read_to_score
        from fulltilt.tasks.loading import load_trained
        from fulltilt.training.runs.folder import write_whole
        from fulltilt.training.runtime import thread_count

    with thread_count(), redirect_stdout(sys.stderr):  # a model file may print
        trained = load_trained(run, trust_code=trust_code)
        samples, seen, is_training_score = unseen_among(read_to_score(data, trained.task.encoding), run)
        plot = (scores := trained.score(samples)).plot()
        if report is not None:
            from fulltilt.tasks.report.page import page_with_mistakes

            write_whole(
                report, page_with_mistakes(run, trained, samples, scores, plot, is_unseen=not is_training_score)
            )
            logger.info(f"The report is in {report}. It shows samples of the data.")
    if plot:
        try:
            write_whole(run / plot[0], plot[1])
            logger.info("Predicted against true labels are drawn in %s.", run / plot[0])
        except OSError as error:
            logger.warning("%s cannot be written: %s.", error.filename, error.strerror)
    if mistakes is not None:
        _write_mistakes(mistakes, scores, samples, has_pictures=trained.task.kind == "image")
    # Last, since a pipe that is closed early ends the command.
    if as_json:
        print(json.dumps(scores.figures() | {"seen": seen, "training_score": is_training_score} | scores.details()))
    else:
        title, lines = scores.title[0].upper() + scores.title[1:], scores.summary()
        if is_training_score:
            title = f"Training {scores.title}"
            lines.append(
                "the model was trained on all of them, so this is a training score, and says nothing of new data"
            )
        elif seen:
            lines.append(f"{seen:,} more are left out, since the model was trained on them")
        print("\n\n".join([aligned({title: lines}), *map(table, scores.tables())]))


def _check_report(file: Path, run: Path) -> None:
    require_writable(file, ".html", "an HTML file")
    if file.resolve().is_relative_to(run.resolve()):
        raise InputError(
            f"{file} would put samples of the data into a run, which people pass on. Choose another folder."
        )
    if not _is_ours(file, b'<!doctype html>\n<meta name="generator" content="fulltilt'):
        raise InputError(f"{file} exists, and is no report. Choose another name, or delete it.")


def _is_ours(file: Path, start: bytes) -> bool:
    if not file.is_file():
        return True
    with file.open("rb") as stream:
        return stream.read(len(start)) in (start, b"")


def _check_list(file: Path) -> None:
    """A slip of the hand must not replace the data."""
    require_writable(file, ".csv", "a CSV file")
    if file.with_suffix(".png").exists() and not file.exists():
        raise InputError(f"The sheet of mistakes could replace {file.with_suffix('.png')}. Choose another name.")
    if not _is_ours(file, ",".join(_MISTAKE_COLUMNS).encode()):
        raise InputError(f"{file} exists, and is no list of mistakes. Choose another name, or delete it.")


def _write_mistakes(file: Path, scores: "Scores", samples: "Samples", *, has_pictures: bool) -> None:
    import numpy as np

    from fulltilt.targets.plots import PICTURES_IN_SHEET, draw_sheet
    from fulltilt.training.runs.folder import write_whole

    found, name_of = scores.mistakes(), samples.manifest.name_of
    rows = ([true, predicted, f"{size:.6g}", name_of(sample)] for sample, true, predicted, size in found)
    write_whole(
        file, as_csv([[*_MISTAKE_COLUMNS, scores.mistake_size, "input"], *rows]).encode(errors="backslashreplace")
    )
    logger.info(f"{len(found):,} mistakes are listed in {file}.")
    if has_pictures and (worst := found[:PICTURES_IN_SHEET]):
        captions = [
            (PurePath(samples.manifest.name_of(sample)).name, f"true: {true}", f"predicted: {predicted}")
            for sample, true, predicted, _ in worst
        ]
        pictures = samples.take(np.array([each.sample for each in worst]))
        write_whole(sheet := file.with_suffix(".png"), draw_sheet(pictures, captions))
        logger.info(f"The worst {len(worst)} are drawn in {sheet}.")
    elif has_pictures:
        file.with_suffix(".png").unlink(missing_ok=True)  # of an earlier list
