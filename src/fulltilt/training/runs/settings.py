"""Reading a run's run.json, which needs no torch."""

from pathlib import Path
from typing import Any

from fulltilt.errors import InputError, describe
from fulltilt.json_files import read_record

FORMAT_VERSION = 3
SETTINGS_FILE = "run.json"
REMEDY = "Copy the run again, or train it again."


def read_settings(run: Path) -> dict[str, Any]:
    if not (file := run / SETTINGS_FILE).is_file():
        raise InputError(f"{run} is not a run: it has no {SETTINGS_FILE}. Give a folder that `fulltilt train` made.")
    return read_record(
        file, dict, name="run", newest_format=FORMAT_VERSION, remedy=REMEDY, key="format_version", lax=True
    )


def damaged(file: Path, cause: Exception) -> InputError:
    return InputError(f"{file} is damaged ({describe(cause)}). {REMEDY}")
