"""The probe's one way to files, variables and programs, so that a folder tree can stand in for a machine."""

import contextlib
import getpass
import json
import ntpath
import os
import platform
import posixpath
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fulltilt.doctor.probe.processes import Ran, run_program

_RUNNER = Path(__file__).parent / "scripts" / "runner.py"
_MOST_FILE_BYTES = 8 << 20


@dataclass
class Machine:
    """Paths are text, spelled as its system spells them. What cannot be read counts as empty."""

    system: str = field(default_factory=platform.system)
    architecture: str = field(default_factory=platform.machine)
    env: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    root: Path | None = None  # of a stand-in tree, in which drive C: is the folder C
    tool_seconds: float = 20
    trial_seconds: float = 60

    def __post_init__(self) -> None:
        self.is_windows = self.system == "Windows"
        self.paths = ntpath if self.is_windows else posixpath

    def local(self, path: str) -> Path:
        if self.root is None:
            return Path(path)
        return self.root / (path.replace(":", "", 1).replace("\\", "/") if self.is_windows else path).lstrip("/")

    def join(self, folder: str, *below: str) -> str:
        return str(self.paths.normpath(self.paths.join(folder, *below)))

    def real(self, path: str) -> str:
        """With links followed."""
        if self.root is None:
            return os.path.realpath(path)
        inside = os.path.relpath(os.path.realpath(self.local(path)), self.root.resolve())
        return self.join(inside.replace("/", ":/", 1) if self.is_windows else f"/{inside}")

    def identity(self, path: str) -> str:
        """The same for all spellings of a path."""
        return str(self.paths.normcase(self.real(path)))

    def distinct(self, paths: Iterable[str]) -> list[str]:
        """The first spelling of each."""
        spellings: dict[str, str] = {}
        for path in paths:
            spellings.setdefault(self.identity(path), self.join(path))
        return list(spellings.values())

    def exists(self, path: str) -> bool:
        return os.path.exists(self.local(path))  # noqa: PTH110 (Path.exists raises where access is denied)

    def may_read(self, path: str) -> bool:
        return os.access(self.local(path), os.R_OK)

    def read(self, path: str) -> str:
        try:
            with self.local(path).open("rb") as file:
                return file.read(_MOST_FILE_BYTES).decode("utf-8-sig", errors="replace")
        except OSError:
            return ""

    def names(self, folder: str, pattern: str = ".*") -> list[str]:
        """Those in `folder` that match the regular expression, without broken links, with v9 before v10."""
        try:
            names = [entry.name for entry in self.local(folder).iterdir()]
        except OSError:
            return []
        matches = re.compile(pattern, re.IGNORECASE).fullmatch
        found = (name for name in names if matches(name) and self.exists(self.join(folder, name)))
        return sorted(found, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name))

    def glob(self, folder: str, pattern: str) -> list[str]:
        """The paths that match, where * stands for any part of a name."""
        found = [folder]
        for part in pattern.split("/"):
            expression = re.escape(part).replace(r"\*", ".*")
            found = [self.join(parent, name) for parent in found for name in self.names(parent, expression)]
        return found

    def folders_in(self, variable: str) -> list[str]:
        entries = (entry.strip('"') for entry in self.env.get(variable, "").split(self.paths.pathsep))
        return [entry for entry in entries if entry]

    def program_files(self) -> list[str]:
        usual = {"PROGRAMFILES": r"C:\Program Files", "PROGRAMFILES(X86)": r"C:\Program Files (x86)"}
        return [self.env.get(name, folder) for name, folder in usual.items()] if self.is_windows else []

    def system32(self) -> str:
        return self.join(self.env.get("SYSTEMROOT", r"C:\Windows"), "System32")

    def programs(self, name: str, *other_folders: str) -> list[str]:
        """Each of that name on PATH, and then in the other folders."""
        file = f"{name}.exe" if self.is_windows else name
        paths = (self.join(folder, file) for folder in (*self.folders_in("PATH"), *other_folders))
        return [path for path in paths if self.paths.isabs(path) and self.exists(path)]

    def own_names(self) -> tuple[list[str], list[str]]:
        """The user's and the host's, as the system knows them."""
        users = []
        with contextlib.suppress(KeyError, OSError, ImportError):  # a container's user may have none
            users.append(getpass.getuser())
        return users, [platform.node()]

    def run(self, program: str, *arguments: str) -> Ran:
        return run_program([str(self.local(program)), *arguments], {**self.env, "LC_ALL": "C"}, self.tool_seconds)

    def ask(
        self, script: str, *arguments: str, python: str = sys.executable, seconds: float | None = None
    ) -> tuple[dict[str, Any], Ran]:
        """Runs one of scripts/. What it told is kept, however it ended; a later value replaces an earlier one."""
        seconds = seconds or self.tool_seconds
        told: dict[str, Any] = {}
        try:
            with tempfile.TemporaryDirectory(prefix="fulltilt-doctor-", ignore_cleanup_errors=True) as scratch:
                answers = Path(scratch, "answers")
                answers.touch()
                command = [python, "-B", str(_RUNNER), str(answers), str(seconds), script, *arguments]
                ran = run_program(command, {**self.env, "PYTHONIOENCODING": "utf-8"}, seconds)
                for line in answers.read_bytes().splitlines():
                    with contextlib.suppress(ValueError):  # cut short by a crash
                        told.update(json.loads(line))
        except OSError as error:
            ran = Ran(127, f"No temporary folder can be written: {error.strerror}")
        return told, ran


def first_match(pattern: str, text: str) -> str | None:
    found = re.search(pattern, text, re.MULTILINE)
    return found[1] if found else None


def json_objects(text: str, pick: Callable[[Any], Any] = lambda whole: whole) -> list[dict[str, Any]]:
    """The objects in a tool's JSON, which may be one or a list, with warnings around it."""
    start = re.search(r"^\ufeff?([\[{])", text, re.MULTILINE)
    try:
        found = pick(json.JSONDecoder().raw_decode(text, start.start(1))[0]) if start else []
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
    return [each for each in (found if isinstance(found, list) else [found]) if isinstance(each, dict)]
