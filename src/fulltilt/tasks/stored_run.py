"""A run's settings in today's format, and what a stopped run must go on with, whatever today's defaults are."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import msgspec

from fulltilt.data.hints import SplitMethod
from fulltilt.errors import InputError
from fulltilt.kinds.recipe import Recipe
from fulltilt.launchers import slurm_command
from fulltilt.tasks.architecture import Named
from fulltilt.tasks.options import Options
from fulltilt.tasks.task import Task
from fulltilt.training.runs.claims import Destination
from fulltilt.training.runs.folder import RunFolder, numbered_runs
from fulltilt.training.runs.settings import damaged


def open_run(path: Path) -> RunFolder:
    """This is the one place that knows what earlier releases left out."""
    folder = RunFolder.open(path)
    if isinstance(task := folder.settings.get("task"), dict):
        task.setdefault("objective", {"name": "classification"})
        folder.settings.setdefault("split", {"method": "random", "separates_copies": False})
    return folder


def _recipe_in(settings: dict[str, Any]) -> dict[str, Any]:
    """Runs before version 3 stored no recipe, but their identity has all of it besides the augmentation."""
    identity = settings["identity"]
    rate, is_plain = float(identity["learning rate"]), identity["optimizer"] == "Adam"
    was_fine_tuned = bool(settings.get("pretrained")) and settings.get("recipe_version") != 1
    return {
        "rate": rate,
        "batch_size": int(identity["batch size"]),
        "steps": int(identity["steps"]),
        "optimizer": identity["optimizer"],
        "schedule": identity["schedule"],
        "weight_decay": float(identity["weight_decay"]),
        "betas": [float(each) for each in identity["betas"].strip("()").split(",")],
        "last_layer_speedup": float(identity.get("learning rate of group 1", rate)) / rate,
        "label_smoothing": float(identity.get("loss label_smoothing", 0)),
        "precision": identity["precision"],
        "trains_body": not was_fine_tuned or int(identity["training samples"]) >= 200,
        "trains_norms": not was_fine_tuned,
    } | ({"augmentation": None} if is_plain else {})


@dataclass(frozen=True)
class StoppedRun:
    path: Path
    task: Task
    network: Named | None  # None for the user's own
    is_pretrained: bool
    method: SplitMethod
    holds_out: bool
    separates_copies: bool
    stored_recipe: dict[str, Any]

    @classmethod
    def of(cls, options: Options) -> Self | None:
        """What is wrong with its folder is reported when that is claimed."""
        with suppress(InputError, LookupError, TypeError, ValueError, AttributeError):
            if path := destination_of(options).to_resume():
                stored = open_run(path).settings
                model, split, recipe = stored["model"], stored["split"], stored.get("recipe") or _recipe_in(stored)
                network = Named(model["network"], model.get("settings", {})) if "network" in model else None
                holds_out = int(stored["identity"]["validation samples"]) > 0
                splitting = split["method"], holds_out, bool(split["separates_copies"])
                task, is_pretrained = Task.from_stored(stored["task"]), bool(stored.get("pretrained"))
                return cls(path, task, network, is_pretrained, *splitting, dict(recipe))
        return None

    def recipe(self, usual: Recipe) -> Recipe:
        """With today's augmentation, if it stored none."""
        try:
            return msgspec.convert({"augmentation": usual.augmentation} | self.stored_recipe, Recipe)
        except msgspec.ValidationError as error:
            raise damaged(self.path / "run.json", error) from None


def folds_to_resume(options: Options) -> int | None:
    """Those that a stopped run was started with. Its calibration comes from them."""
    with suppress(InputError, LookupError, TypeError, ValueError):
        return int(open_run(path).settings["folds"]["count"]) if (path := destination_of(options).to_resume()) else None
    return None


def going_on(options: Options) -> Options:
    """For a job that Slurm has requeued. Other jobs may have started numbered runs since."""
    if options.out:
        return replace(options, resume=True)
    for path in numbered_runs(destination_of(options).path):
        with suppress(InputError):
            settings = RunFolder.open(path).settings
            if settings.get("slurm_command") == slurm_command() and settings.get("status") != "finished":
                return replace(options, out=path, resume=True)
    return options


def destination_of(options: Options) -> Destination:
    return Destination(options.out or Path("runs", options.name), options.resume, numbered=options.out is None)
