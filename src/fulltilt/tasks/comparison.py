"""Several runs side by side. It imports no torch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from scipy.special import stdtrit

from fulltilt.data.cells import listed, printable
from fulltilt.data.terms import SCORED_NOUNS
from fulltilt.json_files import read_record
from fulltilt.tasks.evidence import EVIDENCE_FILE, FORMAT_VERSION, Evidence, Scored
from fulltilt.text_layout import shortened, table
from fulltilt.training.runs.settings import SETTINGS_FILE, damaged, read_settings

_TITLES = {"accuracy": "accuracy", "f1": "F1", "r2": "R2"}
_SPLITS = "test", "folds", "val"  # the best evidence first
_IMPLIED = "type", "width", "spared"
_WIDEST_CELL = 32
_PREPROCESSING = "input_shape", "label_column", "sample_rate"


@dataclass(frozen=True)
class _Score:
    title: str
    value: float
    interval: tuple[float, float]
    samples: int

    @classmethod
    def of(cls, figures: dict[str, Any]) -> Self:
        key = next(key for key in _TITLES if key in figures)
        unknown = {"interval": (math.nan, math.nan)}  # as in the first release's runs
        return msgspec.convert(unknown | figures | {"title": _TITLES[key], "value": figures[key]}, cls)

    def as_text(self, value: float) -> str:
        return "-" if math.isnan(value) else f"{value:.3f}" if self.title == "R2" else f"{value:.1%}"

    def as_gap(self, value: float) -> str:
        return f"{value:.3f}" if self.title == "R2" else f"{100 * value:.1f} points"


@dataclass(frozen=True)
class _Run:
    name: str
    scores: dict[str, _Score]
    seconds: float
    settings: dict[str, str]
    scored: dict[str, Scored]
    preprocessing: object  # without its statistics. None where machines round the inputs differently

    @classmethod
    def of(cls, path: Path) -> Self:
        stored, file = read_settings(path), path / EVIDENCE_FILE
        reading: dict[str, Any] = {"name": "record of scores", "remedy": "Delete it.", "key": "format_version"}
        scored = read_record(file, Evidence, newest_format=FORMAT_VERSION, **reading).splits if file.exists() else {}
        try:
            scores = {split: _Score.of(figures) for split, figures in stored.get("scores", {}).items()}
            timing, task = stored.get("timing", {}), stored.get("task", {})
            seconds = timing.get("elapsed") or timing.get("seconds", {}).get("training", math.nan)
            preprocessing = (
                None if task.get("kind") == "audio" else task.get("preprocessing", {}) | {"mean": 0, "std": 0}
            )
            return cls(printable(str(path)), scores, float(seconds), _settings_in(stored), scored, preprocessing)
        except (AttributeError, LookupError, StopIteration, TypeError, ValueError) as error:
            raise damaged(path / SETTINGS_FILE, error) from None


def comparison(paths: Sequence[Path]) -> str:
    runs = list(map(_Run.of, paths))
    shared = [split for split in _SPLITS if all(split in run.scores for run in runs if run.scores)]
    split_of = [next((split for split in (*shared, *_SPLITS) if split in run.scores), "") for run in runs]
    rows = [["Run", "Score", "95% interval", "Measure", "Samples", "Seconds"]]
    rows += [[run.name, *_cells(run, split)] for run, split in zip(runs, split_of, strict=True)]
    parts = [table(rows)]
    if len(runs) > 1:
        scored = [(run, split) for run, split in zip(runs, split_of, strict=True) if split]
        parts += [_differences(runs), "\n".join(_verdicts(scored))]
    return "\n\n".join(filter(None, parts))


def _cells(run: _Run, split: str) -> list[str]:
    seconds = "-" if math.isnan(run.seconds) else f"{run.seconds:,.1f}"
    if not (score := run.scores.get(split)):
        return ["-", "-", "not scored", "-", seconds]
    interval = "-" if math.isnan(score.interval[0]) else " to ".join(map(score.as_text, score.interval))
    return [score.as_text(score.value), interval, f"{SCORED_NOUNS[split]} {score.title}", f"{score.samples:,}", seconds]


def _settings_in(stored: dict[str, Any]) -> dict[str, str]:
    task, model = stored.get("task", {}), stored.get("model", {})
    preprocessing, recipe = task.get("preprocessing", {}), stored.get("recipe", {})
    changes = recipe.get("augmentation") or {}
    found = {
        **stored.get("given", {}),
        "model": model.get("network") or model.get("function"),
        "pretrained": stored.get("pretrained"),
        "labels": task.get("labels"),
        **{key: preprocessing.get(key) for key in _PREPROCESSING},
        "columns": [each["name"] for each in preprocessing.get("features", [])],
        "split": stored.get("split", {}).get("method"),
        "folds": stored.get("folds", {}).get("count"),
        **{key: value for key, value in recipe.items() if key not in ("rate", "epochs", "most_epochs", "augmentation")},
        "augmentation": [f"{key} {_as_text(value)}" for key, value in changes.items() if key not in _IMPLIED and value],
        **stored.get("training", {}),
        **{key: stored.get(key) for key in ("status", "fulltilt_version")},
    }
    return {key.replace("_", " "): _as_text(value) for key, value in found.items()}


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return "\n".join(map(_as_text, value)) or "-"
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else printable(str(value))


def _differences(runs: list[_Run]) -> str:
    """Of a long list, such as the columns, only what not all the runs have."""
    rows = [["Setting", *(run.name for run in runs)]]
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        values = [run.settings.get(key, "-").split("\n") for run in runs]
        if any(each != values[0] for each in values):
            common = set.intersection(*map(set, values)) if key in ("labels", "columns", "augmentation") else set()
            own = (listed([item for item in each if item not in common], 4) for each in values)
            rows.append(
                [f"{key} not shared" if common else key, *(shortened(each, _WIDEST_CELL) or "-" for each in own)]
            )
    return table(rows) if len(rows) > 1 else "No setting differs."


def _verdicts(scored: list[tuple[_Run, str]]) -> Iterator[str]:
    """Each run against the one with the best score."""
    if not scored:
        return
    best, best_split = top = max(scored, key=lambda each: each[0].scores[each[1]].value)
    for run, split in (each for each in scored if each is not top):
        first, second = best.scores[best_split], run.scores[split]
        ours, theirs = best.scored.get(best_split), run.scored.get(split)
        if first.title != second.title or best.settings["labels"] != run.settings["labels"]:
            yield f"{best.name} and {run.name} predict different things, so their scores cannot be compared."
            continue
        are_same = split == best_split and first.samples == second.samples
        if ours and theirs:
            are_prepared_alike = best.preprocessing is not None and best.preprocessing == run.preprocessing
            are_same &= ours.samples == theirs.samples and (ours.inputs == theirs.inputs or not are_prepared_alike)
        if not are_same:
            yield f"{best.name} and {run.name} were scored on different samples, which alone can make a difference."
        elif not (ours and theirs):
            yield f"Whether {best.name} and {run.name} were scored on the same samples is not recorded."
        if are_same and ours and theirs and len(ours.blocks) == len(theirs.blocks) > 1:
            margin = _paired_margin(ours, theirs)
        else:
            margin = math.hypot(first.value - first.interval[0], second.interval[1] - second.value)
        gap = first.value - second.value
        lead = (
            f"{best.name} leads {run.name} by {first.as_gap(gap)}" if gap else f"{best.name} and {run.name} are level"
        )
        verdict = "which is within chance" if gap <= margin else "which is more than chance explains"
        yield f"{lead}." if math.isnan(margin) else f"{lead}, {verdict} (up to {first.as_gap(margin)})."


def _paired_margin(ours: Scored, theirs: Scored) -> float:
    """Half of the difference's 95% interval. Samples on which two runs agree add nothing to it."""

    def influences(scored: Scored) -> Any:
        numerators, denominators = np.array(scored.blocks).T
        total = denominators.sum() or 1
        return (numerators - denominators * numerators.sum() / total) / total

    differences, count = influences(ours) - influences(theirs), len(ours.blocks)
    return float(stdtrit(count - 1, 0.975) * np.sqrt(np.square(differences).sum() * count / (count - 1)))
