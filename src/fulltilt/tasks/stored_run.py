"""A run's settings in today's format, and what a stopped run must go on with, whatever today's defaults are."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fulltilt.data.hints import SplitMethod, TaskName
from fulltilt.errors import InputError
from fulltilt.tasks.options import Options
from fulltilt.training.runs.claims import Destination
from fulltilt.training.runs.folder import RunFolder


def open_run(path: Path) -> RunFolder:
    """This is the one place that knows what earlier releases left out."""
    folder = RunFolder.open(path)
    if isinstance(task := folder.settings.get("task"), dict):
        task.setdefault("objective", {"name": "classification"})
        folder.settings.setdefault("recipe_version", 1)
        folder.settings.setdefault("split", {"method": "random", "separates_copies": False})
    return folder


@dataclass(frozen=True)
class StoppedRun:
    task: TaskName
    network: str | None  # None for the user's own
    recipe_version: int
    method: SplitMethod
    separates_copies: bool
    steps: int
    precision: str

    @classmethod
    def of(cls, options: Options) -> Self | None:
        """What is wrong with its folder is reported when that is claimed."""
        with suppress(InputError, LookupError, TypeError, ValueError, AttributeError):
            if path := destination_of(options).to_resume():
                stored = open_run(path).settings
                task, split, identity = stored["task"], stored["split"], stored["identity"]
                recipe = stored["model"].get("network"), int(stored["recipe_version"])
                splitting = split["method"], bool(split["separates_copies"])
                return cls(
                    task["objective"]["name"], *recipe, *splitting, int(identity["steps"]), identity["precision"]
                )
        return None


def destination_of(options: Options) -> Destination:
    return Destination(options.out or Path("runs", options.name), options.resume, numbered=options.out is None)
