"""The report's contents. The template escapes all of them, so labels, names and cells stay text."""

from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path, PurePath
from typing import Any

import jinja2
import numpy as np

from fulltilt import __version__
from fulltilt.data.samples import Samples
from fulltilt.targets.base import Scores
from fulltilt.targets.plots import draw_probabilities
from fulltilt.tasks.report.exhibits import embedded, exhibits_of, heat_map
from fulltilt.tasks.report.reliance import reliance
from fulltilt.tasks.result import Result
from fulltilt.tasks.stored_run import open_run
from fulltilt.tasks.trained_model import TrainedModel
from fulltilt.training.runs.folder import RunFolder

_MOST_MISTAKES, _HEAT_MAPS = 24, 4
_MOST_ROWS = 100
_FEW_SAMPLES = 10

Plot = tuple[str, bytes] | None


def report_page(
    run: RunFolder,
    trained: TrainedModel,
    results: Sequence[Result],
    shuffled: Samples,
    plot: Plot,
    *,
    is_unseen: bool,
    **shown: Any,
) -> bytes:
    """The charts are of the first result. No sample, and no name of one or of a group, is in it unless `shown`."""
    settings, scores, curves = run.settings, results[0].scores if results else None, run.path / "curves.png"
    confidences = scores and scores.confidences()
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8"))
    page = template.render(
        version=__version__,
        name=run.path.resolve().name,
        settings=settings,
        task=trained.task,
        weights=sum(each.numel() for each in trained.model.parameters()),
        results=results,
        scores=scores,
        figures=scores.figures() if scores else {},
        limits=list(_limits(results[0], settings)) if results else [],
        plot=plot and embedded(plot[1]),
        labels=sorted(scores.by_label(), key=lambda each: each.f1 or 0)[:_MOST_ROWS] if scores else [],
        probabilities=embedded(draw_probabilities(scores.rankings(), *confidences)) if scores and confidences else None,
        reliance=reliance(trained, shuffled),
        is_unseen=is_unseen,
        curves=embedded(curves.read_bytes()) if curves.is_file() and settings.get("steps_done") != 1 else None,
        **{"mistakes": None, "heat_maps": []} | shown,
    )
    return page.encode(errors="backslashreplace")


def page_with_mistakes(
    run: Path, trained: TrainedModel, samples: Samples, scores: Scores, plot: Plot, *, is_unseen: bool
) -> bytes:
    worst, name_of = (
        scores.mistakes()[: _MOST_MISTAKES // (1 + (trained.task.kind != "image"))],
        samples.manifest.name_of,
    )
    rows = [each.sample for each in worst]
    mistakes = list(
        zip(
            worst,
            ("/".join(PurePath(name_of(row)).parts[-2:]) for row in rows),
            exhibits_of(trained, samples, rows),
            strict=True,
        )
    )
    others = np.random.default_rng(0).permutation(len(samples))[:_HEAT_MAPS].tolist()
    mapped = list(dict.fromkeys(rows[: _HEAT_MAPS // 2] + others))[: _HEAT_MAPS * (trained.task.kind == "image")]
    heat_maps = []
    for row in mapped:
        one, objective = samples.select(np.array([row])), trained.task.objective
        (true,), ((predicted,), _) = (
            objective.as_answers(one.labels),
            objective.answers(trained.outputs(one, condensed=True)),
        )
        heat_maps.append((true, predicted, *heat_map(trained, samples, row)))
    results = [Result("test" if is_unseen else "train", samples, scores)]
    shown = {"mistakes": mistakes, "heat_maps": heat_maps}
    return report_page(open_run(run), trained, results, samples, plot, is_unseen=is_unseen, **shown)


def _limits(result: Result, settings: dict[str, Any]) -> Iterator[str]:
    scores, groups = result.scores, result.samples.manifest.numbered_groups
    if result.split == "train":
        yield "The model was trained on all of these samples, so the score says nothing of new data."
    yield "It holds for data like the scored samples. Another device, place or year can give a far lower one."
    if result.caveat:
        yield (
            "What look like the same people or devices are among the training samples too. So the score is for more "
            "data from them, and may be far lower on new ones. Train with --group to measure that."
        )
    elif groups is not None and not groups.max():
        yield "All the scored samples are from one group, so the interval leaves out how much groups differ."
    elif groups is None:
        yield "If several samples are from one person or device, it may be too high. --group keeps those together."
    if rare := [each for each in scores.by_label() if each.samples < _FEW_SAMPLES]:
        count = f"{len(rare):,} of the labels {'has' if len(rare) == 1 else 'have'}"
        yield f"It says little of rare labels: {count} fewer than {_FEW_SAMPLES} scored samples."
    if result.split in ("val", "folds"):
        yield "If you chose this run among several by this score, it is too high. Only new data can say how much."
    if result.split in ("val", "folds") and scores.confidences():
        yield "The probabilities were calibrated on these same samples, so they may be a little less true on new ones."
    is_calibrated = settings.get("scores", {}).keys() & {"val", "folds"} or settings.get("steps_done") == 1
    if scores.confidences() and not is_calibrated:
        yield "No samples were held out to calibrate the probabilities, so they may be too sure. --folds 5 does that."
    if settings.get("given", {}).get("balance"):
        yield "With --balance, the probabilities are those of a world in which all labels are equally common."
    yield "The model answers for any input, even noise. To decline such inputs, predict with --unknown."
