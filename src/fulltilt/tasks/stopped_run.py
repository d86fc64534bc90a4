"""What a run that is to be resumed began with, and must go on with, whatever today's defaults are."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fulltilt.data.samples import TaskName
from fulltilt.errors import InputError
from fulltilt.tasks.options import Options
from fulltilt.training.runs.claims import Destination
from fulltilt.training.runs.folder import RunFolder


@dataclass(frozen=True)
class StoppedRun:
    task: TaskName
    network: str | None  # None for the user's own
    recipe_version: int
    steps: int
    precision: str

    @classmethod
    def of(cls, options: Options) -> Self | None:
        """What is wrong with its folder is reported when that is claimed."""
        with suppress(InputError, LookupError, TypeError, ValueError, AttributeError):
            if path := destination_of(options).to_resume():
                stored = RunFolder.open(path).settings
                task, identity = stored["task"].get("objective", {"name": "classification"})["name"], stored["identity"]
                version = int(stored.get("recipe_version", 1))
                return cls(task, stored["model"].get("network"), version, int(identity["steps"]), identity["precision"])
        return None


def destination_of(options: Options) -> Destination:
    return Destination(options.out or Path("runs", options.name), options.resume, numbered=options.out is None)
